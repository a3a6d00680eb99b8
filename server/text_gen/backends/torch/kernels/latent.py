"""Latent attention that reads the pages in place, with an online softmax.

A program takes a tile of (token, head) pairs of one sequence. It loads a tile of latents once, and uses them as keys
and as values. A decode has too few pairs to fill a GPU, so its latents are split among programs too.
"""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels.common import dot, narrow, power_of_two, tiles
from text_gen.layers.latent import LatentHeads

# Even a large batch is split, so that one long sequence does not hold up the rest.
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
# Finite, so that a tile in which a query sees no key gives zeros and not NaN.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_latents(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    TILE_ROPE: tl.constexpr,
) -> None:
    """With `peaks` and `totals`, `out` gets each split's sum before its division, for `_join_latents`."""
    # Late tiles see the most keys, so they start first.
    first_pair, row = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_PAIRS, tl.program_id(1)
    first_token = tl.load(offsets + row)
    count, length = tl.load(offsets + row + 1) - first_token, tl.load(lengths + row)
    if first_pair >= count * HEADS:
        return

    pairs = first_pair + tl.arange(0, TILE_PAIRS)
    is_pair, own = pairs < count * HEADS, first_token.to(tl.int64) * HEADS + pairs
    dimensions, rope_dimensions = tl.arange(0, TILE_LATENT)[None, :], tl.arange(0, TILE_ROPE)[None, :]
    is_latent, is_rope = dimensions < LATENT, rope_dimensions < ROPE
    starts = queries + own[:, None] * (LATENT + ROPE)
    query = tl.load(starts + dimensions, is_pair[:, None] & is_latent, 0.0)
    rope_query = tl.load(starts + LATENT + rope_dimensions, is_pair[:, None] & is_rope, 0.0)
    positions = length - count + pairs // HEADS

    end = tl.minimum(length - count + (first_pair + TILE_PAIRS - 1) // HEADS + 1, length)
    split, splits = tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(end, splits * TILE_KEYS) * TILE_KEYS
    stop = tl.minimum(end, (split + 1) * share)

    table = tables + row.to(tl.int64) * table_stride
    peak, total = tl.full([TILE_PAIRS], _NO_PEAK, tl.float32), tl.zeros([TILE_PAIRS], tl.float32)
    mixed = tl.zeros([TILE_PAIRS, TILE_LATENT], tl.float32)
    for first_key in range(split * share, stop, TILE_KEYS):
        seen = first_key + tl.arange(0, TILE_KEYS)
        # Past its end a page holds what an earlier request left, perhaps NaN, which a weight of zero would not hide.
        is_key = seen < stop
        pages = tl.load(table + seen // PAGE, is_key, 0).to(tl.int64)
        cached = cache + (pages * PAGE_STRIDE + seen % PAGE * (LATENT + ROPE))[:, None]
        latent = tl.load(cached + dimensions, is_key[:, None] & is_latent, 0.0)
        rope_key = tl.load(cached + LATENT + rope_dimensions, is_key[:, None] & is_rope, 0.0)
        scores = dot(query, tl.trans(latent), tl.zeros([TILE_PAIRS, TILE_KEYS], tl.float32))
        scores = dot(rope_query, tl.trans(rope_key), scores) * scale
        scores = tl.where(is_key[None, :] & (seen[None, :] <= positions[:, None]), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mixed = dot(narrow(weights, latent.dtype), latent, mixed * fade[:, None])
        peak, total = new_peak, total * fade + tl.sum(weights, 1)

    if peaks is not None:
        own = own * splits + split
        tl.store(peaks + own, peak, is_pair)
        tl.store(totals + own, total, is_pair)
    else:
        mixed /= tl.where(is_pair, total, 1.0)[:, None]
    tl.store(
        out + own[:, None] * LATENT + dimensions, narrow(mixed, out.dtype.element_ty), is_pair[:, None] & is_latent
    )


@triton.jit(do_not_specialize=["splits"])
def _join_latents(
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    LATENT: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pair, dimensions = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_split, own = tl.arange(0, TILE_SPLITS) < splits, pair * splits + tl.arange(0, TILE_SPLITS)
    peak = tl.load(peaks + own, is_split, _NO_PEAK)
    fade = tl.exp(peak - tl.max(peak))
    inside = is_split[:, None] & (dimensions[None, :] < LATENT)
    mixed = tl.sum(tl.load(parts + own[:, None] * LATENT + dimensions[None, :], inside, 0.0) * fade[:, None], 0)
    mixed /= tl.sum(tl.load(totals + own, is_split, 0.0) * fade)
    tl.store(out + pair * LATENT + dimensions, narrow(mixed, out.dtype.element_ty), dimensions < LATENT)


def attend_latents(
    specs: Specs, queries: torch.Tensor, cache: torch.Tensor, metadata: AttentionMetadata, heads: LatentHeads
) -> torch.Tensor:
    tables, is_decode, is_narrow = metadata.block_tables, metadata.max_query_len == 1, queries.itemsize == 2
    out = queries.new_empty(len(queries), heads.num_heads, heads.latent_dim)
    # A latent of 512 leaves room in shared memory and registers for no larger tiles.
    is_roomy = is_narrow and specs.has_large_shared_memory
    tile_pairs = 32 if is_roomy and not (is_decode and heads.num_heads <= 16) else 16
    pair_tiles = tiles(metadata.max_query_len * heads.num_heads, tile_pairs)

    def launch(splits: int, *outputs: torch.Tensor | None) -> None:
        _attend_latents[pair_tiles, len(tables), splits](
            *(queries, cache, *outputs, metadata.query_start_loc, metadata.seq_lens, tables, tables.stride(0)),
            *(float(heads.scale), heads.num_heads, heads.latent_dim, heads.rope_dim, cache.shape[1], cache.stride(0)),
            *(tile_pairs, 32 if is_narrow else 16),
            *(max(power_of_two(width), 16) for width in (heads.latent_dim, heads.rope_dim)),
            num_warps=tile_pairs // 4,
            num_stages=2 if is_narrow else 1,
        )

    if not is_decode:
        launch(1, out, None, None)
        return out
    # Not by the lengths, which change between the replays of a graph.
    splits = min(max(tiles(2 * specs.processors, len(tables) * pair_tiles), _FEWEST_SPLITS), _MOST_SPLITS)
    pairs, tile = len(tables) * heads.num_heads, min(power_of_two(heads.latent_dim), 128)
    parts = [queries.new_empty(pairs, splits, width, dtype=torch.float32) for width in (heads.latent_dim, 1, 1)]
    launch(splits, *parts)
    _join_latents[pairs, tiles(heads.latent_dim, tile)](*parts, out, splits, heads.latent_dim, _MOST_SPLITS, tile)
    return out
