"""Latent attention. It is attention with one KV head, whose keys serve as values too, so each is loaded once."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels.attention import Operands
from text_gen.backends.torch.kernels.common import power_of_two, tiles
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
    cache: tl.tensor,
    out: tl.tensor,
    page_stride: tl.tensor,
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
    if tile == 0:
        slot, present = tl.load(slot_mapping + token).to(tl.int64), heads == 0
        plain, turning = latents + (token + heads) * LATENT, rope_keys + (token + heads) * ROPE_KEY_STRIDE
        target = cache + slot // PAGE * page_stride + (slot % PAGE + heads) * (LATENT + ROPE)
    else:
        own, present = token * QUERIES + (tile - 1) * HEADS + heads, (tile - 1) * HEADS + heads < QUERIES
        plain, turning, target = queries + own * LATENT, rope_queries + own * ROPE, out + own * (LATENT + ROPE)
    move_heads(plain, target, present, table, 0, LATENT, PAIRS, TILE)
    move_heads(turning, target + LATENT, present, table + token * ROPE, ROPE // 2, ROPE, PAIRS, TILE, INTERLEAVED)


def rotate_and_cache_latents(
    queries: torch.Tensor,
    rope_queries: torch.Tensor,
    latents: torch.Tensor,
    rope_keys: torch.Tensor,
    rotation: torch.Tensor,
    slot_mapping: torch.Tensor,
    cache: torch.Tensor,
    heads: LatentHeads,
) -> torch.Tensor:
    (tokens, count, latent), rope = queries.shape, heads.rope_dim
    out = queries.new_empty(tokens, count, latent + rope)
    sizes = cache.stride(0), rope_keys.stride(0), cache.shape[1], count, latent, rope
    _rotate_and_cache_latents(
        (tokens, 1 + tiles(count, HEADS_AT_ONCE)),
        (queries, rope_queries, latents, rope_keys, rotation, slot_mapping, cache, out),
        (*sizes, heads.interleaved, HEADS_AT_ONCE, power_of_two(rope // 2), power_of_two(latent)),
    )
    return out


def attend_latents(
    specs: Specs, queries: torch.Tensor, cache: torch.Tensor, metadata: AttentionMetadata, heads: LatentHeads
) -> torch.Tensor:
    return attend_tuned(specs, Operands(queries, cache[:, :, None], None, metadata, float(heads.scale), heads.rope_dim))
