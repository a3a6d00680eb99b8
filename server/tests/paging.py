"""Sends an engine steps as the router does, with blocks that are taken when needed and given back when done with."""

from typing import NamedTuple

import numpy as np

from text_gen.engine.messages import SAMPLE, Lookahead, Step

# In no pool, so the kernels panic if they read it.
NO_BLOCK = 2**31


class Row(NamedTuple):
    slot: int
    start: int
    # Without the drafts.
    count: int
    flags: int = SAMPLE
    drafts: tuple[int, ...] = ()
    lookahead: int = 0


def ids(values):
    return np.array(values, np.uint32)


class Pager:
    def __init__(self, engine):
        self.engine, self.layout = engine, engine.cache_layout
        # The last block that was freed is the first to be used again, whichever group had it.
        self.free = [list(range(count)) for count in engine.pool_blocks]
        self.tables = {}

    def step(self, rows, admissions=(), masks=None, restores=(), snapshots=(), image_embeddings=None):
        for admit in admissions:
            self.release(admit.slot)
        edits = [edit for row in rows for edit in self._trim(row)] + [edit for row in rows for edit in self._grow(row)]
        drafts = [draft for row in rows for draft in row.drafts]
        step = Step(
            admissions,
            ids(edits).reshape(-1, 4),
            ids([row.slot for row in rows]),
            ids([row.start for row in rows]),
            ids([row.count + len(row.drafts) for row in rows]),
            bytes(row.flags for row in rows),
            ids([len(row.drafts) for row in rows] if drafts else []),
            ids(drafts),
            ids([(self._state_group, block, self._state_of(slot)) for block, slot in restores]),
            ids([(self._state_group, self._state_of(slot), block) for slot, block in snapshots]),
            [Lookahead(index, row.lookahead) for index, row in enumerate(rows) if row.lookahead],
            image_embeddings,
        )
        return self.engine.launch(step, lambda: masks)()

    def release(self, slot):
        for group, (_, _, pool) in enumerate(self.layout.groups):
            self.free[pool] += self.tables.pop((slot, group), {}).values()

    @property
    def _state_group(self):
        return len(self.layout.groups) - 1

    def _state_of(self, slot):
        return self.tables[slot, self._state_group][0]

    def _needed(self, row, group):
        kind, window, _ = self.layout.groups[group]
        first, end = max(row.start + 1 - window, 0) if window else 0, row.start + row.count + len(row.drafts)
        end += row.lookahead
        return (
            range(1) if kind == "state" else range(first // self.layout.block_size, -(-end // self.layout.block_size))
        )

    def _trim(self, row):
        for group, (_, _, pool) in enumerate(self.layout.groups):
            table = self.tables.setdefault((row.slot, group), {})
            for index in sorted(table.keys() - self._needed(row, group)):
                self.free[pool].append(table.pop(index))
                yield row.slot, group, index, NO_BLOCK

    def _grow(self, row):
        for group, (_, _, pool) in enumerate(self.layout.groups):
            table = self.tables[row.slot, group]
            for index in sorted(self._needed(row, group) - table.keys()):
                table[index] = self.free[pool].pop()
                yield row.slot, group, index, table[index]
