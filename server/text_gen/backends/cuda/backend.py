"""The order of a start on a GPU: choose kernels, load, measure the largest step, size the cache, capture graphs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from text_gen.backends.base import BatchLimits, Launched, ModelInfo, StepInput
from text_gen.backends.cuda import cache, choice, rehearsal
from text_gen.backends.cuda.card import Card
from text_gen.backends.cuda.graphs import capture_graphs
from text_gen.backends.cuda.inputs import Inputs, Stager
from text_gen.backends.cuda.ops import CudaOps
from text_gen.backends.cuda.parcel import Parcel
from text_gen.backends.cuda.runner import Runner
from text_gen.backends.cuda.sampler.sampler import BatchedSampler
from text_gen.backends.cuda.trials import Trials
from text_gen.backends.cuda.weights import Weights
from text_gen.backends.devices.collectives import Alone, Distributed
from text_gen.backends.devices.gpu import explaining_memory
from text_gen.backends.eager.attention import block_bytes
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
# A restart must fit the first start's cache, though what is free on a card is never quite the same twice.
_DRIFT_BYTES = 256 << 20
_SMALLER_STEPS = "Lower --max-batch-prefill-tokens, --max-batch-size or --max-total-tokens"


class CudaBackend:
    is_asynchronous = True

    def __init__(
        self,
        model: Decoder,
        fill: Callable[[Weights], None],
        dtype: str,
        card: Card,
        collectives: Alone | Distributed,
        options: GpuOptions,
        quantize: Quantize | None = None,
    ) -> None:
        card.bind()
        self._model, self._card, self._collectives, self._options = model, card, collectives, options
        self._layers, trials = find_all(Heads, model), Trials(card, getattr(torch, dtype))
        self.attention = choice.choose_attention(options.attention, self._layers, trials, collectives.least)
        with self._explaining("for the weights", "Free the GPU, raise --num-shard, or choose a smaller model"):
            self._weights = Weights(model, trials.dtype, card.where, quantize)
            fill(self._weights)
        self.kernels = choice.choose_kernels(model, self._weights, trials)
        self.block_bytes = sum(block_bytes(heads, self.attention.block_size, trials.dtype) for heads in self._layers)
        self.info = ModelInfo.of(model, "cuda", quantize or dtype, self.attention.block_size)
        logger.info("Computing in %s on %s, with %s attention", dtype, card.specs.name, self.attention.name)

    @property
    def graph_sizes(self) -> list[int]:
        return [graph.rows for graph in self._runner.graphs]

    def prepare(self, limits: BatchLimits) -> None:
        self._card.bind()
        self._limits, counts = limits, rehearsal.largest_step(limits)
        wanted = self._options.graph_sizes if self.attention.can_capture else ()
        self._sizes_to_capture = sorted({min(rows, limits.max_num_seqs) for rows in wanted}, reverse=True)
        with self._explaining(f"in a trial step of {sum(counts)} tokens", _SMALLER_STEPS):
            self._sampler = BatchedSampler(self._card, self.kernels, limits.max_num_seqs, self.info.vocab_size)
            self._runner = self._make_runner(blocks=1)
            self._rehearse([1])
            step = self._card.peak_bytes(lambda: self._rehearse(counts))
            decodes = self._decodes(max(self._sizes_to_capture, default=1))
            graph = self._card.peak_bytes(lambda: self._runner.logits_of(decodes))
        attention = max(self.attention.spare_bytes(heads, limits.max_model_len) for heads in self._layers)
        # Each graph keeps logits and a block table for each of its rows.
        row = self.info.vocab_size * self._weights.dtype.itemsize + 4 * -(-limits.max_model_len // self.info.block_size)
        # Steps of many sizes leave gaps in torch's pool, and so do graphs in theirs.
        graphs = 2 * graph + sum(_BYTES_PER_GRAPH + rows * row for rows in self._sizes_to_capture)
        reserved = step * 5 // 4 + attention + graphs + _UNCOUNTED_BYTES
        free = self._card.free_bytes(self._options.memory_fraction)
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
            runner.graphs = capture_graphs(self._card, samples, width, runner.logits_of, self._collectives.least)
        if runner.graphs:
            logger.info("Captured CUDA graphs for batches of %s", ", ".join(map(str, self.graph_sizes)))

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._sampler.admit(slot, params)

    def launch(self, step: StepInput) -> Launched:
        self._card.bind()
        remedy = "Lower --cuda-memory-fraction or --max-batch-prefill-tokens, and see what else uses the GPU"
        with self._explaining(f"in a step of {len(step.batch.tokens)} tokens", remedy):
            return self._runner.launch(step)

    def _make_runner(self, blocks: int) -> Runner:
        where, block_size = self._card.where, self.info.block_size
        caches = cache.allocate(self._layers, blocks + 1, block_size, self._weights.dtype, where)
        ropes = list(dict.fromkeys(heads.rope for heads in self._layers if heads.rope))
        stager = Stager(
            ropes, block_size, blocks, torch.zeros(self._limits.max_num_seqs, dtype=torch.int64, device=where)
        )
        ops = CudaOps(self._weights, self.kernels, self.attention, self._collectives, caches)
        return Runner(self._model, self._card, ops, stager, self._sampler)

    def _rehearse(self, counts: Sequence[int]) -> None:
        for slot in range(len(counts)):
            self.admit(slot, rehearsal.DEMANDING)
        step = replace(rehearsal.made_up_work(counts, self.info), is_driver=self._collectives.rank.index == 0)
        self._runner.launch(step).wait()

    def _decodes(self, rows: int) -> Inputs:
        """One made-up row and padding, so that rows which share a place in the cache write the same there."""
        parcel = Parcel()
        arrive, _ = self._runner.stager.stage(parcel, rehearsal.made_up_work([1], self.info).batch, rows - 1)
        parcel.send(self._card)
        return arrive()

    def _explaining(self, doing: str, remedy: str) -> AbstractContextManager[None]:
        return explaining_memory(self._card.where, doing, remedy)
