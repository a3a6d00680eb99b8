"""Attention that reads the pages in place, with an online softmax in base 2.

A program takes one KV head of one sequence, and a tile of (token, query head) pairs that share it, so keys are read
once for the whole group. Where such programs are too few to fill the GPU, the keys are split among more of them.

Lengths and block tables are written before a forward pass begins, so the kernels read them before `await_previous`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels.common import INTERPRETED, dot, narrow, power_of_two, tanh, tiles
from text_gen.backends.torch.kernels.int8_cache import LARGEST_LEVEL
from text_gen.backends.torch.kernels.launch import Chained, await_previous, prefetch, release_next
from text_gen.backends.torch.stored_heads import StoredHeads

# Finite, so that a tile in which a query sees no key gives zeros and not NaN.
NO_PEAK = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
# A split has a multiple of this many keys, and so of any tile's.
SPLIT_UNIT = tl.constexpr(128)
_JOINED_PAIRS, _JOINED_SPLITS, _JOINED_SIZE = 4, 16, 128


class Operands(NamedTuple):
    # `(tokens, heads, size + rope)`, contiguous.
    queries: torch.Tensor
    keys: StoredHeads
    # None in latent attention, where the keys serve.
    values: StoredHeads | None
    metadata: AttentionMetadata
    scale: float
    # Only in latent attention. With keys in floats, each follows its key in memory.
    rope_keys: StoredHeads | None = None
    window: int | None = None
    softcap: float | None = None
    slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    # How many of its row's later keys a query sees. None in a layer where it never sees any, which costs nothing.
    ahead: int | None = None


class Tile(NamedTuple):
    pairs: int
    keys: int
    warps: int
    stages: int


class Splits(NamedTuple):
    """How many of them a row uses depends on its length, which in a graph only the GPU knows."""

    most: int
    least_keys: int


@triton.jit
def keys_per_split(length: tl.tensor, splits: tl.tensor, least_keys: tl.tensor) -> tl.tensor:
    return (tl.maximum((length + splits - 1) // splits, least_keys) + SPLIT_UNIT - 1) // SPLIT_UNIT * SPLIT_UNIT


@triton.jit
def online_softmax(scores: tl.tensor, factor: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """The weights of a tile, what earlier ones are to be multiplied by, and the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights, fade = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, fade, new_peak, total * fade + tl.sum(weights, 1)


