"""What a shard and its image encoder's process say to each other."""

from dataclasses import dataclass
from typing import NamedTuple

from text_gen.errors import Failure
from text_gen.vision.support import Tower


class BadImage(Failure):
    """The fault is the client's."""


@dataclass(frozen=True)
class Setup:
    """The first message."""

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
