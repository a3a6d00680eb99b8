"""The paged cache on a device: a buffer for each pool of the `CacheLayout`, of which each layer has a strided view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from text_gen.backends.torch.device import Device
from text_gen.backends.torch.rounding import rotate
from text_gen.backends.torch.stored_heads import StoredHeads, divide, hadamard_group
from text_gen.layers.cache import AttentionSpec, CacheFormat, CacheLayout, CacheSpec, LatentSpec
from text_gen.layers.ops import Heads
from text_gen.sampling.types import Ids


@dataclass(frozen=True)
class LayerCache:
    heads: Heads
    keys: StoredHeads
    values: StoredHeads
    slopes: torch.Tensor | None = None
    # These are weights, so the forward pass fills them in.
    sinks: torch.Tensor | None = None
    # With 8-bit keys, the orthogonal matrix of `hadamard_group`.
    hadamard: torch.Tensor | None = None

    @staticmethod
    def over(heads: Heads, memory: torch.Tensor, int8: bool = False) -> "LayerCache":
        """`memory` has a row for each block, with its keys and then its values."""
        int8_keys, group, where = int8 and not heads.has_wide_keys, hadamard_group(heads.head_dim), memory.device
        keys, values = divide(memory, heads.num_kv_heads, [(heads.head_dim, int8_keys), (heads.head_dim, int8)])
        slopes = torch.tensor(heads.alibi_slopes, device=where) if heads.alibi_slopes else None
        hadamard = rotate(torch.eye(group, device=where)) * group**-0.5 if int8_keys else None
        return LayerCache(heads, keys, values, slopes, hadamard=hadamard)


class LatentCache(NamedTuple):
    """Both have one head."""

    latents: StoredHeads
    rope_keys: StoredHeads

    @staticmethod
    def over(spec: LatentSpec, memory: torch.Tensor, int8: bool = False) -> "LatentCache":
        """`memory` has a row for each block. In floats, each latent is followed by its rope key."""
        if int8:
            return LatentCache(*divide(memory, 1, [(spec.latent_dim, True), (spec.rope_dim, False)]))
        entries = memory.view(len(memory), -1, 1, spec.width)
        return LatentCache(*map(StoredHeads, entries.split_with_sizes([spec.latent_dim, spec.rope_dim], 3)))


def block_items(spec: AttentionSpec, block_size: int, dtype: torch.dtype, int8: bool) -> int:
    """A layer's part of a block, in values of `dtype`."""
    return spec.block_bytes(CacheFormat.of_torch(block_size, dtype.itemsize, int8=int8)) // dtype.itemsize


class PagedCache:
    """Each pool ends with a block that no request has, where the rows that pad a batch can write."""

    def __init__(
        self,
        layout: CacheLayout,
        pool_blocks: Sequence[int],
        layers: list[Heads],
        dtype: torch.dtype,
        device: Device,
        int8: bool = False,
    ) -> None:
        self.layout, self.padding_blocks = layout, [pool_blocks[group.pool] for group in layout.groups]
        self.dtype, self.int8 = dtype, int8
        dtypes = {group.pool: torch.float32 if group.kind == "state" else dtype for group in layout.groups}
        self._pools = [
            device.zeros((blocks + 1) * size, dtypes[pool]).view(blocks + 1, size // dtypes[pool].itemsize)
            for pool, (blocks, size) in enumerate(zip(pool_blocks, layout.block_bytes, strict=True))
        ]
        self.layers = {
            heads: LayerCache.over(heads, self.view(heads.cache), int8) for heads in layers if heads.num_heads
        }
        latents = (spec for spec in layout.placements if isinstance(spec, LatentSpec))
        self.latents = {spec: LatentCache.over(spec, self.view(spec), int8) for spec in latents}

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
