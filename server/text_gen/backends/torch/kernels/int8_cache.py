"""Writes to an 8-bit cache, as `StoredHeads.write` does. A head is held whole, to find its scale."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch import stored_heads
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.hadamard import rotated
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next

LARGEST_LEVEL = tl.constexpr(float(stored_heads.LARGEST_LEVEL))
_SMALLEST_SCALE = tl.constexpr(stored_heads.SMALLEST_SCALE)
_VALUES_AT_ONCE = 512


@triton.jit
def store_rounded(x: tl.tensor, target: tl.tensor, scales: tl.tensor, present: tl.tensor, inside: tl.tensor) -> None:
    """`x` has a head in each row, padded with zeros. `scales` and `present` are columns."""
    sizes = tl.abs(x)
    scale = tl.maximum(tl.max(sizes, 1, keep_dims=True) / LARGEST_LEVEL, _SMALLEST_SCALE)
    tl.store(target, tl.floor(x / scale + 0.5).to(tl.int8), present & inside)
    # A maximum passes over NaN, and integers would hide it.
    tl.store(scales, scale + tl.sum(sizes * 0, 1, keep_dims=True), present)


@triton.jit
def _turned(
    source: tl.tensor,
    present: tl.tensor,
    table: tl.tensor,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Heads in float32, after the rope and the Walsh-Hadamard transform."""
    dimensions = tl.arange(0, TILE)[None, :]
    x = tl.load(source + dimensions, present & (dimensions < SIZE), 0.0).to(tl.float32)
    if HALF > 0:
        is_first, turns = dimensions < HALF, dimensions < 2 * HALF
        partners = tl.load(source + dimensions + tl.where(is_first, HALF, -HALF), present & turns, 0.0).to(tl.float32)
        cosines = tl.load(table + dimensions % HALF, turns, 1.0)
        sines = tl.load(table + HALF + dimensions % HALF, turns, 0.0)
        x = x * cosines + partners * tl.where(is_first, -sines, sines)
    if GROUP > 1:
        x = tl.reshape(rotated(tl.reshape(x, [x.shape[0] * TILE]), GROUP), x.shape) * GROUP**-0.5
    return x


@Chained
@triton.jit
def _rotate_and_round(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    cached_keys: tl.tensor,
    key_scales: tl.tensor,
    cached_values: tl.tensor,
    value_scales: tl.tensor,
    slot_mapping: tl.tensor,
    table: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PAGE_BYTES: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without `key_scales`, the keys stay in floats."""
    QUERY_TILES: tl.constexpr = (QUERIES + HEADS - 1) // HEADS
    KEY_TILES: tl.constexpr = (KEYS + HEADS - 1) // HEADS
    KEY_PAGE: tl.constexpr = PAGE_BYTES * 8 // cached_keys.dtype.element_ty.primitive_bitwidth
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dimensions = tl.arange(0, TILE)[None, :]
    inside = dimensions < SIZE
    if HALF > 0:
        table += token * 2 * HALF
    release_next()
    await_previous()
    if tile < QUERY_TILES:
        heads = tile * HEADS + tl.arange(0, HEADS)[:, None]
        present = heads < QUERIES
        x = _turned(queries + token * QUERY_STRIDE + heads * SIZE, present, table, HALF, SIZE, GROUP, TILE)
        tl.store(out + (token * QUERIES + heads) * SIZE + dimensions, narrow(x, out.dtype.element_ty), present & inside)
    else:
        heads = (tile - QUERY_TILES) % KEY_TILES * HEADS + tl.arange(0, HEADS)[:, None]
        slot, present = tl.load(slot_mapping + token).to(tl.int64), heads < KEYS
        page, own = slot // PAGE, slot % PAGE * KEYS + heads
        if tile < QUERY_TILES + KEY_TILES:
            x = _turned(keys + token * KEY_STRIDE + heads * SIZE, present, table, HALF, SIZE, GROUP, TILE)
            key_target = cached_keys + page * KEY_PAGE + own * SIZE + dimensions
            if key_scales is None:
                tl.store(key_target, narrow(x, cached_keys.dtype.element_ty), present & inside)
            else:
                store_rounded(x, key_target, key_scales + page * (PAGE_BYTES // 4) + own, present, inside)
        else:
            x = _turned(values + token * VALUE_STRIDE + heads * SIZE, present, table, 0, SIZE, 1, TILE)
            value_target = cached_values + page * PAGE_BYTES + own * SIZE + dimensions
            store_rounded(x, value_target, value_scales + page * (PAGE_BYTES // 4) + own, present, inside)


def rotate_and_round(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    table: torch.Tensor | None,
    slot_mapping: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    (tokens, heads, size), half = queries.shape, 0 if table is None else table.shape[1] // 2
    out, levels, tile = queries.new_empty(queries.shape), cache.values.numbers, power_of_two(size)
    at_once, group = max(_VALUES_AT_ONCE // tile, 1), 1 if cache.hadamard is None else len(cache.hadamard)
    strides = queries.stride(0), keys.stride(0), values.stride(0), levels.stride(0)
    _rotate_and_round(
        (tokens, tiles(heads, at_once) + 2 * tiles(keys.shape[1], at_once)),
        (queries, keys, values, out, *cache.keys, *cache.values, slot_mapping, table),
        (*strides, levels.shape[1], heads, keys.shape[1], size, half, group, at_once, tile),
        warps=2,
    )
    return out
