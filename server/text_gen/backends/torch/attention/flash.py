"""Attention by flash-attn 2."""

from importlib import import_module
from typing import Any

import torch
from torch.nn import functional

from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.layers.ops import Heads

# The library's limit, and ours on the splits of all rows and heads, each of which writes a partial result.
_MOST_SPLITS, _MOST_PROGRAMS = 128, 2048


class FlashAttention:
    name = "flash"
    # The smallest page that it takes.
    block_size = 256
    can_capture = True

    def __init__(self) -> None:
        # flash-attn 4 installs a package of the same name, without these functions.
        library = import_module("flash_attn")
        self._ragged, self._single = library.flash_attn_varlen_func, library.flash_attn_with_kvcache

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        return 0

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        out: torch.Tensor = self._ragged(
            queries,
            cache.keys.numbers,
            cache.values.numbers,
            cu_seqlens_q=metadata.query_start_loc,
            cu_seqlens_k=key_offsets(metadata),
            max_seqlen_q=metadata.max_query_len,
            max_seqlen_k=int(metadata.seq_lens_cpu.max()),
            **_options(cache, metadata),
        )
        return out

    def decode(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        # It splits the width of the tables, which a graph has at its largest, and not the lengths. With as few
        # splits as it would choose, most sequences would lie wholly in the first.
        rows, pages = metadata.block_tables.shape
        splits = max(min(pages, _MOST_SPLITS, _MOST_PROGRAMS // (rows * cache.heads.num_kv_heads)), 1)
        out: torch.Tensor = self._single(
            queries[:, None],
            cache.keys.numbers,
            cache.values.numbers,
            cache_seqlens=metadata.seq_lens,
            num_splits=splits,
            **_options(cache, metadata),
        )
        return out[:, 0]


def window_bounds(heads: Heads, metadata: AttentionMetadata) -> tuple[int, int]:
    """How many keys a query sees before and after its own, or -1 for all."""
    return heads.window - 1 if heads.window else -1, 0 if metadata.is_causal else -1


def key_offsets(metadata: AttentionMetadata) -> torch.Tensor:
    """Where each row's keys would start if they were packed, and where the last one's would end."""
    return functional.pad(metadata.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))


def _options(cache: LayerCache, metadata: AttentionMetadata) -> dict[str, Any]:
    heads = cache.heads
    return {
        "block_table": metadata.block_tables,
        "softmax_scale": heads.scale,
        # It aligns the queries with the end of the keys, as a chunk needs.
        "causal": metadata.is_causal,
        "window_size": window_bounds(heads, metadata),
        "softcap": heads.softcap or 0.0,
        "alibi_slopes": cache.slopes,
    }
