"""A batch as the device sees it: its decodes first, then its chunks of prompts, and then any bidirectional images.

Each draft attends as a decode of its own. So it cannot spoil an earlier position, even with NaN, and a step of decodes
with drafts fits a graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import Batch, BatchImages
from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.cache import PagedCache
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.spans import StateInputs
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.rope import Rope

Indices = NDArray[np.int64]

# The kinds of attention's rows, in their order on the device.
_DECODE, _CHUNK, _IMAGE = _KINDS = range(3)


@dataclass(frozen=True)
class AttentionMetadata:
    """Some rows of a batch, in one cache group. The tensors are int32."""

    # Where each row's queries start, and where the last one's end.
    query_start_loc: torch.Tensor
    # From the start of the row's table, and with the tokens of this step.
    seq_lens: torch.Tensor
    block_tables: torch.Tensor
    # A graph keeps these two as they were at its capture, so no decode that can be captured may look at them.
    query_lens_cpu: Indices
    seq_lens_cpu: Indices
    max_query_len: int
    # Otherwise a query also sees the later keys of its row, however far a window lets it see back.
    is_causal: bool = True

    @staticmethod
    def stage(
        staging: StagingBuffer, counts: Indices, lengths: Indices, tables: Indices
    ) -> Callable[[], "AttentionMetadata"]:
        columns = [staging.add(values, np.int32) for values in (np.r_[0, counts.cumsum()], lengths, tables)]
        return lambda: AttentionMetadata(columns[0](), columns[1](), columns[2](), counts, lengths, int(counts.max()))


def live_blocks(
    tables: NDArray[Any], slots: NDArray[Any], counts: Indices, lengths: Indices, window: int | None, block_size: int
) -> tuple[Indices, Indices]:
    """The lengths and block tables of some rows, without the stale blocks behind their window or past their end.

    So no attention can read one. Attention depends only on distances, which stay the same. `tables` is by slot.
    """
    firsts = np.maximum(lengths - counts + 1 - window, 0) // block_size if window else np.zeros_like(lengths)
    lasts = (lengths - 1) // block_size
    indices = np.minimum(firsts[:, None] + np.arange((lasts - firsts).max() + 1), lasts[:, None])
    return lengths - firsts * block_size, tables[slots[:, None], indices]


class AttentionInputs(NamedTuple):
    """For one cache group."""

    # Each token's block times the block size, plus its offset.
    slot_mapping: torch.Tensor
    decodes: AttentionMetadata | None
    chunks: AttentionMetadata | None
    # Only in a model whose images are bidirectional in some layer. Each is a row of its own.
    images: AttentionMetadata | None = None


class ImageRows(NamedTuple):
    # The tokens that stand for rows of images, and those rows in float32.
    indices: torch.Tensor
    embeddings: torch.Tensor


@dataclass(frozen=True)
class Inputs:
    # These three have an entry for each token.
    tokens: torch.Tensor
    positions: torch.Tensor
    angles: dict[Rope, torch.Tensor]
    # By cache group.
    attention: dict[int, AttentionInputs]
    state: StateInputs | None
    adapters: AdapterRows | None = None
    images: ImageRows | None = None


@dataclass(frozen=True)
class InputBuilder:
    ropes: Sequence[Rope]
    cache: PagedCache
    # By slot: the token that was sampled last, which the host may not have seen yet.
    last_sampled: torch.Tensor
    # With 0, a batch's adapters are ignored, as in a pass that proposes drafts.
    adapter_slots: int = 0
    has_bidirectional_images: bool = False

    def send(self, device: Device, batch: Batch, padding: int = 0) -> Inputs:
        staging = StagingBuffer()
        arrive, _ = self.stage(staging, batch, padding)
        staging.send(device)
        return arrive()

    def moved_to(self, batch: Batch) -> Indices:
        """Where each of the batch's tokens is on the device."""
        return _Stager(StagingBuffer(), batch, 0, self).moved_to

    def stage(self, staging: StagingBuffer, batch: Batch, padding: int = 0) -> tuple[Callable[[], Inputs], Indices]:
        """Also says where the batch's `logits_indices` end up. Only a batch of decodes can be padded."""
        stager = _Stager(staging, batch, padding, self)
        positions = batch.positions[stager.order]
        # As int32, `UNSEEN` is negative.
        tokens = stager.add(batch.tokens[stager.order].view(np.int32))
        slots, on_device = stager.add(batch.slots.repeat(batch.counts)[stager.order]), stager.add(positions)
        angles = {rope: stager.add(batch.angles(rope)[stager.order], dtype=np.float32) for rope in self.ropes}
        kinds = [group.kind for group in self.cache.layout.groups]
        attention = {group: stager.attention(group) for group, kind in enumerate(kinds) if kind != "state"}
        state = stager.state(kinds.index("state")) if "state" in kinds else None
        adapters = stager.adapters(self.adapter_slots) if self.adapter_slots and len(batch.adapter_slots) else None
        images = stager.images(batch.images) if batch.images else None

        def arrive() -> Inputs:
            return Inputs(
                resolve_unseen(tokens(), slots(), self.last_sampled),
                on_device(),
                {rope: own() for rope, own in angles.items()},
                {group: own() for group, own in attention.items()},
                state() if state else None,
                adapters() if adapters else None,
                images() if images else None,
            )

        return arrive, stager.moved_to[batch.logits_indices]


