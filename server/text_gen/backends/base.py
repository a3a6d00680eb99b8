"""What the engine needs from a loaded model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.lora import AdapterWeights
from text_gen.layers.cache import CacheLayout, CacheSpec
from text_gen.layers.decoder import Decoder
from text_gen.layers.rope import LengthScaling, Rope
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization

# Stands for a token that was sampled on the device. Only the next row of its slot ever reads it.
UNSEEN = 2**32 - 1
# Stands for the token of a sample request that ended in a fault.
FAILED = 2**32 - 2

DraftSource = Literal["DRAFT_MODEL", "MTP_HEAD"]


def no_ids() -> Ids:
    return np.empty(0, np.uint32)


class BatchImages(NamedTuple):
    # The batch's tokens that stand for rows of images, ascending, and `(len(indices), image_row_width)` values.
    indices: Ids
    embeddings: NDArray[np.float32]
    # For every token of the batch: the position before which it sees keys, in a layer with `bidirectional_images`.
    # That is its own position plus 1, or the end of its image. It never falls within a row, nor passes the row's end.
    visible_ends: Ids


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
    # By slot and cache group. Entries behind a row's window or past its end are stale, and their blocks hold anything.
    block_tables: Ids
    # The indices of the tokens whose logits are needed, ascending.
    logits_indices: Ids
    # By row: how many of its last positions hold drafts. Empty if no row has any.
    draft_counts: Ids = field(default_factory=no_ids)
    # By row: its adapter's slot, or 0 for none. Empty if no row has one. Passes that propose drafts ignore it.
    adapter_slots: Ids = field(default_factory=no_ids)
    # None if no token stands for a row of an image, and in passes that propose drafts.
    images: BatchImages | None = None
    # `(3, tokens)`: each token's time, line and column for M-RoPE. None if all three equal `positions`.
    rope_positions: Ids | None = None

    @staticmethod
    def of_prompt(tokens: Ids, block_size: int, groups: int = 1) -> "Batch":
        """One whole prompt with logits for every token. Each cache group takes the next blocks, from 0 on."""
        zero, length = np.zeros(1, np.uint32), np.array([len(tokens)], np.uint32)
        positions, lengths = np.arange(len(tokens), dtype=np.uint32), length.repeat(len(tokens))
        tables = np.arange(groups * -(-len(tokens) // block_size), dtype=np.uint32).reshape(1, groups, -1)
        return Batch(zero, zero, length, tokens, positions, lengths, lengths, tables, logits_indices=positions)

    def slot_mapping(self, group: int, block_size: int) -> NDArray[np.int64]:
        """Each token's index in an attention group's KV cache: its block times the block size, plus its offset."""
        blocks, offsets = np.divmod(self.positions.astype(np.int64), block_size)
        own = self.block_tables[self.slots.repeat(self.counts), group, blocks].astype(np.int64)
        return np.asarray(own * block_size + offsets)

    def angles(self, rope: Rope) -> NDArray[np.float32]:
        return rope.angles(self.positions, self.prompt_lengths, self.admitted_lengths, self.rope_positions)

    def rotation(self, rope: Rope) -> NDArray[np.float32]:
        return rope.table(self.angles(rope))


@dataclass(frozen=True)
class ModelInfo:
    """What the router is told about a loaded model. The protocol's `StartResponse` explains the fields."""

    device: str
    dtype: str
    vocab_size: int
    context_length: int
    pipeline_depth: int = 2
    can_chunk: bool = True
    can_share_blocks: bool = True
    length_scaling: LengthScaling | None = None
    can_exceed_context: bool = False
    is_encoder_decoder: bool = False
    can_verify_drafts: bool = False
    draft_source: DraftSource | None = None

    @staticmethod
    def of(
        model: Decoder, device: str, dtype: str, *, can_verify_drafts: bool, has_draft_model: bool = False
    ) -> "ModelInfo":
        return ModelInfo(
            device,
            dtype,
            model.vocabulary.size,
            model.context_length,
            length_scaling=model.length_scaling,
            can_exceed_context=model.can_exceed_context,
            can_verify_drafts=can_verify_drafts,
            draft_source="DRAFT_MODEL" if has_draft_model else "MTP_HEAD" if model.mtp else None,
        )


