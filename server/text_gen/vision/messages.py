"""What a shard and its image encoder's process say to each other."""

from dataclasses import dataclass
from typing import NamedTuple

from text_gen.vision.support import Tower


class NotEncoded(Exception):
    """Its message says why, and what to do. The router puts the image's number before it."""


class BadImage(NotEncoded):
    """The fault is the client's."""


@dataclass(frozen=True)
class Setup:
    """The first message. Each `Request` is then answered by `NotEncoded`, or by `Encoded` and its embeddings."""

    tower: Tower
    most_pixels: int
    device: str = "cpu"
    dtype: str = "float32"


class Request(NamedTuple):
    data: bytes
    only_tokens: bool


class StillWorking:
    """The shard answers whether the image is still wanted."""


class Encoded(NamedTuple):
    """The protocol's `EncodeImageResponse` explains the fields."""

    replacement: str
    rows: int
    grid_width: int
    embeddings: bytes = b""
