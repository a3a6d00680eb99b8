"""A native model on the CPU."""

import logging

import numpy as np
from numpy.typing import NDArray

from text_gen import _native, host
from text_gen.backends.base import Batch, ModelInfo
from text_gen.backends.cpu.cache import cpu_cache_dtype
from text_gen.backends.cpu.instruction_set import choose_instruction_set
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.cpu.sampler import CpuSampler
from text_gen.backends.loading import Loader
from text_gen.backends.synchronous import Synchronous
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all
from text_gen.sampling.types import Ids

logger = logging.getLogger(__name__)


class CpuBackend(Synchronous):
    """Arithmetic is float32, but for quantized products; `dtype` says how other weights and the cache are kept.

    Widening is exact, so float32 leaves the weights as stored, as the default does.
    """

    def __init__(self, model: Decoder, loader: Loader, dtype: str | None, rank: Rank, group: _native.Group | None):
        instruction_set, threads = choose_instruction_set(), rank.threads(host.available_cpus())
        logger.info("Computing with %s kernels on %d thread%s", instruction_set, threads, "s" * (threads > 1))
        cpu = _native.Cpu(instruction_set, threads)
        self._model, self._group = model, group
        self._weights = Weights.pack(cpu, loader.matrices(None if dtype == "float32" else dtype), loader.norms())
        self._cache_dtype = cpu_cache_dtype(dtype)
        self._head = Recorder(self._weights, group)
        model.logits(self._head, self._head.input(model.vocabulary.head.inputs))
        self.sampler = CpuSampler(cpu)
        self.block_bytes = sum(
            _native.cache_block_bytes(self._cache_dtype, heads.num_kv_heads, heads.head_dim)
            for heads in find_all(Heads, model)
        )
        self.info = ModelInfo.of(model, "cpu", loader.quantize or dtype or loader.stored_dtype, _native.BLOCK_SIZE)

    def free_bytes(self) -> int:
        """In proportion to what a block takes on this rank, since every rank holds the same number of blocks."""
        own = np.array([self.block_bytes], np.float32)
        total = own.copy()
        if self._group:
            self._group.all_reduce(own, total)
        return int(host.available_memory() * (self.block_bytes / float(total[0])))

    def default_cache_bytes(self) -> int:
        return self.free_bytes() // 4

    def allocate(self, blocks: int) -> None:
        self._body = Recorder(self._weights, self._group, (self._cache_dtype, blocks))
        self._model.hidden(self._body)

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        return self._body.replay(batch)

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._head.replay(None, hidden)

    def broadcast(self, tokens: Ids) -> None:
        if self._group:
            self._group.broadcast(tokens)
