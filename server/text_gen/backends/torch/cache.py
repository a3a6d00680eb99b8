"""The paged KV cache, in the layout that all three kinds of attention read."""

from dataclasses import dataclass

import torch

from text_gen.backends.torch.device import Device
from text_gen.layers.ops import Heads


@dataclass(frozen=True)
class LayerCache:
    heads: Heads
    # Both are `(blocks, block_size, heads, size)`.
    keys: torch.Tensor
    values: torch.Tensor
    slopes: torch.Tensor | None

    @staticmethod
    def over(heads: Heads, memory: torch.Tensor, block_size: int) -> "LayerCache":
        keys, values = memory.view(2, -1, block_size, heads.num_kv_heads, heads.head_dim)
        slopes = heads.alibi_slopes
        return LayerCache(heads, keys, values, torch.tensor(slopes, device=memory.device) if slopes else None)


def block_bytes(heads: Heads, block_size: int, dtype: torch.dtype) -> int:
    return 2 * block_size * heads.num_kv_heads * heads.head_dim * dtype.itemsize


def allocate(
    layers: list[Heads], blocks: int, block_size: int, dtype: torch.dtype, device: Device
) -> dict[Heads, LayerCache]:
    return {
        heads: LayerCache.over(heads, device.zeros(blocks * block_bytes(heads, block_size, dtype), dtype), block_size)
        for heads in layers
        if heads.num_heads
    }
