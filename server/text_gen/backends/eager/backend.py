"""A native model in plain torch."""

import torch

from text_gen.backends.base import Batch, ModelInfo
from text_gen.backends.eager.attention import PagedCache, block_bytes
from text_gen.backends.eager.device import BLOCK_SIZE, OnDevice, RankDevice
from text_gen.backends.eager.ops import EagerOps, Weights
from text_gen.backends.loading import Loader
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.weights import find_all


class EagerBackend(OnDevice):
    def __init__(self, model: Decoder, loader: Loader, dtype: str | None, device: RankDevice) -> None:
        super().__init__(device)
        dtype = device.choose_dtype(loader.stored_dtype, dtype)
        self._model, self._heads = model, find_all(Heads, model)
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._weights = Weights(loader.matrices(), loader.norms(), self._dtype, device.where)
        self._caches: dict[Heads, PagedCache] = {}
        self.block_bytes = sum(block_bytes(heads, BLOCK_SIZE, self._dtype) for heads in self._heads)
        self.info = ModelInfo.of(model, device.where.type, dtype, BLOCK_SIZE)

    def allocate(self, blocks: int) -> None:
        where = self.device.where
        self._caches = {heads: PagedCache(heads, blocks, BLOCK_SIZE, self._dtype, where) for heads in self._heads}

    def forward(self, batch: Batch) -> torch.Tensor:
        hidden = self._model.hidden(EagerOps(self._weights, self.device.collectives, batch, self._caches))
        return hidden[batch.logits_indices.tolist()]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._model.logits(EagerOps(self._weights, self.device.collectives), hidden)
