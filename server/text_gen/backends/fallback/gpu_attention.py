"""Lends a transformers model the attention that native families have on a GPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from text_gen.backends.base import Batch
from text_gen.backends.cuda import cache, twins
from text_gen.backends.cuda.card import Card
from text_gen.backends.cuda.choice import choose_attention
from text_gen.backends.cuda.inputs import Sequences
from text_gen.backends.cuda.parcel import Parcel
from text_gen.backends.cuda.trials import Trials
from text_gen.layers.ops import Heads

logger = logging.getLogger(__name__)


class GpuAttention:
    def __init__(
        self, layers: list[Heads], dtype: torch.dtype, card: Card, wanted: str, least: Callable[[int], int]
    ) -> None:
        self._layers, self._dtype, self._card = layers, dtype, card
        self._attention = choose_attention(wanted, layers, Trials(card, dtype), least)
        self._batch: Batch | None = None
        self.block_size = self._attention.block_size
        logger.info("Computing on %s, with %s attention", card.specs.name, self._attention.name)

    def allocate(self, blocks: int) -> list["GpuCache"]:
        """One for each layer."""
        caches = cache.allocate(self._layers, blocks, self.block_size, self._dtype, self._card.where)
        return [GpuCache(self, caches[heads]) for heads in self._layers]

    def attend(
        self, layer: cache.LayerCache, batch: Batch, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        if batch is not self._batch:
            self._send(batch)
        own, keys, values = (part.to(self._dtype) for part in (queries, keys, values))
        own = twins.rotate_and_cache(own, keys, values, None, self._places, layer)
        attend = self._attention.prefill if self._sequences.most_tokens > 1 else self._attention.decode
        return attend(own, layer, self._sequences).to(queries.dtype)

    def _send(self, batch: Batch) -> None:
        """Once for all layers. The model has the rows in the batch's order, so a decode among chunks is one too."""
        parcel, counts = Parcel(), batch.counts.astype(np.int64)
        lengths = batch.starts + counts
        sequences = Sequences.stage(parcel, counts, lengths, batch.tables(np.arange(len(counts)), self.block_size))
        places = parcel.add(batch.slot_mapping(self.block_size), np.int64)
        parcel.send(self._card)
        self._batch, self._sequences, self._places = batch, sequences(), places()


@dataclass(frozen=True)
class GpuCache:
    """In place of a `PagedCache`."""

    attention: GpuAttention
    layer: cache.LayerCache

    def attend(self, batch: Batch, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return self.attention.attend(self.layer, batch, queries, keys, values)
