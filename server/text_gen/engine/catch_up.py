"""Which positions a draft model has computed.

It runs only while its drafts pay, so a busy server does not pay for it. Its keys and values lie in the model's blocks,
so progress is counted by block: then it holds for every request that shares one, and across a preemption.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from text_gen.backends.base import Batch
from text_gen.sampling.types import Ids


class CatchUp:
    def __init__(self, block_tables: Ids, groups: Iterable[int], blocks: int, block_size: int) -> None:
        """`groups` are those that hold the draft model's layers, and `blocks` is the size of their pool."""
        self._tables, self._groups, self._block_size = block_tables, sorted(set(groups)), block_size
        # By block: how many of its first positions are done.
        self._done = np.zeros(blocks, np.int32)

    def forget_new_blocks(self, batch: Batch) -> None:
        """A block has new tokens when the model computes its first position."""
        (firsts,) = (batch.positions % self._block_size == 0).nonzero()
        if len(firsts):
            slots, indices = batch.slots.repeat(batch.counts)[firsts], batch.positions[firsts] // self._block_size
            self._done[self._tables[slots, :, indices][:, self._groups]] = 0

    def plan(self, lengths: Sequence[tuple[int, int]], budget: int) -> Iterator[tuple[int, range]]:
        """The positions to compute in some slots, each given with its number of tokens. They then count as done.

        Those with the least left come first, and together they get at most `budget` positions.
        """
        missing = [(slot, range(self._first_missing(slot, length - 1), length)) for slot, length in lengths]
        written: set[int] = set()
        for slot, wanted in sorted(missing, key=lambda own: len(own[1])):
            if not (positions := wanted[:budget]):
                return
            indices = np.arange(positions.start // self._block_size, positions[-1] // self._block_size + 1)
            blocks = self._tables[slot, self._groups, indices[0] : indices[-1] + 1]
            # Two rows must not write one block. The second finds it done in the next step.
            if written.isdisjoint(own := blocks.ravel().tolist()):
                written.update(own)
                budget -= len(positions)
                # The last token's block is only lent until the model computes that position.
                end = min(positions.stop, wanted.stop - 1)
                self._done[blocks] = (end - indices * self._block_size).clip(0, self._block_size)
                yield slot, positions

    def _first_missing(self, slot: int, end: int) -> int:
        done = self._done[self._tables[slot, self._groups, : -(-end // self._block_size)]].min(0)
        (partial,) = (done < self._block_size).nonzero()
        return min(int(partial[0] * self._block_size + done[partial[0]]), end) if len(partial) else end