def resolve_unseen(tokens: torch.Tensor, slots: torch.Tensor, last_sampled: torch.Tensor) -> torch.Tensor:
    """Puts its slot's last sampled token in place of each negative one."""
    return torch.where(tokens < 0, last_sampled.index_select(0, slots), tokens)


def _cut_at_images(
    slots: NDArray[Any], counts: Indices, sees_next: NDArray[np.bool_]
) -> tuple[NDArray[Any], Indices, NDArray[Any]]:
    """Makes each image a row of its own, and gives the kind of each row. `sees_next` is by token.

    So no attention needs a mask: a whole row is causal, or it is not.
    """
    follows = np.r_[False, sees_next[:-1]]
    begins, ends = np.flatnonzero(sees_next & ~follows), np.flatnonzero(follows & ~sees_next) + 1
    bounds = np.unique(np.r_[0, counts.cumsum(), begins, ends])
    firsts, own = bounds[:-1], np.diff(bounds)
    return slots.repeat(counts)[firsts], own, np.where(sees_next[firsts], _IMAGE, np.where(own > 1, _CHUNK, _DECODE))


class _Stager:
    """Orders and pads one batch."""

    def __init__(self, staging: StagingBuffer, batch: Batch, padding: int, builder: InputBuilder) -> None:
        self._staging, self._batch, self._padding, self._cache = staging, batch, padding, builder.cache
        self._drafts = (batch.draft_counts if len(batch.draft_counts) else np.zeros_like(batch.counts)).astype(np.int64)
        # Attention's rows: each row of the batch without its drafts, and then each of those.
        slots = batch.slots.repeat(self._drafts + 1)
        counts = np.ones(len(slots), np.int64)
        counts[(self._drafts + 1).cumsum() - self._drafts - 1] = batch.counts - self._drafts
        kinds = np.where(counts > 1, _CHUNK, _DECODE)
        if batch.images and builder.has_bidirectional_images:
            slots, counts, kinds = _cut_at_images(slots, counts, batch.images.visible_ends > batch.positions + 1)
        lengths = batch.positions[counts.cumsum() - 1].astype(np.int64) + 1
        self._rows = [(slots[own], counts[own], lengths[own]) for own in (kinds == kind for kind in _KINDS)]
        # For each token on the device, its index in the batch; and the other way round.
        self.order = np.argsort(kinds.repeat(counts), kind="stable")
        self.moved_to = np.argsort(self.order)

    def add(self, values: NDArray[Any], filler: int = 0, dtype: type[Any] = np.int64) -> Callable[[], torch.Tensor]:
        return self._staging.add(self._padded(values, filler), dtype)

    def attention(self, group: int) -> Callable[[], AttentionInputs]:
        block_size, spare = self._cache.layout.block_size, self._cache.padding_blocks[group]
        tables, window = self._batch.block_tables[:, group], self._cache.layout.groups[group].window

        def metadata(slots: NDArray[Any], counts: Indices, lengths: Indices) -> Callable[[], AttentionMetadata | None]:
            if not len(slots):
                return lambda: None
            lengths, own = live_blocks(tables, slots, counts, lengths, window, block_size)
            columns = self._padded(counts, 1), self._padded(lengths, 1), self._padded(own, spare)
            return AttentionMetadata.stage(self._staging, *columns)

        slot_mapping = self.add(self._batch.slot_mapping(group, block_size)[self.order], spare * block_size)
        decodes, chunks, images = (metadata(*own) for own in self._rows)
        return lambda: AttentionInputs(slot_mapping(), decodes(), chunks(), images())

    def adapters(self, slot_count: int) -> Callable[[], AdapterRows]:
        by_token = self._batch.adapter_slots.repeat(self._batch.counts)[self.order]
        return AdapterRows.stage(self._staging, self._padded(by_token, 0), slot_count)

    def images(self, images: BatchImages) -> Callable[[], ImageRows]:
        indices = self._staging.add(self.moved_to[images.indices], np.int64)
        embeddings = self._staging.add(images.embeddings, np.float32)
        return lambda: ImageRows(indices(), embeddings())

    def state(self, group: int) -> Callable[[], StateInputs]:
        batch, counts = self._batch, self._padded(self._batch.counts.astype(np.int64), 1)
        blocks = self._padded(batch.block_tables[batch.slots, group, 0], self._cache.padding_blocks[group])
        starts, drafts = self._padded(batch.starts, 0), self._padded(self._drafts, 0)
        moved_to = np.r_[self.moved_to, len(self.order) : counts.sum()]
        return StateInputs.stage(self._staging, blocks, starts, counts, drafts, moved_to)

    def _padded(self, values: NDArray[Any], filler: int) -> NDArray[Any]:
        if not self._padding:
            return values
        return np.concatenate([values, np.full((self._padding, *values.shape[1:]), filler, values.dtype)])
