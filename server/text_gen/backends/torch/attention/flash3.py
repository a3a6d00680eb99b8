"""Attention by FlashAttention 3, which is for Hopper GPUs."""

from importlib import import_module

import torch

from text_gen.backends.torch.attention.flash import window_bounds
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.layers.ops import Heads

# It keeps a partial result for every token and split, so only a step of this few tokens may be split.
_MOST_SPLIT_TOKENS, _MOST_SPLITS = 128, 128


class Flash3Attention:
    name = "flash3"
    block_size = 32
    can_capture = True

    def __init__(self, module: str) -> None:
        self._attend = import_module(module).flash_attn_with_kvcache

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        return 4 * _MOST_SPLIT_TOKENS * _MOST_SPLITS * heads.num_heads * heads.head_dim

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        out: torch.Tensor = self._attend(
            queries,
            cache.keys.numbers,
            cache.values.numbers,
            cache_seqlens=metadata.seq_lens,
            page_table=metadata.block_tables,
            cu_seqlens_q=metadata.query_start_loc,
            max_seqlen_q=metadata.max_query_len,
            softmax_scale=cache.heads.scale,
            causal=metadata.is_causal,
            window_size=window_bounds(cache.heads, metadata),
            softcap=cache.heads.softcap or 0.0,
            # With 0 it splits the keys by their lengths on the GPU, which suits a graph.
            num_splits=0 if len(queries) <= _MOST_SPLIT_TOKENS else 1,
        )
        return out

    decode = prefill
