"""Widens quantized and FP8 weights outside a product: a whole matrix for cuBLAS, or some rows of an embedding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.common import narrow, tiles
from text_gen.backends.torch.kernels.fp8 import FP8_INPUTS, widen_fp8
from text_gen.backends.torch.kernels.groupwise import finish, widen_tile
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.product import encoding_of, operands
from text_gen.backends.torch.kernels.tiles import load_columns, spread
from text_gen.backends.torch.matrices import UniformMatrix
from text_gen.backends.torch.packed import Packed


@Chained
@triton.jit(do_not_specialize=["count"])
def _widen_rows(
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    zero_points: tl.tensor,
    multipliers: tl.tensor,
    row_scales: tl.tensor,
    block_indices: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    # Neighbouring programs write neighbouring memory.
    row_tile, tile = tl.program_id(0) // tl.cdiv(inputs, TILE_INPUTS), tl.program_id(0) % tl.cdiv(inputs, TILE_INPUTS)
    places = row_tile.to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    rows = tl.minimum(places, count - 1)
    release_next()
    await_previous()
    if chosen is not None:
        rows = tl.load(chosen + rows).to(tl.int64)
    if encoding_of(FORM) == "fp8":
        GROUPS: tl.constexpr = TILE_INPUTS // FP8_INPUTS if FORM.grouped else 1
        width, groups = tl.cdiv(inputs, 16) * 8, tl.cdiv(inputs, FP8_INPUTS) if FORM.grouped else 1
        word_rows = codes.to(tl.pointer_type(tl.int16)) + rows * width
        words = load_columns(word_rows, tile * (TILE_INPUTS // 2), width, TILE_INPUTS // 2, False)
        first = tile * GROUPS if FORM.grouped else 0
        factors = load_columns(scales + rows // FORM.block_outputs * groups, first, groups, GROUPS, False)
        weights = widen_fp8(words, out.dtype.element_ty).to(tl.float32) * spread(factors, TILE_INPUTS)
    else:
        stored = codes, high_bits, scales, offsets, zero_points, multipliers, row_scales, block_indices
        weights = widen_tile(stored, rows, tile, inputs, tl.float32, FORM, TILE_INPUTS, 1)
        weights = finish(weights, stored, rows, tl.float32, FORM)
    columns = tile * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :]
    is_written = (places < count)[:, None] & (columns < inputs)
    tl.store(out + places[:, None] * inputs + columns, narrow(weights, out.dtype.element_ty), is_written)


def widen_matrix(weight: Packed | Float8, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """All rows, or those named. The columns stay as they are held, which may be rotated or sorted."""
    (stored, form), tile = operands(weight), (8, 512)
    count, inputs = len(weight if rows is None else rows), weight.held_inputs
    out = weight.codes.new_empty(count, inputs, dtype=dtype)
    if out.numel():
        grid = (tiles(count, tile[0]) * tiles(inputs, tile[1]),)
        _widen_rows(grid, (*stored, rows, out, count), (inputs, form, *tile))
    return out


def look_up(table: UniformMatrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(table, Tensor):
        return table.index_select(0, rows).to(dtype)
    if isinstance(table, Packed) and table.changes_inputs:
        return table.as_stored(widen_matrix(table, torch.float32, rows)).to(dtype)
    return widen_matrix(table, dtype, rows)
