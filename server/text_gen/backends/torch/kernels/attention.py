"""Attention that reads the pages in place, with an online softmax.

A program takes one KV head of one sequence, and a tile of (token, query head) pairs that share it, so keys are read
once for the whole group. A decode has too few such pairs to fill a GPU, so its keys are split among programs too.
"""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels.common import dot, narrow, power_of_two, tanh, tiles
from text_gen.layers.ops import Heads

# Even a large batch is split, so that one long sequence does not hold up the rest.
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
_NO_WINDOW = 2**30
# Finite, so that a tile in which a query sees no key gives zeros and not NaN.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """With `peaks` and `totals`, `out` gets each split's sum before its division, for `_join_splits`."""
    # Late tiles see the most keys, so they start first.
    first_pair = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_PAIRS
    row, key_head = tl.program_id(1), tl.program_id(2) % KEYS
    first_token = tl.load(offsets + row)
    count, length = tl.load(offsets + row + 1) - first_token, tl.load(lengths + row)
    if first_pair >= count * GROUP:
        return

    pairs, dimensions = first_pair + tl.arange(0, TILE_PAIRS), tl.arange(0, TILE_SIZE)
    tokens, heads = pairs // GROUP, key_head * GROUP + pairs % GROUP
    is_pair, is_dimension = tokens < count, dimensions[None, :] < SIZE
    own = (first_token + tokens).to(tl.int64) * KEYS * GROUP + heads
    query = tl.load(queries + own[:, None] * SIZE + dimensions[None, :], is_pair[:, None] & is_dimension, 0.0)
    positions = length - count + tokens
    if slopes is not None:
        slope = tl.load(slopes + heads)

    start = tl.maximum(length - count + first_pair // GROUP + 1 - window, 0)
    stop = tl.minimum(length - count + (first_pair + TILE_PAIRS - 1) // GROUP + 1, length)
    if peaks is not None:
        split, splits = tl.program_id(2) // KEYS, tl.num_programs(2) // KEYS
        share = tl.cdiv(stop - start, splits * TILE_KEYS) * TILE_KEYS
        start += split * share
        stop = tl.minimum(stop, start + share)

    table = tables + row.to(tl.int64) * table_stride
    peak, total = tl.full([TILE_PAIRS], _NO_PEAK, tl.float32), tl.zeros([TILE_PAIRS], tl.float32)
    if sinks is not None:
        # The first split counts the sink, as a key that it has already seen.
        is_first = tl.program_id(2) < KEYS
        peak, total = tl.where(is_first, tl.load(sinks + heads), peak), tl.where(is_first, 1.0, total)
    mixed = tl.zeros([TILE_PAIRS, TILE_SIZE], tl.float32)
    for first_key in range(start, stop, TILE_KEYS):
        seen = first_key + tl.arange(0, TILE_KEYS)
        # Past its end a page holds what an earlier request left, perhaps NaN, which a weight of zero would not hide.
        is_key = seen < stop
        pages = tl.load(table + seen // PAGE, is_key, 0).to(tl.int64)
        cached = (pages * PAGE_STRIDE + (seen % PAGE * KEYS + key_head) * SIZE)[:, None] + dimensions[None, :]
        key = tl.load(keys + cached, is_key[:, None] & is_dimension, 0.0)
        scores = dot(query, tl.trans(key), tl.zeros([TILE_PAIRS, TILE_KEYS], tl.float32)) * scale
        distances = positions[:, None] - seen[None, :]
        if SOFTCAP is not None:
            scores = SOFTCAP * tanh(scores / SOFTCAP)
        if slopes is not None:
            scores -= slope[:, None] * distances
        scores = tl.where(is_key[None, :] & (distances >= 0) & (distances < window), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = tl.load(values + cached, is_key[:, None] & is_dimension, 0.0)
        mixed = dot(narrow(weights, value.dtype), value, mixed * fade[:, None])
        peak, total = new_peak, total * fade + tl.sum(weights, 1)

    if peaks is not None:
        own = own * splits + split
        tl.store(peaks + own, peak, is_pair)
        tl.store(totals + own, total, is_pair)
    else:
        mixed /= tl.where(is_pair, total, 1.0)[:, None]
    written = is_pair[:, None] & is_dimension
    tl.store(out + own[:, None] * SIZE + dimensions[None, :], narrow(mixed, out.dtype.element_ty), written)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    head, dimensions = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_SIZE)
    is_split, own = tl.arange(0, TILE_SPLITS) < splits, head * splits + tl.arange(0, TILE_SPLITS)
    peak = tl.load(peaks + own, is_split, _NO_PEAK)
    fade = tl.exp(peak - tl.max(peak))
    inside = is_split[:, None] & (dimensions[None, :] < SIZE)
    mixed = tl.sum(tl.load(parts + own[:, None] * SIZE + dimensions[None, :], inside, 0.0) * fade[:, None], 0)
    mixed /= tl.sum(tl.load(totals + own, is_split, 0.0) * fade)
    tl.store(out + head * SIZE + dimensions, narrow(mixed, out.dtype.element_ty), dimensions < SIZE)


class TritonAttention:
    name = "triton"
    block_size = 32
    can_capture = True

    def __init__(self, specs: Specs) -> None:
        self._specs = specs

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        return 0

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        out = torch.empty_like(queries)
        tile_pairs = 16 if self._is_wide(queries) else 2 * self._tile_keys(queries)
        self._launch(queries, cache, metadata, (out, None, None), tile_pairs, splits=1)
        return out

    def decode(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        rows, heads, size = queries.shape
        # Not by the lengths, which change between the replays of a graph.
        splits = min(
            max(tiles(4 * self._specs.processors, rows * cache.heads.num_kv_heads), _FEWEST_SPLITS), _MOST_SPLITS
        )
        parts, peaks, totals = (
            queries.new_empty(rows, heads, splits, width, dtype=torch.float32) for width in (size, 1, 1)
        )
        self._launch(queries, cache, metadata, (parts, peaks, totals), 16, splits)
        out = torch.empty_like(queries)
        _join_splits[(rows * heads,)](parts, peaks, totals, out, splits, size, _MOST_SPLITS, power_of_two(size))
        return out

    @staticmethod
    def _tile_keys(queries: torch.Tensor) -> int:
        """At most 16 KiB of keys."""
        return min(max((16 << 10) // (power_of_two(queries.shape[2]) * queries.itemsize), 16), 64)

    @staticmethod
    def _is_wide(queries: torch.Tensor) -> bool:
        """Whether even the smallest tile of keys passes 16 KiB, so that shared memory has room for no more."""
        return power_of_two(queries.shape[2]) * queries.itemsize > 1024

    def _launch(
        self,
        queries: torch.Tensor,
        cache: LayerCache,
        metadata: AttentionMetadata,
        outputs: tuple[torch.Tensor | None, ...],
        tile_pairs: int,
        splits: int,
    ) -> None:
        heads, tables = cache.heads, metadata.block_tables
        group, window = heads.num_heads // heads.num_kv_heads, min(heads.window or _NO_WINDOW, _NO_WINDOW)
        _attend[tiles(metadata.max_query_len * group, tile_pairs), len(tables), heads.num_kv_heads * splits](
            *(queries, cache.keys, cache.values, *outputs, metadata.query_start_loc, metadata.seq_lens),
            *(tables, tables.stride(0), cache.slopes, cache.sinks, float(heads.scale), window),
            *(
                heads.softcap or None,
                heads.num_kv_heads,
                group,
                heads.head_dim,
                cache.keys.shape[1],
                cache.keys.stride(0),
            ),
            *(tile_pairs, self._tile_keys(queries), max(power_of_two(heads.head_dim), 16)),
            num_warps=8 if tile_pairs >= 64 or heads.head_dim > 256 else 4,
            num_stages=1 if self._is_wide(queries) else 3 if self._specs.has_large_shared_memory else 2,
        )
