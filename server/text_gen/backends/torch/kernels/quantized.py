"""The product with quantized weights, which are widened a tile at a time and never written out."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import dot, narrow, tiles
from text_gen.backends.torch.kernels.widening import bits_of, widen_integers
from text_gen.backends.torch.quantized import Quantized
from text_gen.layers import forms

# Rows are padded to whole blocks of this many weights, and a group is one block or several.
BLOCK = tl.constexpr(forms.GROUP)
# Up to this many rows the time goes into reading weights, and narrow tiles keep more of the GPU at it.
THIN_ROWS = 32


@triton.jit
def widened_tile(
    levels: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """The weights of `rows` from input `first` on, as float32 `(inputs, outputs)`, with zeros outside the matrix.

    Rotated weights stay so, and meet the activations of `Quantized.rotate`.
    """
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BITS: tl.constexpr = bits_of(ENCODING)
    ROW_BYTES: tl.constexpr = GROUPS * GROUP * BITS // 8
    groups = (first + tl.arange(0, TILE_INPUTS // BLOCK) * BLOCK) // GROUP
    factors = tl.load(
        scales + rows[:, None] * GROUPS + groups[None, :], is_row[:, None] & (groups < GROUPS)[None, :], 0.0
    )
    indices = first // BLOCK * (BLOCK * BITS // 16) + tl.arange(0, TILE_INPUTS * BITS // 16)
    is_stored = is_row[:, None] & (indices < ROW_BYTES // 2)[None, :]
    words = levels.to(tl.pointer_type(tl.int16)) + rows[:, None] * (ROW_BYTES // 2) + indices[None, :]
    return tl.trans(widen_integers(tl.load(words, is_stored, 0), factors, tl.float32, ENCODING))


@triton.jit(do_not_specialize=["count"])
def _quantized_matmul(
    x: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    is_row, is_column, steps = rows < count, columns < OUTPUTS, tl.arange(0, TILE_INPUTS)
    left = x + rows[:, None] * INPUTS + steps[None, :]
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for done in range(0, INPUTS, TILE_INPUTS):
        a = tl.load(left + done, is_row[:, None] & (steps < INPUTS - done)[None, :], 0.0)
        b = widened_tile(
            levels, scales, columns, is_column, done, ENCODING, BLOCK_OUTPUTS, GROUP, INPUTS, TILE_OUTPUTS, TILE_INPUTS
        )
        total = dot(a, narrow(b, a.dtype), total)
    if bias is not None:
        total += tl.load(bias + columns, is_column, 0.0).to(tl.float32)[None, :]
    written = is_row[:, None] & is_column[None, :]
    tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], narrow(total, out.dtype.element_ty), written)


def quantized_matmul(x: torch.Tensor, weight: Quantized, bias: torch.Tensor | None) -> torch.Tensor:
    x, outputs, is_thin = weight.rotate(x), len(weight), len(x) <= THIN_ROWS
    tile_rows, tile_outputs, input_bytes = (16, 32, 512) if is_thin else (128, 128, 128)
    out = x.new_empty(len(x), outputs)
    if out.numel():
        _quantized_matmul[tiles(len(x), tile_rows), tiles(outputs, tile_outputs)](
            *(x.contiguous(), weight.levels, weight.scales, bias, out, len(x)),
            *(*weight.layout, outputs, x.shape[1], tile_rows, tile_outputs, input_bytes // x.itemsize),
            num_warps=4 if is_thin else 8,
            num_stages=3,
        )
    return out
