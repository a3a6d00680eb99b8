"""The paged cache on a device: a buffer for each pool of the `CacheLayout`, of which each layer has a strided view."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from text_gen.backends.torch.device import Device
from text_gen.layers.cache import CacheLayout, CacheSpec
from text_gen.layers.ops import Heads
from text_gen.sampling.types import Ids


@dataclass(frozen=True)
class LayerCache:
    heads: Heads
    # Both are `(blocks, block_size, num_kv_heads, head_dim)`. A block is contiguous, but others' data lies in between.
    keys: torch.Tensor
    values: torch.Tensor
    slopes: torch.Tensor | None
    # These are weights, so the forward pass fills them in.
    sinks: torch.Tensor | None = None

    @staticmethod
    def over(heads: Heads, memory: torch.Tensor) -> "LayerCache":
        """`memory` has a row for each block, with its keys and then its values."""
        keys, values = memory.view(len(memory), 2, -1, heads.num_kv_heads, heads.head_dim).unbind(1)
        slopes = heads.alibi_slopes
        return LayerCache(heads, keys, values, torch.tensor(slopes, device=memory.device) if slopes else None)


class PagedCache:
    """Each pool ends with a block that no request has, where the rows that pad a batch can write."""

    def __init__(
        self, layout: CacheLayout, pool_blocks: Sequence[int], layers: list[Heads], dtype: torch.dtype, device: Device
    ) -> None:
        self.layout, self.padding_blocks = layout, [pool_blocks[group.pool] for group in layout.groups]
        dtypes = {group.pool: torch.float32 if group.kind == "state" else dtype for group in layout.groups}
        self._pools = [
            device.zeros((blocks + 1) * size, dtypes[pool]).view(blocks + 1, size // dtypes[pool].itemsize)
            for pool, (blocks, size) in enumerate(zip(pool_blocks, layout.block_bytes, strict=True))
        ]
        self.layers = {heads: LayerCache.over(heads, self.view(heads.cache)) for heads in layers if heads.num_heads}

    def view(self, spec: CacheSpec) -> torch.Tensor:
        """A row for each block of the layer's pool."""
        _, index, offset, size = self.layout.placements[spec]
        pool = self._pools[index]
        return pool.narrow(1, offset // pool.itemsize, size // pool.itemsize)

    def copy_states(self, copies: Ids) -> None:
        """One after another, since a copy may read or overwrite a block of an earlier one."""
        for group, source, destination in copies.tolist():
            pool = self._pools[self.layout.groups[group].pool]
            pool[destination].copy_(pool[source])
