"""The protocol's messages as plain Python. `shard.proto` explains their fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.base import no_ids
from text_gen.sampling.types import Ids, SamplingParams, TopTokens

SAMPLE = 1
SCORE = 2
MASKED = 4


class ImageInputs(NamedTuple):
    token_id: int
    row_width: int
    # What the model is given in place of an image token. Only Gemma 4's per-layer embeddings see it.
    pad_token_id: int = 0


@dataclass(frozen=True)
class Limits:
    slots: int
    tokenizer_size: int
    max_total_tokens: int | None = None
    cache_tokens: int | None = None
    step_tokens: int = 4096
    adapter_slots: int = 0
    max_lora_rank: int = 0
    images: ImageInputs | None = None


class ImageSpan(NamedTuple):
    start: int
    length: int
    grid_width: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Admit:
    slot: int
    tokens: Ids
    prompt_length: int
    params: SamplingParams
    adapter_slot: int = 0
    images: Sequence[ImageSpan] = ()


class Lookahead(NamedTuple):
    row: int
    most: int
    chance_at_zero: float = 0.0
    chance_at_one: float = 1.0
    min_chance: float = 0.0


class Proposal(NamedTuple):
    tokens: list[int]
    probabilities: list[float]


@dataclass(frozen=True)
class Step:
    admissions: Sequence[Admit]
    # Rows of slot, cache group, index and block.
    block_edits: Ids
    slots: Ids
    starts: Ids
    counts: Ids
    flags: bytes
    draft_counts: Ids = field(default_factory=no_ids)
    drafts: Ids = field(default_factory=no_ids)
    # Both are rows of cache group, source block and destination block.
    restores: Ids = field(default_factory=no_ids)
    snapshots: Ids = field(default_factory=no_ids)
    lookaheads: Sequence[Lookahead] = ()
    # Flat or by row. None if the step has none.
    image_embeddings: NDArray[np.float32] | None = None


@dataclass
class RowDetails:
    top: list[TopTokens] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[TopTokens] = field(default_factory=list)


@dataclass
class StepResult:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    token_counts: list[int] = field(default_factory=list)
    # Both by row.
    details: dict[int, RowDetails] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    # The failed rows whose blocks may hold NaN.
    spoiled: set[int] = field(default_factory=set)
    # By row.
    proposals: dict[int, Proposal] = field(default_factory=dict)
    lookahead_nanoseconds: int = 0
    # Only from a device that runs behind the host.
    device_nanoseconds: int | None = None
