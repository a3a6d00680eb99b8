"""The ways to divide a matrix product that autotuning chooses from."""

from functools import cache
from typing import NamedTuple

from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.common import tiles
from text_gen.layers.forms import Floats, Form
from text_gen.layers.groupwise import Groupwise

# A larger matrix is never widened whole, for the memory that it would take.
_MOST_WIDENED_BYTES = 1 << 30
# With this many rows, widening once for cuBLAS may take less time than widening for each tile of rows.
_WIDENED_ROWS = 512


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    # The programs that share a tile's inputs. Only this needs no compile of its own.
    splits: int = 1
    registers: int | None = None


# By the most rows. For narrow weights the first must fit 99 KiB of shared memory, and all have at least 64 outputs:
# only then do Hopper's tensor cores take the widened weights from registers.
_FLOATS = {
    16: [Tiling(16, 64, 128, 4), Tiling(16, 32, 256, 4)],
    32: [Tiling(32, 64, 128, 4)],
    64: [Tiling(64, 64, 128, 4), Tiling(64, 128, 64, 5)],
    128: [Tiling(128, 128, 64, 5, 8)],
}
_WIDE_TILES = {
    64: [Tiling(64, 64, 128, 3), Tiling(64, 128, 128, 4, 8)],
    128: [Tiling(128, 128, 64, 4, 8), Tiling(128, 64, 64, 4)],
}
_BYTES = {16: [Tiling(16, 64, 128, 4), Tiling(16, 64, 256, 3)], 32: [Tiling(32, 64, 128, 4)], **_WIDE_TILES}
_NIBBLES = {
    16: [Tiling(16, 64, 256, 3), Tiling(16, 64, 128, 5)],
    32: [Tiling(32, 64, 256, 3), Tiling(32, 64, 128, 4)],
    **_WIDE_TILES,
}
# Each weight has its own scale to load, which takes registers and shared memory.
_SCATTERED = {16: [Tiling(16, 64, 32, 3)], 32: [Tiling(32, 64, 32, 3)], 64: [Tiling(64, 64, 32, 3)]}
# float32 stays off the tensor cores, and its operands fill the registers sooner.
_FLOAT32 = Tiling(16, 64, 64, 3)


def most_splits(tiling: Tiling) -> int:
    """One program reads all the partial sums of a tile."""
    return 8 if tiling.rows * tiling.outputs <= 2048 else 4


@cache
def tilings(
    specs: Specs, rows: int | None, outputs: int, inputs: int, form: Form, itemsize: int
) -> tuple[Tiling | None, ...]:
    """For up to that many `rows`, or for any number. None stands for cuBLAS, after widening if need be."""
    if isinstance(form, Floats):
        shapes = _FLOATS.get(rows, []) if rows and itemsize == 2 else []
        return None, *(own for shape in shapes for own in _with_splits(specs, shape, shape.rows, outputs, inputs))
    table = _BYTES
    if isinstance(form, Groupwise):
        table = _SCATTERED if form.scattered_blocks else _NIBBLES if form.bits <= 4 else _BYTES
    shapes = table[min(rows or max(table), max(table))] if itemsize == 2 else [_FLOAT32]
    if specs.capability < (9, 0):
        # The activations then pass through registers too, and 4 warps have too few for 128 rows.
        shapes = [shape for shape in shapes if shape.rows <= 16 * shape.warps]
    can_widen = outputs * inputs * itemsize <= _MOST_WIDENED_BYTES
    if rows is None or (itemsize > 2 and rows > 2 * _FLOAT32.rows):
        return (None if can_widen else shapes[0],)
    tiled = tuple(own for shape in shapes for own in _with_splits(specs, shape, rows, outputs, inputs))
    return (None, *tiled) if can_widen and rows >= (128 if table is _SCATTERED else _WIDENED_ROWS) else tiled


def _with_splits(specs: Specs, tiling: Tiling, rows: int, outputs: int, inputs: int) -> list[Tiling]:
    """As many as give each processor up to two programs, or one, or four."""
    programs = tiles(rows, tiling.rows) * tiles(outputs, tiling.outputs)
    most = min(most_splits(tiling), inputs // (2 * tiling.inputs))
    counts = (max(min(share * specs.processors // programs, most), 1) for share in (2, 1, 4))
    # Left to itself, the compiler for Blackwell spills a few registers to fit more programs.
    registers = 255 if specs.capability >= (10, 0) else None
    return [tiling._replace(splits=count, registers=registers) for count in dict.fromkeys(counts)]