class BatchLimits(NamedTuple):
    """The largest batch that a step may hold."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    # Slots are numbered from 1, and the rank is that of one stored layer.
    adapter_slots: int = 0
    max_lora_rank: int = 0
    # 0 if no batch will have an image.
    image_row_width: int = 0


class ScoreRequest(NamedTuple):
    """A request for the logprob of each of `following`, from the logits of `logits_indices[first:]`."""

    first: int
    following: Ids
    top_n: int


@dataclass(frozen=True)
class StepInput:
    batch: Batch
    score_requests: Sequence[ScoreRequest]
    # A row with drafts has one for each of them and one more, in the order of their positions.
    sample_requests: Sequence[SampleRequest]
    # For each sample request, the entry of `logits_indices` whose logits it samples from.
    sample_indices: list[int]
    tokenization: Tokenization
    # By index in `sample_requests`: the bitset for `allowed`. The first call waits for the router, so make it late.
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
    # For each sample request, on every rank. They may be `UNSEEN`, but not in a row with drafts: every rank verifies
    # those by these tokens, and so must also learn which are `FAILED`.
    tokens: Sequence[int]
    # Any thread may call it.
    wait: Callable[[], StepOutput]
    # Waits for the tokens that are `UNSEEN`. Only a back end with a `draft_runner` gives it.
    read_tokens: Callable[[], Sequence[int]] | None = None


class DraftPass(NamedTuple):
    """A forward pass of a draft model or an MTP head."""

    batch: Batch
    # For an MTP head, which hidden state each token takes: an index among the step's tokens in the first pass after a
    # step, and among the last pass's requests after that.
    previous: Ids
    # One for each of the batch's `logits_indices`, and how many of its tokens are not proposed ones.
    requests: Sequence[SampleRequest]
    settled: Sequence[int]
    tokenization: Tokenization
    is_driver: bool


class Proposed(NamedTuple):
    """For each request of a pass, on every rank. A token may be `FAILED`."""

    tokens: list[int]
    logprobs: list[float]


class DraftRunner(Protocol):
    # For a draft model, its layers of the back end's cache.
    cache_specs: list[CacheSpec]

    def run(self, own: DraftPass) -> Proposed:
        """Waits for the device only if there are requests."""


class Backend(Protocol):
    """One rank's part of a model, on a device. All ranks must make the same calls."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def is_asynchronous(self) -> bool:
        """Whether `launch` returns before its work is done."""

    @property
    def cache_layout(self) -> CacheLayout: ...

    @property
    def draft_runner(self) -> DraftRunner | None:
        """There is one after `allocate`, if `info` names a `draft_source`."""

    def prepare(self, limits: BatchLimits) -> None:
        """Comes before the cache is sized."""

    def free_bytes(self) -> int:
        """The most that the cache could take on this rank."""

    def default_cache_bytes(self) -> int: ...

    def agree_on(self, blocks: int) -> int:
        """The size of the cache, as `CacheLayout` counts it, if this rank has room for `blocks`."""

    def allocate(self, pool_blocks: Sequence[int]) -> None:
        """Makes an empty cache. Comes before any step."""

    def admit(self, slot: int, params: SamplingParams) -> None: ...

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        """Overwrites a slot that no step in flight uses, and returns when the next step may use it.

        It comes after `allocate`, from any thread, while steps and other loads go on. Ranks call it in any order, so it
        uses no collective. It may raise a `Failure`.
        """

    def launch(self, step: StepInput) -> Launched: ...

    def accept_drafts(self, counts: Ids) -> None:
        """Follows the launch of a batch with drafts, and says how many of each row's were accepted.

        The launch leaves recurrent state as it is before a row's drafts, and this advances it over the accepted ones.
        Keys and values need nothing, since the next row overwrites those of rejected drafts.
        """

    def copy_states(self, copies: Ids) -> None:
        """Rows of a state group, a source block and a destination block, in order with each other and with steps."""
