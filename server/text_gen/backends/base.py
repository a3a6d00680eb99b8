"""What the engine needs from a loaded model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from text_gen.layers.decoder import Decoder
from text_gen.layers.rope import LengthScaling, Rope
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization

# Stands for a token that was sampled on the device. Only the next row of its slot ever reads it.
UNSEEN = 2**32 - 1


@dataclass(frozen=True)
class Batch:
    """One ragged step. Row i computes `counts[i]` positions of the sequence in `slots[i]`, from `starts[i]` on.

    A row is a decode or, with chunked prefill, any part of a prompt.
    """

    slots: Ids
    starts: Ids
    counts: Ids
    # These four have an entry for each token of all rows, end to end.
    tokens: Ids
    positions: Ids
    prompt_lengths: Ids
    admitted_lengths: Ids
    # By slot.
    block_tables: Ids
    # The indices of the tokens whose logits are needed, ascending.
    logits_indices: Ids

    @staticmethod
    def of_prompt(tokens: Ids, block_size: int) -> "Batch":
        """One whole prompt in the first blocks of the cache, with logits for every token."""
        zero, length = np.zeros(1, np.uint32), np.array([len(tokens)], np.uint32)
        positions, lengths = np.arange(len(tokens), dtype=np.uint32), length.repeat(len(tokens))
        table = np.arange(-(-len(tokens) // block_size), dtype=np.uint32)[None]
        return Batch(zero, zero, length, tokens, positions, lengths, lengths, table, logits_indices=positions)

    def slot_mapping(self, block_size: int) -> NDArray[np.int64]:
        """Each token's index in the KV cache: its block times the block size, plus its offset."""
        blocks, offsets = np.divmod(self.positions.astype(np.int64), block_size)
        own = self.block_tables[self.slots.repeat(self.counts), blocks].astype(np.int64)
        return np.asarray(own * block_size + offsets)

    def tables(self, rows: NDArray[np.integer], block_size: int) -> NDArray[np.int64]:
        """The block tables of some rows, as wide as the longest needs."""
        longest = int((self.starts + self.counts)[rows].max())
        return self.block_tables[self.slots[rows], : -(-longest // block_size)].astype(np.int64)

    def rotation(self, rope: Rope) -> NDArray[np.float32]:
        return rope.table(self.positions, self.prompt_lengths, self.admitted_lengths)


@dataclass(frozen=True)
class ModelInfo:
    """What the router is told about a loaded model. The protocol's `StartResponse` explains the fields."""

    device: str
    dtype: str
    vocab_size: int
    context_length: int
    block_size: int
    pipeline_depth: int = 2
    can_chunk: bool = True
    can_share_blocks: bool = True
    length_scaling: LengthScaling | None = None
    can_exceed_context: bool = False
    is_encoder_decoder: bool = False

    @staticmethod
    def of(model: Decoder, device: str, dtype: str, block_size: int) -> "ModelInfo":
        return ModelInfo(
            device,
            dtype,
            model.vocabulary.size,
            model.context_length,
            block_size,
            length_scaling=model.length_scaling,
            can_exceed_context=model.can_exceed_context,
        )


class BatchLimits(NamedTuple):
    """The largest batch that a step may hold."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int


class ScoreRequest(NamedTuple):
    """A request for the logprob of each of `following`, from the logits of `logits_indices[first:]`."""

    first: int
    following: Ids
    top_n: int


@dataclass(frozen=True)
class StepInput:
    batch: Batch
    score_requests: Sequence[ScoreRequest]
    sample_requests: Sequence[SampleRequest]
    # For each sample request, the entry of `logits_indices` whose logits it samples from.
    sample_indices: list[int]
    tokenization: Tokenization
    # By slot: the bitset for `SampleRequest.allowed`. The first call waits for the router, so make it late.
    masks: Callable[[], Mapping[int, bytes]]
    # Only the driver, which is rank 0, samples and scores.
    is_driver: bool


class StepOutput(NamedTuple):
    """Empty on every rank but the driver."""

    # For all score requests, end to end.
    scores: list[SamplerOutput]
    samples: list[SamplerOutput]
    # None if the time that the launch took says it.
    device_nanoseconds: int | None = None


class Launched(NamedTuple):
    # For each sample request, on every rank. They may be `UNSEEN`.
    tokens: Sequence[int]
    # Any thread may call it.
    wait: Callable[[], StepOutput]


class Backend(Protocol):
    """One rank's part of a model, on a device. All ranks must make the same calls."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def is_asynchronous(self) -> bool:
        """Whether `launch` returns before its work is done."""

    @property
    def block_bytes(self) -> int:
        """What one block of the KV cache takes on this rank."""

    def prepare(self, limits: BatchLimits) -> None:
        """Comes before the cache is sized."""

    def free_bytes(self) -> int:
        """The most that the cache could take on this rank."""

    def default_cache_bytes(self) -> int: ...

    def agree_on(self, blocks: int) -> int:
        """How many blocks to allocate, if this rank has room for that many."""

    def allocate(self, blocks: int) -> None:
        """Makes an empty cache. Comes before any step."""

    def admit(self, slot: int, params: SamplingParams) -> None: ...

    def launch(self, step: StepInput) -> Launched: ...
