"""A native model in plain torch."""

import numpy as np
import torch
import torch.distributed as dist

from text_gen import host
from text_gen.backends.base import Batch, Facts
from text_gen.backends.eager.attention import PagedCache
from text_gen.backends.eager.device import default_dtype
from text_gen.backends.eager.ops import EagerOps, Weights
from text_gen.backends.loading import Loader
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all
from text_gen.sampling.eager import EagerSampler
from text_gen.sampling.types import Ids

BLOCK_SIZE = 32


class EagerBackend:
    def __init__(self, model: Decoder, loader: Loader, dtype: str | None, rank: Rank, device: torch.device) -> None:
        dtype = dtype or default_dtype(device, loader.stored_dtype)
        self._model, self._rank, self._device = model, rank, device
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._weights = Weights(loader.matrices(), loader.norms(), self._dtype, device)
        self._heads = find_all(Heads, model)
        self._caches: dict[Heads, PagedCache] = {}
        self.sampler = EagerSampler()
        self.block_bytes = sum(2 * BLOCK_SIZE * heads.keys * heads.size * self._dtype.itemsize for heads in self._heads)
        self.facts = Facts(
            device=device.type,
            dtype=dtype,
            vocab_size=model.vocabulary.size,
            context_length=model.context_length,
            block_size=BLOCK_SIZE,
            length_scaling=model.length_scaling,
        )

    def free_bytes(self) -> int:
        if self._device.type == "cpu":
            return host.available_memory() // self._rank.count
        return torch.cuda.mem_get_info(self._device)[0]

    def default_cache_bytes(self) -> int:
        # On a GPU the other half is for activations: attention here holds a whole matrix of scores.
        return self.free_bytes() // (4 if self._device.type == "cpu" else 2)

    def allocate(self, blocks: int) -> None:
        self._caches = {
            heads: PagedCache(heads, blocks, BLOCK_SIZE, self._dtype, self._device) for heads in self._heads
        }

    def forward(self, batch: Batch) -> torch.Tensor:
        hidden = self._model.hidden(EagerOps(self._weights, self._rank.count, batch, self._caches))
        return hidden[batch.wanted.tolist()]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._model.logits(EagerOps(self._weights, self._rank.count), hidden)

    def broadcast(self, tokens: Ids) -> None:
        if self._rank.count > 1:
            shared = torch.from_numpy(tokens.astype(np.int32)).to(self._device)
            dist.broadcast(shared, src=0)
            tokens[:] = shared.tolist()
