"""Paged attention by gathering each sequence's keys and values."""

import torch

from text_gen.backends.base import Batch
from text_gen.layers.ops import Heads


def block_bytes(heads: Heads, block_size: int, dtype: torch.dtype) -> int:
    return 2 * block_size * heads.num_kv_heads * heads.head_dim * dtype.itemsize


class PagedCache:
    """One layer's keys and values, as `(blocks, block_size, heads, size)`."""

    def __init__(self, heads: Heads, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._heads = heads
        shape = (blocks, block_size, heads.num_kv_heads, heads.head_dim)
        self._keys, self._values = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))

    def attend(self, batch: Batch, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Caches the new keys and values first. All tensors are `(tokens, heads, size)`."""
        out, first = torch.empty_like(queries), 0
        block_size, device = self._keys.shape[1], queries.device
        for slot, start, count in zip(batch.slots.tolist(), batch.starts.tolist(), batch.counts.tolist(), strict=True):
            rows, positions = slice(first, first + count), torch.arange(start + count, device=device)
            table = torch.tensor(batch.block_tables[slot, : -(-len(positions) // block_size)].tolist(), device=device)
            blocks, offsets = table[positions // block_size], positions % block_size
            self._keys[blocks[start:], offsets[start:]] = keys[rows].to(self._keys.dtype)
            self._values[blocks[start:], offsets[start:]] = values[rows].to(self._values.dtype)
            out[rows] = attend_plainly(
                self._heads, queries[rows], self._keys[blocks, offsets], self._values[blocks, offsets]
            )
            first += count
        return out


def attend_plainly(heads: Heads, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The queries are those of the sequence's last positions."""
    grouped = queries.float().reshape(len(queries), heads.num_kv_heads, -1, heads.head_dim)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * heads.scale
    positions = torch.arange(len(keys), device=keys.device)
    distances = positions[-len(queries) :, None] - positions
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    if heads.alibi_slopes:
        scores -= torch.tensor(heads.alibi_slopes, device=keys.device).view(heads.num_kv_heads, -1, 1, 1) * distances
    hidden = (distances < 0) | (distances >= (heads.window or len(keys)))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)


def rotate(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """`x` is `(tokens, heads, size)`, and `table` has each token's cosines and then its sines."""
    cosines, sines = table[:, None].chunk(2, dim=-1)
    half = cosines.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cosines - b * sines, b * cosines + a * sines, rest], dim=-1).to(x.dtype)