@triton.jit
def _as_floats(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Every type of float holds an 8-bit integer exactly."""
    if INTERPRETED:
        # The interpreter would take an integer for the bits of a bfloat16.
        x = x.to(tl.float32)
    return x.to(dtype)


@triton.jit
def _look_up(
    table: tl.tensor, first_key: tl.tensor, length: tl.tensor, PAGE: tl.constexpr, TILE_KEYS: tl.constexpr
) -> tl.tensor:
    """The page of each key of a tile, by one load for each page."""
    pages = tl.load(table + tl.minimum(first_key, length - 1) // PAGE)
    for index in tl.static_range(1, (TILE_KEYS + PAGE - 1) // PAGE):
        page = tl.load(table + tl.minimum(first_key + index * PAGE, length - 1) // PAGE)
        pages = tl.where(tl.arange(0, TILE_KEYS)[:, None] >= index * PAGE, page, pages)
    return pages


@Chained
@triton.jit(do_not_specialize=["table_stride", "window", "ahead", "splits", "least_keys"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    rope_keys: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    ahead: tl.tensor,
    splits: tl.tensor,
    least_keys: tl.tensor,
    log_totals: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    page_stride: tl.tensor,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_ROPE: tl.constexpr,
) -> None:
    """A row that one split covers goes to `out`. Others go to `parts` and `log_totals`, for `_join_splits`."""
    WIDTH: tl.constexpr = SIZE + ROPE
    KEY_WIDTH: tl.constexpr = WIDTH if key_scales is None else SIZE
    # `page_stride` counts in keys, and other parts of a page may have items of another size.
    KEY_BYTES: tl.constexpr = keys.dtype.element_ty.primitive_bitwidth // 8
    FLOAT_BYTES: tl.constexpr = queries.dtype.element_ty.primitive_bitwidth // 8
    VALUES_PER_KEY: tl.constexpr = 1 if value_scales is None else KEY_BYTES
    # Late tiles see the most keys, so they start first.
    first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS * TILE_PAIRS
    kv_head, row, split = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.program_id(2)
    release_next()
    first_token = tl.load(offsets + row)
    count, length = tl.load(offsets + row + 1) - first_token, tl.load(lengths + row)
    share = keys_per_split(length, splits, least_keys)
    start = split * share
    if (first_pair >= count * GROUP) | (start >= length):
        await_previous()
        return

    pairs = first_pair + tl.arange(0, TILE_PAIRS)
    is_pair, heads = pairs < count * GROUP, kv_head * GROUP + pairs % GROUP
    own = (first_token + pairs // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    positions = length - count + pairs // GROUP
    first_position = length - count + first_pair // GROUP
    last_position = tl.minimum(length - count + (first_pair + TILE_PAIRS - 1) // GROUP, length - 1)
    # The last key that all of the tile's queries see, and the last that any does.
    all_see, any_sees = first_position, last_position
    if ahead is not None:
        all_see, any_sees = tl.minimum(all_see + ahead, length - 1), tl.minimum(any_sees + ahead, length - 1)
    stop = tl.minimum(start + share, any_sees + 1)
    if window is not None:
        start = tl.maximum(start, tl.maximum(first_position + 1 - window, 0) // TILE_KEYS * TILE_KEYS)

    table, steps = tables + row.to(tl.int64) * table_stride, tl.arange(0, TILE_KEYS)
    dimensions, rope_dimensions = tl.arange(0, TILE_SIZE)[None, :], tl.arange(0, TILE_ROPE)[None, :]
    next_pages = _look_up(table, start, length, PAGE, TILE_KEYS)
    if TILE_PAIRS == 16:
        # A decode of few rows is bound by latency, and may start while the kernel before it still runs.
        early = tl.minimum(start + tl.arange(0, SPLIT_UNIT), length - 1)[:, None]
        early_pages = tl.load(table + early // PAGE).to(tl.int64) * page_stride
        lines = (early % PAGE * KV_HEADS + kv_head) * KEY_WIDTH
        lines += tl.minimum(tl.arange(0, (TILE_SIZE + 63) // 64) * 64, SIZE - 1)[None, :]
        prefetch(keys + early_pages + lines)
        if values is not None:
            prefetch(values + early_pages * VALUES_PER_KEY + lines)
    await_previous()

    query = tl.load(queries + own[:, None] * WIDTH + dimensions, is_pair[:, None] & (dimensions < SIZE), 0.0)
    if ROPE > 0:
        is_rope = rope_dimensions < ROPE
        rope_query = tl.load(queries + own[:, None] * WIDTH + SIZE + rope_dimensions, is_pair[:, None] & is_rope, 0.0)
    # From what the loop has as a score to an exponent of 2, which costs nothing beside subtracting the peak.
    factor = (scale if SOFTCAP is None else SOFTCAP) * LOG2_E
    if slopes is not None:
        slope = tl.load(slopes + heads) * (LOG2_E / factor)
    peak, total = tl.full([TILE_PAIRS], NO_PEAK, tl.float32), tl.zeros([TILE_PAIRS], tl.float32)
    if sinks is not None:
        # The first split counts the sink, as a key that it has already seen.
        peak, total = tl.where(split == 0, tl.load(sinks + heads) * LOG2_E, peak), tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([TILE_PAIRS, TILE_SIZE], tl.float32)
    for first_key in range(start, stop, TILE_KEYS):
        # Looked up a turn early. Triton would otherwise spend stages of its pipeline on the table, and not on keys.
        pages, next_pages = next_pages, _look_up(table, first_key + TILE_KEYS, length, PAGE, TILE_KEYS)
        starts, first_head = pages.to(tl.int64) * page_stride, kv_head
        if TILE_KEYS < PAGE:
            first_head += first_key % PAGE * KV_HEADS
        base, within = starts + first_head * KEY_WIDTH, steps[:, None] % PAGE * (KV_HEADS * KEY_WIDTH)
        # Past its end a page holds what an earlier request left, perhaps NaN, which a weight of zero would not hide.
        is_key = steps[:, None] < length - first_key
        key = _as_floats(tl.load(keys + base + (within + dimensions), is_key & (dimensions < SIZE), 0), query.dtype)
        scores = dot(query, tl.trans(key), tl.zeros([TILE_PAIRS, TILE_KEYS], tl.float32))
        own_heads = first_head + steps[:, None] % PAGE * KV_HEADS
        if key_scales is not None:
            key_scale = tl.trans(tl.load(key_scales + starts // 4 + own_heads, is_key, 0.0))
            scores *= key_scale
        if ROPE > 0:
            if key_scales is None:
                rope_pointers = keys + base + (within + SIZE + rope_dimensions)
            else:
                rope_pointers = rope_keys + pages.to(tl.int64) * (page_stride // FLOAT_BYTES)
                rope_pointers += own_heads * ROPE + rope_dimensions
            rope_key = tl.load(rope_pointers, is_key & is_rope, 0.0)
            scores = dot(rope_query, tl.trans(rope_key), scores)
        if SOFTCAP is not None:
            scores = tanh(scores * (scale / SOFTCAP))
        own_steps = (positions - first_key)[:, None]
        if slopes is not None:
            scores -= slope[:, None] * (own_steps.to(tl.float32) - steps[None, :].to(tl.float32))
        is_edge = first_key + TILE_KEYS > all_see + 1
        if window is not None:
            is_edge |= first_key <= last_position - window
        if is_edge:
            visible = steps[None, :] <= (
                own_steps if ahead is None else tl.minimum(own_steps + ahead, length - 1 - first_key)
            )
            if window is not None:
                visible &= steps[None, :] > own_steps - window
            scores = tl.where(visible, scores, float("-inf"))

        weights, fade, peak, total = online_softmax(scores, factor, peak, total)
        if values is None:
            value = key
            if key_scales is not None:
                weights *= key_scale * LARGEST_LEVEL
        else:
            value_pointers = values + (base + starts * (VALUES_PER_KEY - 1)) + (within + dimensions)
            value = _as_floats(tl.load(value_pointers, is_key & (dimensions < SIZE), 0), query.dtype)
            if value_scales is not None:
                value_scale = tl.load(value_scales + starts * KEY_BYTES // 4 + own_heads, is_key, 0.0)
                weights *= tl.trans(value_scale) * LARGEST_LEVEL
        mixed = dot(narrow(weights, value.dtype), value, mixed * fade[:, None])

    total = tl.where(total == 0, 1.0, total)
    mixed *= (1 / total)[:, None]
    if key_scales is not None or value_scales is not None:
        # The weights took each head's largest value and not its scale, with which they would underflow in float16.
        mixed *= 1 / LARGEST_LEVEL
    written = is_pair[:, None] & (dimensions < SIZE)
    if share >= length:
        tl.store(out + own[:, None] * SIZE + dimensions, narrow(mixed, out.dtype.element_ty), written)
    else:
        own = own * splits + split
        tl.store(log_totals + own, peak + tl.log2(total), is_pair)
        tl.store(parts + own[:, None] * SIZE + dimensions, mixed, written)


@Chained
@triton.jit(do_not_specialize=["splits", "least_keys"])
def _join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    splits: tl.tensor,
    least_keys: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    release_next()
    first_token = tl.load(offsets + row)
    count, length = tl.load(offsets + row + 1) - first_token, tl.load(lengths + row)
    used = tl.cdiv(length, keys_per_split(length, splits, least_keys))
    await_previous()
    if (used < 2) | (tl.program_id(0) * TILE_PAIRS >= count * HEADS):
        return
    pairs = tl.program_id(0) * TILE_PAIRS + tl.arange(0, TILE_PAIRS)[:, None, None]
    dimensions = tl.program_id(2) * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, None, :]
    is_pair, own = pairs < count * HEADS, first_token.to(tl.int64) * HEADS + pairs
    peak, total = tl.full([TILE_PAIRS, 1, 1], NO_PEAK, tl.float32), tl.zeros([TILE_PAIRS, 1, 1], tl.float32)
    mixed = tl.zeros([TILE_PAIRS, 1, TILE_SIZE], tl.float32)
    for first in range(0, used, TILE_SPLITS):
        some = first + tl.arange(0, TILE_SPLITS)[None, :, None]
        present = is_pair & (some < used)
        logs = tl.load(log_totals + own * splits + some, present, NO_PEAK)
        part = tl.load(parts + (own * splits + some) * SIZE + dimensions, present & (dimensions < SIZE), 0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 1, keep_dims=True))
        weights, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        mixed = mixed * fade + tl.sum(part * weights, 1, keep_dims=True)
        peak, total = new_peak, total * fade + tl.sum(weights, 1, keep_dims=True)
    tl.store(out + own * SIZE + dimensions, narrow(mixed / total, out.dtype.element_ty), is_pair & (dimensions < SIZE))


def attend(operands: Operands, tile: Tile, splits: Splits) -> torch.Tensor:
    queries, keys, values, metadata, scale, rope_keys, window, softcap, slopes, sinks, ahead = operands
    (tokens, heads, width), (_, page, kv_heads, size) = queries.shape, keys.numbers.shape
    rope, group, tables = width - size, heads // kv_heads, metadata.block_tables
    out, rows = queries.new_empty(tokens, heads, size), tables.shape[0]
    partial_results = tokens * heads * splits.most if splits.most > 1 else 1
    parts = queries.new_empty(partial_results, size, dtype=torch.float32)
    log_totals, bounds = parts.new_empty(partial_results), (metadata.query_start_loc, metadata.seq_lens)
    _attend(
        (tiles(metadata.max_query_len * group, tile.pairs) * kv_heads, rows, splits.most),
        (
            queries,
            *keys,
            *(values or (None, None)),
            rope_keys.numbers if rope_keys and keys.scales is not None else None,
            out,
            parts,
            *bounds,
            tables,
            tables.stride(0),
            scale,
            window,
            ahead,
            *splits,
            log_totals,
            slopes,
            sinks,
        ),
        (
            keys.numbers.stride(0),
            softcap,
            kv_heads,
            group,
            size,
            rope,
            page,
            tile.pairs,
            tile.keys,
            _padded(size),
            _padded(rope),
        ),
        tile.warps,
        tile.stages,
        registers=255,
    )
    if splits.most > 1:
        _join_splits(
            (tiles(metadata.max_query_len * heads, _JOINED_PAIRS), rows, tiles(size, _JOINED_SIZE)),
            (parts, log_totals, out, *bounds, *splits),
            (heads, size, _JOINED_PAIRS, _JOINED_SPLITS, min(_padded(size), _JOINED_SIZE)),
            stages=1,
        )
    return out


def _padded(size: int) -> int:
    """To what a matrix product takes."""
    return max(power_of_two(size), 16)
