"""Adds `b @ a @ x` to a product, each row with its own adapter. A program takes a tile of rows that share one.

The first kernel multiplies by `a`, with the inputs split among programs, since a decode has so few tiles. The second
adds up their sums in a fixed order, and multiplies by `b`. Both end at once for a layer that an adapter leaves alone.

Tiles and ranks are written before a forward pass begins, so the kernels read them before `await_previous`.
"""

import math
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch import adapter_rows
from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.adapter_slots import ProductSlots
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.common import dot, narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next

_TILE_ROWS, _TILE_RANKS = tl.constexpr(adapter_rows.TILE_ROWS), tl.constexpr(16)
_MOST_SPLITS = tl.constexpr(8)
# Of a tile's inputs or outputs. Float32 stays off the tensor cores, where a wider tile would spill registers.
_WIDEST_TILE = {2: 256, 4: 32}


@triton.jit
def _read_tile(row_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index of its slot or -1, and a column of its rows."""
    tile = row_tiles + tl.program_id(0) * (1 + _TILE_ROWS)
    return tl.load(tile).to(tl.int64) - 1, tl.load(tile + 1 + tl.arange(0, _TILE_ROWS)[:, None]).to(tl.int64)


@Chained
@triton.jit(do_not_specialize=["count"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    row_tiles: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    BY_HEAD: tl.constexpr,
    TERMS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """`partials` is `(splits, count, TERMS, RANK)`."""
    term, first_rank = tl.program_id(1) % TERMS, tl.program_id(1) // TERMS * _TILE_RANKS
    split, splits = tl.program_id(2), tl.num_programs(2)
    release_next()
    slot, rows = _read_tile(row_tiles)
    rank = tl.load(ranks + slot * (TERMS + 1) + term, slot >= 0, 0)
    await_previous()
    if first_rank >= rank:
        return
    own, columns = first_rank + tl.arange(0, _TILE_RANKS), tl.arange(0, TILE_INPUTS)[None, :]
    left = x + (rows * TERMS + term if BY_HEAD else rows) * INPUTS + columns
    right = a + ((slot * RANK + own[:, None]) * TERMS + term) * INPUTS + columns
    STEPS: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    total = tl.zeros([_TILE_ROWS, _TILE_RANKS], tl.float32)
    for step in range(split * STEPS // splits, (split + 1) * STEPS // splits):
        done = step * TILE_INPUTS
        is_input = columns < INPUTS - done
        factors = tl.load(right + done, (own < rank)[:, None] & is_input, 0.0)
        total = dot(tl.load(left + done, (rows >= 0) & is_input, 0.0).to(factors.dtype), tl.trans(factors), total)
    sums = partials + ((split * count + rows) * TERMS + term) * RANK + own[None, :]
    tl.store(sums, total, (rows >= 0) & (own < rank)[None, :])


@Chained
@triton.jit(do_not_specialize=["count", "splits"])
def _expand(
    partials: tl.tensor,
    b: tl.tensor,
    affine: tl.tensor,
    bias: tl.tensor,
    ranks: tl.tensor,
    bounds: tl.tensor,
    row_tiles: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    MULTIPLE: tl.constexpr,
    TERMS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """All `bounds` are multiples of `MULTIPLE`, and rounding them tells the compiler that it may use wide loads."""
    term = tl.program_id(2)
    release_next()
    slot, rows = _read_tile(row_tiles)
    rank = tl.load(ranks + slot * (TERMS + 1) + term, slot >= 0, 0)
    is_affine = tl.load(ranks + slot * (TERMS + 1) + TERMS, slot >= 0, 0)
    first = tl.load(bounds + term) // MULTIPLE * MULTIPLE + tl.program_id(1) * TILE_OUTPUTS
    stop = tl.load(bounds + term + 1) // MULTIPLE * MULTIPLE
    await_previous()
    if (rank + is_affine == 0) | (first >= stop):
        return
    columns = first + tl.arange(0, TILE_OUTPUTS)[None, :]
    is_row, is_column, cells = rows >= 0, columns < stop, out + rows * OUTPUTS + columns
    total = tl.load(cells, is_row & is_column, 0.0).to(tl.float32)
    if is_affine != 0:
        scales = tl.load(affine + slot * 2 * OUTPUTS + columns, is_column, 0.0)
        shifts = tl.load(affine + (slot * 2 + 1) * OUTPUTS + columns, is_column, 0.0)
        if bias is not None:
            # The matrix's own bias is not scaled.
            shifts += (1 - scales) * tl.load(bias + columns, is_column, 0.0).to(tl.float32)
        total = total * scales + shifts
    for first_rank in range(0, rank, _TILE_RANKS):
        own = first_rank + tl.arange(0, _TILE_RANKS)
        factors = tl.load(b + (slot * RANK + own[:, None]) * OUTPUTS + columns, (own < rank)[:, None] & is_column, 0.0)
        shrunk = tl.zeros([_TILE_ROWS, _TILE_RANKS], tl.float32)
        for split in tl.static_range(_MOST_SPLITS):
            sums = partials + ((split * count + rows) * TERMS + term) * RANK + own[None, :]
            shrunk += tl.load(sums, is_row & (own < tl.where(split < splits, rank, 0))[None, :], 0.0)
        total = dot(narrow(shrunk, factors.dtype), factors, total)
    tl.store(cells, narrow(total, out.dtype.element_ty), is_row & is_column)


def add_low_rank(
    specs: Specs, out: Tensor, x: Tensor, bias: Tensor | None, own: ProductSlots, rows: AdapterRows
) -> Tensor:
    (_, rank, terms, inputs), bounds, count, out = own.a.shape, own.layout.bounds, len(x), out.contiguous()
    widest = max(stop - first for first, stop in pairwise(bounds))
    tile_inputs, tile_outputs = (
        min(max(power_of_two(size), 16), _WIDEST_TILE[own.a.itemsize]) for size in (inputs, widest)
    )
    programs = len(rows.tiles), terms * tiles(rank, _TILE_RANKS.value)
    # By the fewest tiles that the rows can have, since they may all share an adapter whose rank is small.
    wanted = tiles(2 * specs.processors, tiles(count, _TILE_ROWS.value) * terms)
    splits = min(wanted, tiles(inputs, tile_inputs), _MOST_SPLITS.value)
    partials = x.new_empty(splits, count, terms, rank, dtype=torch.float32)
    _shrink(
        (*programs, splits),
        (x.contiguous(), own.a, own.ranks, rows.tiles, partials, count),
        (inputs, own.layout.by_head, terms, rank, tile_inputs),
        registers=255,
    )
    _expand(
        (len(rows.tiles), tiles(widest, tile_outputs), terms),
        (partials, own.b, own.affine, bias, own.ranks, own.bounds, rows.tiles, out, count, splits),
        (bounds[-1], math.gcd(*bounds, 16), terms, rank, tile_outputs),
        stages=1,
        registers=255,
    )
    return out
