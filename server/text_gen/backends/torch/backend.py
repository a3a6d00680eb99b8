"""The order of a start on a GPU: choose kernels, load, measure the largest step, size the cache, capture graphs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from text_gen.backends.base import BatchLimits, Launched, ModelInfo, StepInput
from text_gen.backends.eager.attention import block_bytes
from text_gen.backends.torch import cache, profiling, selection
from text_gen.backends.torch.collectives import Alone, Distributed
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.gpu import explaining_memory
from text_gen.backends.torch.graphs import capture_graphs
from text_gen.backends.torch.inputs import InputBuilder, Inputs
from text_gen.backends.torch.ops import CudaOps
from text_gen.backends.torch.runner import Runner
from text_gen.backends.torch.sampler.sampler import BatchedSampler
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.backends.torch.weights import Weights
from text_gen.errors import Failure
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.weights import find_all
from text_gen.options import GpuOptions, Quantize
from text_gen.sampling.types import SamplingParams
from text_gen.units import size

logger = logging.getLogger(__name__)

# For what torch does not count: kernels that load at their first use, and the driver's copy of each graph.
_UNCOUNTED_BYTES, _BYTES_PER_GRAPH = 384 << 20, 16 << 20
# A restart must fit the first start's cache, though what is free on a GPU is never quite the same twice.
_DRIFT_BYTES = 256 << 20
_SMALLER_STEPS = "Lower --max-batch-prefill-tokens, --max-batch-size or --max-total-tokens"


class CudaBackend:
    is_asynchronous = True

    def __init__(
        self,
        model: Decoder,
        fill: Callable[[Weights], None],
        dtype: str,
        device: Device,
        collectives: Alone | Distributed,
        options: GpuOptions,
        quantize: Quantize | None = None,
    ) -> None:
        device.bind()
        self._model, self._device, self._collectives, self._options = model, device, collectives, options
        self._layers, self_tests = find_all(Heads, model), SelfTests(device, getattr(torch, dtype))
        self.attention = selection.choose_attention(options.attention, self._layers, self_tests, collectives.least)
        with self._explaining("for the weights", "Free the GPU, raise --num-shard, or choose a smaller model"):
            self._weights = Weights(model, self_tests.dtype, device.where, quantize)
            fill(self._weights)
        self.kernels = selection.choose_kernels(model, self._weights, self_tests)
        self.block_bytes = sum(
            block_bytes(heads, self.attention.block_size, self_tests.dtype) for heads in self._layers
        )
        self.info = ModelInfo.of(model, "cuda", quantize or dtype, self.attention.block_size)
        logger.info("Computing in %s on %s, with %s attention", dtype, device.specs.name, self.attention.name)

    @property
    def graph_sizes(self) -> list[int]:
        return [graph.rows for graph in self._runner.graphs]

    def prepare(self, limits: BatchLimits) -> None:
        self._device.bind()
        self._limits, counts = limits, profiling.largest_step(limits)
        requested = self._options.graph_sizes if self.attention.can_capture else ()
        self._sizes_to_capture = sorted({min(rows, limits.max_num_seqs) for rows in requested}, reverse=True)
        with self._explaining(f"in a dummy run of {sum(counts)} tokens", _SMALLER_STEPS):
            self._sampler = BatchedSampler(self._device, self.kernels, limits.max_num_seqs, self.info.vocab_size)
            self._runner = self._make_runner(blocks=1)
            self._dummy_run([1])
            step = self._device.peak_bytes(lambda: self._dummy_run(counts))
            decodes = self._decodes(max(self._sizes_to_capture, default=1))
            graph = self._device.peak_bytes(lambda: self._runner.logits_of(decodes))
        attention = max(self.attention.spare_bytes(heads, limits.max_model_len) for heads in self._layers)
        # Each graph keeps logits and a block table for each of its rows.
        row = self.info.vocab_size * self._weights.dtype.itemsize + 4 * -(-limits.max_model_len // self.info.block_size)
        # Steps of many sizes leave gaps in torch's pool, and so do graphs in theirs.
        graphs = 2 * graph + sum(_BYTES_PER_GRAPH + rows * row for rows in self._sizes_to_capture)
        reserved = step * 5 // 4 + attention + graphs + _UNCOUNTED_BYTES
        free = self._device.free_bytes(self._options.memory_fraction)
        # The cache has a block more than requests can use.
        self._room = free - reserved - self.block_bytes
        if self._room < self.block_bytes:
            fraction = self._options.memory_fraction
            why = (
                f"{size(free)} is left after the weights at --cuda-memory-fraction {fraction:g}, "
                f"and steps of up to {sum(counts)} tokens need {size(reserved)}"
            )
            remedy = f"{_SMALLER_STEPS}, or raise {'--cuda-memory-fraction or ' * (fraction < 1)}--num-shard"
            raise Failure(f"GPU {self._collectives.rank.index} has no room for a KV cache", why, remedy)
        logger.info("Keeping %s for steps, which leaves %s for the KV cache", size(reserved), size(self._room))

    def free_bytes(self) -> int:
        return self._room

    def default_cache_bytes(self) -> int:
        return max(self._room - min(_DRIFT_BYTES, self._room // 8), self.block_bytes)

    def agree_on(self, blocks: int) -> int:
        return self._collectives.least(blocks)

    def allocate(self, blocks: int) -> None:
        remedy = "Lower --cuda-memory-fraction or --max-batch-total-tokens"
        with self._explaining(f"for a KV cache of {size(blocks * self.block_bytes)}", remedy):
            self._runner = runner = self._make_runner(blocks)
            width = min(-(-self._limits.max_model_len // self.info.block_size), blocks)
            samples = map(self._decodes, self._sizes_to_capture)
            runner.graphs = capture_graphs(self._device, samples, width, runner.logits_of, self._collectives.least)
        if runner.graphs:
            logger.info("Captured CUDA graphs for batches of %s", ", ".join(map(str, self.graph_sizes)))

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._sampler.admit(slot, params)

    def launch(self, step: StepInput) -> Launched:
        self._device.bind()
        remedy = "Lower --cuda-memory-fraction or --max-batch-prefill-tokens, and see what else uses the GPU"
        with self._explaining(f"in a step of {len(step.batch.tokens)} tokens", remedy):
            return self._runner.launch(step)

    def _make_runner(self, blocks: int) -> Runner:
        where, block_size = self._device.where, self.info.block_size
        caches = cache.allocate(self._layers, blocks + 1, block_size, self._weights.dtype, where)
        ropes = list(dict.fromkeys(heads.rope for heads in self._layers if heads.rope))
        input_builder = InputBuilder(
            ropes, block_size, blocks, torch.zeros(self._limits.max_num_seqs, dtype=torch.int64, device=where)
        )
        ops = CudaOps(self._weights, self.kernels, self.attention, self._collectives, caches)
        return Runner(self._model, self._device, ops, input_builder, self._sampler)

    def _dummy_run(self, counts: Sequence[int]) -> None:
        for slot in range(len(counts)):
            self.admit(slot, profiling.DEMANDING)
        step = replace(profiling.dummy_step(counts, self.info), is_driver=self._collectives.rank.index == 0)
        self._runner.launch(step).wait()

    def _decodes(self, rows: int) -> Inputs:
        """One dummy row and padding, so that rows which share a slot in the cache write the same there."""
        staging = StagingBuffer()
        arrive, _ = self._runner.input_builder.stage(staging, profiling.dummy_step([1], self.info).batch, rows - 1)
        staging.send(self._device)
        return arrive()

    def _explaining(self, doing: str, remedy: str) -> AbstractContextManager[None]:
        return explaining_memory(self._device.where, doing, remedy)
