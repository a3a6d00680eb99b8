"""A batch as recurrent layers see it: runs of tokens that each continue one state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from text_gen.backends.torch.staging import StagingBuffer

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Spans:
    """The tensors are int64, with an entry for each span."""

    blocks: Tensor
    # The span starts at position 0, so its block still holds another sequence's state.
    is_new: Tensor
    # Its tokens among the rows of the operands.
    starts: Tensor
    counts: Tensor
    # The same on the host. For accepted drafts, whose number only the device is told, these counts are upper bounds.
    starts_cpu: Indices
    counts_cpu: Indices
    # Whether the tokens enter the state, as drafts do not until they are accepted.
    advances: bool = True

    @staticmethod
    def stage(
        staging: StagingBuffer, blocks: Indices, is_new: Indices, starts: Indices, counts: Indices
    ) -> Callable[[], "Spans | None"]:
        if not len(blocks):
            return lambda: None
        columns = [staging.add(own, np.int64) for own in (blocks, is_new, starts, counts)]
        return lambda: Spans(columns[0](), columns[1](), columns[2](), columns[3](), starts, counts)

    def __len__(self) -> int:
        return len(self.counts_cpu)

    @property
    def longest(self) -> int:
        return int(self.counts_cpu.max())

    @property
    def arguments(self) -> tuple[object, ...]:
        """As Triton's kernels take them."""
        return self.blocks, self.is_new, self.starts, self.counts, int(self.advances)

    def each(self) -> list["Spans"]:
        return [
            Spans(
                self.blocks[own],
                self.is_new[own],
                self.starts[own],
                self.counts[own],
                self.starts_cpu[own],
                self.counts_cpu[own],
                self.advances,
            )
            for own in (slice(index, index + 1) for index in range(len(self)))
        ]

    def read(self, states: Tensor) -> Tensor:
        """A copy of each span's row of `states`."""
        return states.index_select(0, self.blocks).masked_fill_(self.is_new[:, None] != 0, 0)

    def write(self, states: Tensor, values: Tensor) -> None:
        if self.advances:
            flat = values.flatten(1)
            states[:, : flat.shape[1]].index_copy_(0, self.blocks, flat)


class StateInputs(NamedTuple):
    # The rows of the batch without their drafts: those of one token, and the others.
    decodes: Spans | None
    chunks: Spans | None
    # For the rows that have drafts. These spans count their tokens among `draft_tokens`.
    drafts: Spans | None
    # Where each draft is on the device, and each of those spans' row of the batch.
    draft_tokens: Tensor
    draft_rows: Tensor

    @staticmethod
    def stage(
        staging: StagingBuffer, blocks: Indices, starts: Indices, counts: Indices, drafts: Indices, moved_to: Indices
    ) -> Callable[[], "StateInputs"]:
        """By row, with its first position in `starts`; but `moved_to` has each token's place on the device."""
        known, firsts = counts - drafts, counts.cumsum() - counts
        columns = blocks, (starts == 0).astype(np.int64), moved_to[firsts], known
        decodes, chunks = (Spans.stage(staging, *(own[rows] for own in columns)) for rows in (known == 1, known > 1))
        rows = np.flatnonzero(drafts)
        drafted = Spans.stage(
            staging, blocks[rows], np.zeros_like(rows), (drafts.cumsum() - drafts)[rows], drafts[rows]
        )
        is_draft = np.arange(len(moved_to)) >= (firsts + known).repeat(counts)
        draft_tokens, draft_rows = staging.add(moved_to[is_draft], np.int64), staging.add(rows, np.int64)
        return lambda: StateInputs(decodes(), chunks(), drafted(), draft_tokens(), draft_rows())
