"""Attention by torch's `varlen_attn`, which calls cuDNN where that can do it, and else its own flash-attn 2."""

from collections.abc import Callable

import torch

from text_gen.backends.torch.attention.flash import key_offsets, window_bounds
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.layers.ops import Heads


class VarlenAttention:
    name = "varlen"
    # The smallest page that both take.
    block_size = 256
    can_capture = True

    def __init__(self, varlen_attn: Callable[..., torch.Tensor]) -> None:
        self._attend = varlen_attn

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        return 0

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        return self._attend(
            queries,
            cache.keys.numbers,
            cache.values.numbers,
            metadata.query_start_loc,
            key_offsets(metadata),
            metadata.max_query_len,
            # Not the longest length, which changes between the replays of a graph.
            metadata.block_tables.shape[1] * self.block_size,
            scale=cache.heads.scale,
            window_size=window_bounds(cache.heads, metadata),
            enable_gqa=True,
            seqused_k=metadata.seq_lens,
            block_table=metadata.block_tables,
        )

    decode = prefill
