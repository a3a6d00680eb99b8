"""The order of a start: kernels, adapter slots, a profile of the largest step on a GPU, the cache, and graphs."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import product

from text_gen.backends.base import BatchLimits, Launched, StepInput
from text_gen.backends.draft import joint_layout
from text_gen.backends.lora import AdapterWeights
from text_gen.backends.torch import profiling, selection, tuning
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.cache import PagedCache
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device, GpuDevice
from text_gen.backends.torch.draft import Draft, TorchDraftRunner
from text_gen.backends.torch.forward import ForwardContext, Model
from text_gen.backends.torch.gpu import explaining_memory
from text_gen.backends.torch.graphs import (
    PIECEWISE_SIZES,
    DecodeGraph,
    Graph,
    PiecewiseGraph,
    capture_graphs,
    default_sizes,
)
from text_gen.backends.torch.inputs import InputBuilder
from text_gen.backends.torch.runner import LOGIT_ROWS, Runner
from text_gen.backends.torch.sampler.sampler import BatchedSampler
from text_gen.errors import Failure
from text_gen.layers.cache import CacheFormat, CacheLayout
from text_gen.layers.rope import Rope
from text_gen.layers.weights import find_all
from text_gen.options import GpuOptions
from text_gen.sampling.types import Ids, SamplingParams
from text_gen.units import size

logger = logging.getLogger(__name__)

# For what torch does not count: kernels that load at their first use, and the driver's copy of each graph.
_UNCOUNTED_BYTES, _BYTES_PER_GRAPH = 384 << 20, 16 << 20
# A restart must fit the first start's cache, though what is free on a GPU is never quite the same twice.
_DRIFT_BYTES = 256 << 20
_SMALLER_STEPS = "Lower --max-batch-prefill-tokens, --max-batch-size or --max-total-tokens"


class TorchBackend:
    draft_runner: TorchDraftRunner | None = None

    def __init__(
        self,
        model: Model,
        attention: Attention,
        device: Device,
        collectives: Collectives,
        options: GpuOptions,
        draft: Draft | None = None,
        max_drafts: int = 0,
        int8_cache: bool = False,
        reserved_bytes: int = 0,
    ) -> None:
        """`max_drafts` is the most in a row. Only recurrent layers need memory for them.

        `reserved_bytes` of a GPU are left to another process, such as the one that encodes images.
        """
        self._model, self._device, self._collectives, self._options = model, device, collectives, options
        self._layers, self.attention, self._max_drafts = model.shapes.layers, attention, max_drafts
        self._int8_cache, self._reserved_bytes = int8_cache, reserved_bytes
        self.kernels = selection.choose_kernels(model.shapes._replace(int8_cache=int8_cache), model.dtype, device)
        self._draft, self._draft_kernels = draft, self.kernels
        if draft and draft.cache_specs:
            self._layers = [*self._layers, *draft.model.shapes.layers]
            shapes = draft.model.shapes._replace(int8_cache=int8_cache)
            self._draft_kernels = selection.choose_kernels(shapes, model.dtype, device)
        form = CacheFormat.of_torch(attention.block_size, model.dtype.itemsize, int8=int8_cache)
        layout_of = partial(CacheLayout.of, form=form)
        self.cache_layout = joint_layout(layout_of, model.cache_specs, draft.cache_specs if draft else [])
        self.info = model.info
        self.is_asynchronous = isinstance(device, GpuDevice)
        if isinstance(device, GpuDevice):
            dtype = str(model.dtype).removeprefix("torch.")
            logger.info("Computing in %s on %s, with %s attention", dtype, device.specs.name, attention.name)

    @property
    def graph_sizes(self) -> list[int]:
        return sorted({graph.rows for graph in self._runner.graphs})

    def prepare(self, limits: BatchLimits) -> None:
        self._device.bind()
        self._limits, self._adapters = limits, self._model.prepare(limits, self._device)
        shapes = self._model.shapes._replace(adapters=self._adapters)
        selection.choose_for_adapters(self.kernels, shapes, self._model.dtype, self._device)
        # Steps without adapters have graphs of their own, so that they pay nothing. The larger kind comes first.
        self._dummy_slots = (1, 0) if self._adapters else (0,)
        sizes = default_sizes(limits.max_num_seqs) if self._options.graph_sizes is None else self._options.graph_sizes
        can_capture = bool(sizes) and self._model.can_capture and isinstance(self._device, GpuDevice)
        # Largest first, so that the others fit the memory that it took.
        self._decode_sizes, self._piecewise_sizes = (
            sorted({min(rows, limits.max_num_batched_tokens) for rows in own}, reverse=True) if can_capture else []
            for own in (sizes if self.attention.can_capture else (), PIECEWISE_SIZES)
        )
        for states in (self._draft and self._draft.hidden_states) or ():
            states.reserve(self._largest_graph)
        with self._explaining("for the sampler", _SMALLER_STEPS):
            self._sampler = BatchedSampler(self._device, self.kernels, limits.max_num_seqs, self.info.vocab_size)
        self._room = self._profile(self._device) if isinstance(self._device, GpuDevice) else self._device.free_bytes(1)

    def free_bytes(self) -> int:
        return self._room

    def default_cache_bytes(self) -> int:
        if not isinstance(self._device, GpuDevice):
            return self._room // 4
        return max(self._room - min(_DRIFT_BYTES, self._room // 8), self._least_cache_bytes)

    def agree_on(self, blocks: int) -> int:
        return self._collectives.least(blocks)

    def allocate(self, pool_blocks: Sequence[int]) -> None:
        remedy = "Lower --cuda-memory-fraction or --max-batch-total-tokens"
        total = sum(count * own for count, own in zip(pool_blocks, self.cache_layout.block_bytes, strict=True))
        with self._explaining(f"for a KV cache of {size(total)}", remedy):
            self._runner = self._make_runner(pool_blocks)
            if isinstance(self._device, GpuDevice):
                self._capture(self._device, [min(width, pool_blocks[0]) for width in self._table_widths()])
        tuning.finish()

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._sampler.admit(slot, params)

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        assert self._adapters
        self._adapters.load(slot, weights)

    def launch(self, step: StepInput) -> Launched:
        self._device.bind()
        remedy = "Lower --cuda-memory-fraction or --max-batch-prefill-tokens, and see what else uses the GPU"
        with self._explaining(f"in a step of {len(step.batch.tokens)} tokens", remedy):
            return self._launch(step)

    def accept_drafts(self, counts: Ids) -> None:
        self._device.bind()
        self._runner.accept_drafts(counts)

    def copy_states(self, copies: Ids) -> None:
        self._device.bind()
        self._runner.cache.copy_states(copies)

    def _launch(self, step: StepInput) -> Launched:
        launched = self._runner.launch(step)
        if self.draft_runner:
            self.draft_runner.follow(step.batch)
        return launched

    @property
    def _least_cache_bytes(self) -> int:
        return self.cache_layout.total_bytes(1, self._limits.max_num_seqs)

    @property
    def _most_drafts(self) -> int:
        slots, tokens = self._limits.max_num_seqs, self._limits.max_num_batched_tokens
        return max(min(slots * self._max_drafts, tokens - slots), 0)

    @property
    def _largest_graph(self) -> int:
        return max([0, *self._decode_sizes, *self._piecewise_sizes])

    def _capture(self, device: GpuDevice, table_widths: Sequence[int]) -> None:
        runner, least = self._runner, self._collectives.least
        chunk = min(2, self._limits.max_model_len, self._limits.max_num_batched_tokens)
        pieces = (
            PiecewiseGraph(device, self._dummy_context(chunk, 0, slot), rows, self._limits.adapter_slots)
            for rows, slot in product(self._piecewise_sizes, self._dummy_slots)
        )
        runner.piecewise_graphs = capture_graphs(pieces, runner.hidden_of, least)
        whole = (
            DecodeGraph(device, self._dummy_context(1, rows - 1, slot), table_widths)
            for rows, slot in product(self._decode_sizes, self._dummy_slots)
        )
        runner.graphs = capture_graphs(whole, runner.hidden_of, least)
        for graph in runner.graphs:
            # The output head is in no graph, but cuBLAS loads a kernel for each size at its first use.
            self._model.logits(self.kernels, graph.replay(graph.sample)[:LOGIT_ROWS])
        if self.draft_runner:
            decode = profiling.dummy_step([1], self.info.vocab_size, self.cache_layout).batch
            self.draft_runner.capture(device, decode, self._decode_sizes, table_widths)
        kinds: dict[str, Sequence[Graph]] = {"decodes": runner.graphs, "tokens in other steps": runner.piecewise_graphs}
        if captured := [f"up to {graphs[-1].rows} {kind}" for kind, graphs in kinds.items() if graphs]:
            logger.info("Captured CUDA graphs for %s", " and ".join(captured))

    def _table_widths(self) -> list[int]:
        """For each cache group, the most blocks that a decode reads. A window may start inside a block."""
        block_size, length = self.cache_layout.block_size, self._limits.max_model_len
        spans = [min(own.window + block_size - 1, length) if own.window else length for own in self.cache_layout.groups]
        return [-(-span // block_size) for span in spans]

    def _profile(self, device: GpuDevice) -> int:
        """The bytes that the largest step and the graphs leave for the cache."""
        counts, length = profiling.largest_step(self._limits), self._limits.max_model_len
        with self._explaining(f"in a dummy run of {sum(counts)} tokens", _SMALLER_STEPS):
            self._runner = self._make_runner([1] * len(self.cache_layout.block_bytes))
            # The first runs also compile and tune, which takes memory that no later step does.
            for own, slot in product(([1], counts), self._dummy_slots):
                self._dummy_run(own, slot)
            step = max(device.peak_bytes(partial(self._dummy_run, counts, slot)) for slot in self._dummy_slots)
            decodes = self._dummy_context(1, max(self._largest_graph - 1, 0), self._dummy_slots[0])
            hidden = self._runner.hidden_of(decodes)
            drafts = self._most_drafts * decodes.bytes_per_draft
            graph = device.peak_bytes(lambda: self._runner.hidden_of(decodes))
        attention = max((self.attention.spare_bytes(heads, length) for heads in self._layers), default=0)
        # A step may be all images, whose float32 rows are staged while those of the step before are still there.
        images = 2 * 4 * self._limits.image_row_width * self._limits.max_num_batched_tokens
        sizes = [*self._decode_sizes, *self._piecewise_sizes] * len(self._dummy_slots)
        sizes += self._decode_sizes if self._draft else ()
        # Each graph keeps a hidden state and block tables for each of its rows.
        row = hidden.nbytes // len(hidden) + 4 * sum(self._table_widths())
        outside_torch, fraction = _UNCOUNTED_BYTES + _BYTES_PER_GRAPH * len(sizes), self._options.memory_fraction
        # Steps of many sizes leave gaps in torch's pool, and so do graphs in theirs.
        reserved = step * 5 // 4 + attention + images + drafts + 2 * graph + sum(sizes) * row + outside_torch
        free = max(device.free_bytes(fraction) - self._reserved_bytes, 0)
        # Each pool has a block more than requests can use.
        room = free - reserved - sum(self.cache_layout.block_bytes)
        if room < self._least_cache_bytes:
            held = (
                "the weights"
                + " and adapters" * bool(self._adapters)
                + " and vision tower" * bool(self._reserved_bytes)
            )
            why = (
                f"{size(free)} is left after {held} at --cuda-memory-fraction {fraction:g}, "
                f"and steps of up to {sum(counts)} tokens need {size(reserved)}"
            )
            remedy = f"{_SMALLER_STEPS}, or raise {'--cuda-memory-fraction or ' * (fraction < 1)}--num-shard"
            remedy += ". A lower --max-loras or --max-lora-rank also makes room" * bool(self._adapters)
            remedy += ". With --max-images 0, no room is kept for images" * bool(self._reserved_bytes)
            raise Failure(f"GPU {self._collectives.rank.index} has no room for a KV cache", why, remedy)
        device.limit_memory(free - outside_torch)
        logger.info("Keeping %s for steps, which leaves %s for the KV cache", size(reserved), size(room))
        return room

    def _make_runner(self, pool_blocks: Sequence[int]) -> Runner:
        model, device = self._model, self._device
        cache = PagedCache(self.cache_layout, pool_blocks, self._layers, model.dtype, device, self._int8_cache)
        ropes = list(dict.fromkeys(find_all(Rope, (*model.shapes.layers, *model.shapes.operations))))
        is_bidirectional = any(heads.bidirectional_images for heads in model.shapes.layers)
        builder = InputBuilder(ropes, cache, self._sampler.last_sampled, self._limits.adapter_slots, is_bidirectional)
        runner = Runner(model, device, self._collectives, self.kernels, self.attention, cache, builder, self._sampler)
        if self._draft:
            runner.downloads_unseen = True
            self.draft_runner = TorchDraftRunner(self._draft, self._draft_kernels, runner)
        return runner

    def _dummy_run(self, counts: Sequence[int], adapter_slot: int) -> None:
        for slot in range(len(counts)):
            self.admit(slot, profiling.DEMANDING)
        step = profiling.dummy_step(counts, self.info.vocab_size, self.cache_layout, adapter_slot)
        step = replace(step, is_driver=self._collectives.rank.index == 0)
        self._launch(step).wait()
        if self.draft_runner:
            self.draft_runner.run(profiling.dummy_draft_pass(step))

    def _dummy_context(self, tokens: int, padding: int, adapter_slot: int) -> ForwardContext:
        """One short row and padding, so that tokens which share a slot in the cache write the same there."""
        step = profiling.dummy_step([tokens], self.info.vocab_size, self.cache_layout, adapter_slot)
        return self._runner.context_of(self._runner.input_builder.send(self._device, step.batch, padding))

    def _explaining(self, doing: str, remedy: str) -> AbstractContextManager[None]:
        return explaining_memory(self._device.where, doing, remedy)
