"""Latent attention. It is attention with one KV head, whose keys serve as values too, so each is loaded once."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.cache import LatentCache
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels.attention import Operands
from text_gen.backends.torch.kernels.common import power_of_two, tiles
from text_gen.backends.torch.kernels.int8_cache import store_rounded
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.rotary import HEADS_AT_ONCE, move_heads
from text_gen.backends.torch.kernels.tiled_attention import attend_tuned
from text_gen.layers.latent import LatentHeads


@Chained
@triton.jit
def _rotate_and_cache_latents(
    queries: tl.tensor,
    rope_queries: tl.tensor,
    latents: tl.tensor,
    rope_keys: tl.tensor,
    table: tl.tensor,
    slot_mapping: tl.tensor,
    cached_latents: tl.tensor,
    scales: tl.tensor,
    cached_rope_keys: tl.tensor,
    out: tl.tensor,
    page_stride: tl.tensor,
    rope_page_stride: tl.tensor,
    ROPE_KEY_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A token's first program writes its entry in the cache, and the others its queries."""
    token, tile, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HEADS)[:, None]
    release_next()
    await_previous()
    table += token * ROPE
    if tile == 0:
        slot, present = tl.load(slot_mapping + token).to(tl.int64), heads == 0
        page, own, latent = slot // PAGE, slot % PAGE + heads, latents + (token + heads) * LATENT
        cached, cached_rope = cached_latents + page * page_stride, cached_rope_keys + page * rope_page_stride
        if scales is None:
            move_heads(latent, cached + own * (LATENT + ROPE), present, table, 0, LATENT, PAIRS, TILE)
            rope_target = cached_rope + own * (LATENT + ROPE)
        else:
            dimensions = tl.arange(0, TILE)[None, :]
            inside, scale = dimensions < LATENT, scales + page * (page_stride // 4) + own
            x = tl.load(latent + dimensions, present & inside, 0.0).to(tl.float32)
            store_rounded(x, cached + own * LATENT + dimensions, scale, present, inside)
            rope_target = cached_rope + own * ROPE
        turning = rope_keys + (token + heads) * ROPE_KEY_STRIDE
    else:
        own, present = token * QUERIES + (tile - 1) * HEADS + heads, (tile - 1) * HEADS + heads < QUERIES
        target = out + own * (LATENT + ROPE)
        move_heads(queries + own * LATENT, target, present, table, 0, LATENT, PAIRS, TILE)
        turning, rope_target = rope_queries + own * ROPE, target + LATENT
    move_heads(turning, rope_target, present, table, ROPE // 2, ROPE, PAIRS, TILE, INTERLEAVED)


def rotate_and_cache_latents(
    queries: torch.Tensor,
    rope_queries: torch.Tensor,
    latents: torch.Tensor,
    rope_keys: torch.Tensor,
    rotation: torch.Tensor,
    slot_mapping: torch.Tensor,
    cache: LatentCache,
    heads: LatentHeads,
) -> torch.Tensor:
    (tokens, count, latent), rope = queries.shape, heads.rope_dim
    out = queries.new_empty(tokens, count, latent + rope)
    cached, cached_rope = (part.numbers for part in cache)
    sizes = cached.stride(0), cached_rope.stride(0), rope_keys.stride(0), cached.shape[1], count, latent, rope
    _rotate_and_cache_latents(
        (tokens, 1 + tiles(count, HEADS_AT_ONCE)),
        (queries, rope_queries, latents, rope_keys, rotation, slot_mapping, *cache.latents, cached_rope, out),
        (*sizes, heads.interleaved, HEADS_AT_ONCE, power_of_two(rope // 2), power_of_two(latent)),
    )
    return out


def attend_latents(
    specs: Specs, queries: torch.Tensor, cache: LatentCache, metadata: AttentionMetadata, heads: LatentHeads
) -> torch.Tensor:
    return attend_tuned(specs, Operands(queries, cache.latents, None, metadata, float(heads.scale), cache.rope_keys))
