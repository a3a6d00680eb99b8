"""Attention by gathering keys and values for torch's own, a bounded part at a time. It runs on any device."""

from collections.abc import Iterator

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.layers.ops import Heads

# Rows stay together while their padding is within this many values, so that a small batch takes one call.
_FREE_PADDING = 1 << 20


class SdpaAttention:
    name = "sdpa"
    block_size = 32
    # Its shapes follow the lengths.
    can_capture = False

    def __init__(self, most_values: int = 1 << 25) -> None:
        """A part has at most that many scores and gathered keys, unless a single query needs more."""
        self._most_values = most_values

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        # Keys, values, scores, weights and mask, some of them twice and in float32.
        return 16 * max(self._most_values, min(max_length, heads.window or max_length) * _per_key(heads))

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        parts, first, heads = [], 0, cache.heads
        rows = zip(metadata.query_lens_cpu.tolist(), metadata.seq_lens_cpu.tolist(), strict=True)
        for row, (count, length) in enumerate(rows):
            stretch = max(self._most_values // (heads.num_heads * _span(heads, count, length)), 1)
            for start in range(0, count, stretch):
                stop = min(start + stretch, count)
                own, later = queries[None, first + start : first + stop], count - stop
                unseen, ahead = (later, None) if metadata.is_causal else (0, later)
                tables, lengths = metadata.block_tables[row : row + 1], metadata.seq_lens[row : row + 1] - unseen
                parts.append(_attend(own, cache, tables, lengths, length - unseen, ahead)[0])
            first += count
        return torch.cat(parts)

    def decode(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        parts = [
            _attend(queries[own, None], cache, metadata.block_tables[own], metadata.seq_lens[own], longest)
            for own, longest in self._parts(cache.heads, metadata.seq_lens_cpu.tolist())
        ]
        return torch.cat(parts)[:, 0]

    def _parts(self, heads: Heads, lengths: list[int]) -> Iterator[tuple[slice, int]]:
        """Runs of rows, with the length that each run is padded to. Short rows are not padded to a far longer one."""
        first = longest = needed = 0
        for row, length in enumerate(lengths):
            needed += (own := _span(heads, 1, length) * _per_key(heads))
            padded = (row + 1 - first) * _span(heads, 1, max(longest, length)) * _per_key(heads)
            if row > first and padded > min(2 * needed + _FREE_PADDING, self._most_values):
                yield slice(first, row), longest
                first, longest, needed = row, 0, own
            longest = max(longest, length)
        yield slice(first, None), longest


def _per_key(heads: Heads) -> int:
    return max(heads.num_kv_heads * heads.head_dim, heads.num_heads)


def _span(heads: Heads, count: int, length: int) -> int:
    """How many of the last keys the last `count` queries see."""
    return min(length, heads.window + count - 1) if heads.window else length


def _for_each_query(by_head: torch.Tensor, heads: Heads, count: int) -> torch.Tensor:
    """As a column for each KV head."""
    return by_head[:, None].expand(-1, count).reshape(heads.num_kv_heads, -1, 1)


def _attend(
    queries: torch.Tensor,
    cache: LayerCache,
    tables: torch.Tensor,
    lengths: torch.Tensor,
    longest: int,
    ahead: int | None = None,
) -> torch.Tensor:
    """`queries` are `(rows, count, heads, size)`. Rows are aligned at their ends, so they share their distances.

    Unless `ahead` is None, queries see later keys too, and that many follow the last query.
    """
    heads, (rows, count, *_), block_size = cache.heads, queries.shape, cache.keys.numbers.shape[1]
    tail = count + (ahead or 0)
    back = torch.arange(-_span(heads, tail, longest), 0, device=queries.device)
    positions = lengths[:, None] + back
    # A short row is padded with its own first key, and never with what another request left in a page.
    own = positions.clamp(min=0)
    blocks, offsets = tables.gather(1, own // block_size), own % block_size
    keys, values = (
        cached.read(blocks, offsets).to(queries.dtype).transpose(1, 2) for cached in (cache.keys, cache.values)
    )

    # The queries of a group go as more queries of one head, since the kernel that a T4 has knows no groups.
    group = heads.num_heads // heads.num_kv_heads
    grouped = queries.transpose(1, 2).reshape(rows, heads.num_kv_heads, group * count, heads.head_dim)
    distances = back[-tail:][:count].repeat(group)[:, None] - back
    in_reach = (distances >= (0 if ahead is None else -longest)) & (distances < (heads.window or longest))
    visible = in_reach & (positions >= 0)[:, None, None]
    if heads.softcap or cache.slopes is not None or cache.sinks is not None:
        scores = grouped.float() @ keys.float().transpose(2, 3) * heads.scale
        if heads.softcap:
            scores = heads.softcap * torch.tanh(scores / heads.softcap)
        if cache.slopes is not None:
            scores -= _for_each_query(cache.slopes, heads, count) * distances
        scores.masked_fill_(~visible, -torch.inf)
        if cache.sinks is not None:
            scores = torch.cat([scores, _for_each_query(cache.sinks, heads, count).expand(rows, -1, -1, -1)], -1)
        out = scores.softmax(-1)[..., : len(back)].to(values.dtype) @ values
    else:
        # cuDNN's would build a plan for every new length.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            out = functional.scaled_dot_product_attention(grouped, keys, values, visible, scale=heads.scale)
    return out.reshape(rows, heads.num_heads, count, heads.head_dim).transpose(1, 2)
