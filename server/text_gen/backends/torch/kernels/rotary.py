"""Rotates queries and keys, and writes keys and values to the cache."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.int8_cache import rotate_and_round
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next

HEADS_AT_ONCE = 8


@triton.jit
def move_heads(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    table: tl.tensor,
    HALF: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE: tl.constexpr,
    INTERLEAVED: tl.constexpr = False,
) -> None:
    """`source` and `target` are columns of pointers to heads. The first `2 * HALF` values are rotated on the way."""
    if HALF > 0:
        pairs = tl.arange(0, PAIRS)[None, :]
        cosines, sines = tl.load(table + pairs, pairs < HALF, 0.0), tl.load(table + HALF + pairs, pairs < HALF, 0.0)
        turned = present & (pairs < HALF)
        firsts = source + (2 if INTERLEAVED else 1) * pairs
        a = tl.load(firsts, turned, 0.0).to(tl.float32)
        b = tl.load(firsts + (1 if INTERLEAVED else HALF), turned, 0.0).to(tl.float32)
        tl.store(target + pairs, narrow(a * cosines - b * sines, target.dtype.element_ty), turned)
        tl.store(target + HALF + pairs, narrow(b * cosines + a * sines, target.dtype.element_ty), turned)
    if 2 * HALF < SIZE:
        rest = 2 * HALF + tl.arange(0, TILE)[None, :]
        copied = present & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, copied, 0.0), copied)


@Chained
@triton.jit
def _rotate_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    slot_mapping: tl.tensor,
    table: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Queries, keys and values have programs of their own, so that none waits for memory more than once."""
    QUERY_TILES: tl.constexpr = (QUERIES + HEADS - 1) // HEADS
    KEY_TILES: tl.constexpr = (KEYS + HEADS - 1) // HEADS
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if HALF > 0:
        table += token * 2 * HALF
    release_next()
    await_previous()
    if tile < QUERY_TILES:
        heads = tile * HEADS + tl.arange(0, HEADS)[:, None]
        source, target = queries + token * QUERY_STRIDE + heads * SIZE, out + (token * QUERIES + heads) * SIZE
        move_heads(source, target, heads < QUERIES, table, HALF, SIZE, PAIRS, TILE)
    else:
        heads = (tile - QUERY_TILES) % KEY_TILES * HEADS + tl.arange(0, HEADS)[:, None]
        slot, within, present = tl.load(slot_mapping + token).to(tl.int64), heads * SIZE, heads < KEYS
        cached = slot // PAGE * PAGE_STRIDE + slot % PAGE * KEYS * SIZE + within
        if tile < QUERY_TILES + KEY_TILES:
            move_heads(
                keys + token * KEY_STRIDE + within, cached_keys + cached, present, table, HALF, SIZE, PAIRS, TILE
            )
        else:
            move_heads(
                values + token * VALUE_STRIDE + within, cached_values + cached, present, table, 0, SIZE, PAIRS, TILE
            )


def rotate_and_cache(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    table: torch.Tensor | None,
    slot_mapping: torch.Tensor,
    cache: LayerCache,
) -> torch.Tensor:
    if cache.values.scales is not None:
        return rotate_and_round(queries, keys, values, table, slot_mapping, cache)
    (tokens, heads, size), half = queries.shape, 0 if table is None else table.shape[1] // 2
    out, cached = queries.new_empty(queries.shape), cache.keys.numbers
    strides = queries.stride(0), keys.stride(0), values.stride(0), cached.stride(0)
    sizes = cached.shape[1], heads, keys.shape[1], size, half
    _rotate_and_cache(
        (tokens, tiles(heads, HEADS_AT_ONCE) + 2 * tiles(keys.shape[1], HEADS_AT_ONCE)),
        (queries, keys, values, out, cached, cache.values.numbers, slot_mapping, table),
        (*strides, *sizes, HEADS_AT_ONCE, power_of_two(half), power_of_two(size)),
        warps=2,
    )
    return out
