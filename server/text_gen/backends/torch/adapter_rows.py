"""Which adapter each row of some activations has, as the device sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from text_gen.backends.torch.staging import StagingBuffer

# The fewest that the tensor cores take.
TILE_ROWS = 16


class AdapterRows(NamedTuple):
    """Both are int32. Slots are numbered from 1, and 0 is no adapter."""

    slots: Tensor
    # The rows again, in tiles that have one adapter each: its slot, and then `TILE_ROWS` rows or -1. A tile of slot 0
    # is empty, so the same number of tiles serves every batch of a graph.
    tiles: Tensor

    @staticmethod
    def stage(staging: StagingBuffer, slots: NDArray[Any], slot_count: int) -> Callable[[], "AdapterRows"]:
        rows = np.flatnonzero(slots)
        rows = rows[np.argsort(slots[rows], kind="stable")]
        own = slots[rows]
        places = (np.arange(len(own)) - np.searchsorted(own, own)) % TILE_ROWS
        numbers = np.cumsum(places == 0) - 1
        tiles = np.full((most_tiles(len(slots), slot_count), 1 + TILE_ROWS), -1)
        tiles[:, 0] = 0
        tiles[numbers, 0], tiles[numbers, 1 + places] = own, rows
        columns = staging.add(slots, np.int32), staging.add(tiles, np.int32)
        return lambda: AdapterRows(columns[0](), columns[1]())


def most_tiles(rows: int, slot_count: int) -> int:
    """Only the last tile of each adapter may have room to spare."""
    return min(rows, (rows + slot_count * (TILE_ROWS - 1)) // TILE_ROWS)
