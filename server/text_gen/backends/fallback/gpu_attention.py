"""Lends a transformers model the attention that native families have on a GPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from text_gen.backends.base import Batch
from text_gen.backends.torch import cache, reference
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.selection import choose_attention
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.ops import Heads

logger = logging.getLogger(__name__)


class GpuAttention:
    def __init__(
        self, layers: list[Heads], dtype: torch.dtype, device: Device, requested: str, least: Callable[[int], int]
    ) -> None:
        self._layers, self._dtype, self._device = layers, dtype, device
        self._attention = choose_attention(requested, layers, SelfTests(device, dtype), least)
        self._batch: Batch | None = None
        self.block_size = self._attention.block_size
        logger.info("Computing on %s, with %s attention", device.specs.name, self._attention.name)

    def allocate(self, blocks: int) -> list["GpuCache"]:
        """One for each layer."""
        caches = cache.allocate(self._layers, blocks, self.block_size, self._dtype, self._device.where)
        return [GpuCache(self, caches[heads]) for heads in self._layers]

    def attend(
        self, layer: cache.LayerCache, batch: Batch, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        if batch is not self._batch:
            self._send(batch)
        own, keys, values = (part.to(self._dtype) for part in (queries, keys, values))
        own = reference.rotate_and_cache(own, keys, values, None, self._slot_mapping, layer)
        attend = self._attention.prefill if self._metadata.max_query_len > 1 else self._attention.decode
        return attend(own, layer, self._metadata).to(queries.dtype)

    def _send(self, batch: Batch) -> None:
        """Once for all layers. The model has the rows in the batch's order, so a decode among chunks is one too."""
        staging, counts = StagingBuffer(), batch.counts.astype(np.int64)
        lengths = batch.starts + counts
        metadata = AttentionMetadata.stage(
            staging, counts, lengths, batch.tables(np.arange(len(counts)), self.block_size)
        )
        slot_mapping = staging.add(batch.slot_mapping(self.block_size), np.int64)
        staging.send(self._device)
        self._batch, self._metadata, self._slot_mapping = batch, metadata(), slot_mapping()


@dataclass(frozen=True)
class GpuCache:
    """In place of a `PagedCache`."""

    attention: GpuAttention
    layer: cache.LayerCache

    def attend(self, batch: Batch, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return self.attention.attend(self.layer, batch, queries, keys, values)
