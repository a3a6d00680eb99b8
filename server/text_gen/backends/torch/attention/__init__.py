"""Attention over the paged cache: what our Triton kernel and the adapter for each library implement."""

from typing import Protocol

import torch

from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.layers.ops import Heads


class Attention(Protocol):
    """Queries are contiguous `(tokens, heads, size)`, for the last positions of their sequences, already cached."""

    name: str
    block_size: int
    # Whether `decode` can be replayed in a graph.
    can_capture: bool

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        """What the longest sequences need beyond what short ones do."""

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        """Only here may `metadata` be other than causal."""

    def decode(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        """For one token a sequence."""
