"""The product of 16-bit activations with a few rows of float32 weights, such as a router's, in float32."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch import tuning
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.exact_product import ROW_COUNTS
from text_gen.backends.torch.kernels.common import dot, narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.precise import peel


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# For each of `ROW_COUNTS`.
_CANDIDATES = (
    [Tiles(1, 2, 2048, 4, 1)],
    [Tiles(32, 8, 64, 2, 6), Tiles(4, 4, 1024, 8, 1)],
    [Tiles(64, 32, 64, 4, 3)],
)


@Chained
@triton.jit(do_not_specialize=["count", "outputs"])
def _exact_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    across = tl.cdiv(outputs, TILE_OUTPUTS)
    rows = (tl.program_id(0) // across).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns, steps = tl.program_id(0) % across * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_INPUTS)
    is_row, is_column = (rows < count)[:, None], columns < outputs
    left, right = x + rows[:, None] * inputs + steps[None, :], weight + columns[:, None] * inputs + steps[None, :]
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    release_next()
    await_previous()
    for done in range(0, inputs, TILE_INPUTS):
        is_input = (steps < inputs - done)[None, :]
        a, b = tl.load(left + done, is_row & is_input, 0.0), tl.load(right + done, is_column[:, None] & is_input, 0.0)
        if TILE_ROWS < 16:
            total += tl.sum(a.to(tl.float32)[:, None, :] * b[None, :, :], 2)
        elif a.dtype == tl.bfloat16:
            # Three terms are all of a float32. The tensor cores cut sums off, so the long sum is made outside them.
            first, rest = peel(b)
            second, rest = peel(rest)
            part = dot(a, tl.trans(second), dot(a, tl.trans(narrow(rest, tl.bfloat16)), None))
            total += dot(a, tl.trans(first), part)
        else:
            total += tl.dot(a.to(tl.float32), tl.trans(b), input_precision="tf32x3")
    if bias is not None:
        total += tl.load(bias + columns, is_column, 0.0)[None, :]
    tl.store(out + rows[:, None] * outputs + columns[None, :], total, is_row & is_column[None, :])


def launch(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, tile: Tiles) -> None:
    count, outputs = out.shape
    grid = (tiles(count, tile.rows) * tiles(outputs, tile.outputs),)
    _exact_matmul(grid, (x, weight, bias, out, count, outputs), (x.shape[1], *tile[:3]), tile.warps, tile.stages, 255)


def exact_matmul(specs: Specs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out, size = weight.new_empty(len(x), len(weight)), bisect_left(ROW_COUNTS[:-1], len(x))
    if out.numel():
        run = partial(launch, x.contiguous(), weight, bias, out)
        run(tuning.fastest(specs, ("exact", size, tuple(weight.shape), x.dtype), _CANDIDATES[size], run))
    return out
