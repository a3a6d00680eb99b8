"""A draft model or an MTP head beside the runner, with the runner's cache and sampler, and with graphs of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from text_gen.backends.base import FAILED, Batch, DraftPass, Proposed
from text_gen.backends.draft import UNLIKELY
from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.forward import ForwardContext, Model
from text_gen.backends.torch.graphs import DecodeGraph, capture_graphs
from text_gen.backends.torch.inputs import InputBuilder, Inputs
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.runner import Runner
from text_gen.backends.torch.sampler.outputs import Packed
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.cache import CacheSpec
from text_gen.layers.rope import Rope


class HiddenStates:
    """A row for each token of a batch. Those of a batch that a graph could hold are always at the same address."""

    def __init__(self, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._fixed = self._larger = torch.zeros(0, width, dtype=dtype, device=device)

    def reserve(self, graph_rows: int) -> None:
        self._fixed = self._fixed.new_zeros(graph_rows, self._fixed.shape[1])

    def put(self, values: torch.Tensor) -> None:
        if len(values) > len(self._fixed):
            self._larger = values
        else:
            self._fixed[: len(values)].copy_(values)

    def get(self, tokens: int) -> torch.Tensor:
        return self._larger if tokens > len(self._fixed) else self._fixed[:tokens]


class Draft(NamedTuple):
    model: Model
    ropes: Sequence[Rope]
    # Those that are not the model's own.
    cache_specs: list[CacheSpec]
    # For an MTP head: where the model leaves its hidden states, and where the head reads them.
    hidden_states: tuple[HiddenStates, HiddenStates] | None = None


class TorchDraftRunner:
    def __init__(self, draft: Draft, kernels: Kernels, runner: Runner) -> None:
        self._model, self._hidden_states, self._kernels = draft.model, draft.hidden_states, kernels
        self._runner, self.cache_specs = runner, draft.cache_specs
        self._builder = InputBuilder(draft.ropes, runner.cache, runner.sampler.last_sampled)
        self._graphs: Sequence[DecodeGraph] = ()

    def capture(self, device: GpuDevice, decode: Batch, sizes: Iterable[int], table_widths: Sequence[int]) -> None:
        samples = (self._context_of(self._builder.send(device, decode, rows - 1)) for rows in sizes)
        graphs = (DecodeGraph(device, sample, table_widths) for sample in samples)
        self._graphs = capture_graphs(graphs, self._forward, self._runner.collectives.least)

    def follow(self, batch: Batch) -> None:
        """Takes each batch that the model has been given."""
        if self._hidden_states:
            self._hidden = self._hidden_states[0].get(len(batch.tokens))
            self._hidden_rows = self._runner.input_builder.moved_to(batch)

    def run(self, own: DraftPass) -> Proposed:
        runner, batch, staging = self._runner, own.batch, StagingBuffer()
        graph = next((graph for graph in self._graphs if len(batch.tokens) <= graph.rows), None)
        if graph:
            # As drafts, the tokens attend one by one, which is all that a graph can do.
            batch = replace(batch, draft_counts=batch.counts - 1)
        arrive, indices = self._builder.stage(staging, batch, graph.rows - len(batch.tokens) if graph else 0)
        logits_indices = staging.add(indices, np.int64)
        previous = np.empty(0, np.int64)
        if self._hidden_states:
            previous = self._hidden_rows[own.previous][self._builder.moved_to(batch).argsort()]
        previous_rows, sample = staging.add(previous, np.int64), None
        if own.requests and own.is_driver:
            sample = runner.sampler.stage(staging, runner.sampler.rows(own.requests, own.settled), own.tokenization)
        staging.send(runner.device)

        if self._hidden_states:
            self._hidden_states[1].put(self._hidden.index_select(0, previous_rows()))
        context = self._context_of(arrive())
        hidden = graph.replay(context) if graph else self._forward(context)
        if not own.requests:
            return Proposed([], [])
        self._hidden, self._hidden_rows = hidden.index_select(0, logits_indices()), np.arange(len(indices))
        logits = self._model.logits(self._kernels, self._hidden)
        # A negative amount cuts.
        logits = functional.pad(logits, (0, runner.model.info.vocab_size - logits.shape[1]), value=UNLIKELY)
        return self._share(sample(logits, {}, None)[1] if sample else None, len(indices))

    def _context_of(self, inputs: Inputs) -> ForwardContext:
        return ForwardContext(self._kernels, self._runner.attention, self._runner.cache, replace(inputs, state=None))

    def _forward(self, context: ForwardContext) -> torch.Tensor:
        return self._model.hidden(context, None)

    def _share(self, packed: Packed | None, count: int) -> Proposed:
        """Gives every rank what the driver has sampled."""
        device = self._runner.device
        shared = packed.sampled.long() if packed else torch.empty(count, 3, dtype=torch.int64, device=device.where)
        self._runner.collectives.broadcast(shared.view(-1))
        faults, tokens, bits = device.download(shared.int())().T
        return Proposed(
            np.where(faults, FAILED, tokens.astype(np.int64)).tolist(), bits.copy().view(np.float32).tolist()
        )
