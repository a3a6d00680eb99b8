"""Queues a step: one copy in, the forward pass, the sampler, and one copy out.

Only a step with drafts waits for the device, since which of them hold decides what comes next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import FAILED, UNSEEN, Batch, Launched, StepInput, StepOutput
from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.cache import PagedCache
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.forward import ForwardContext, Model
from text_gen.backends.torch.graphs import DecodeGraph, Graph, PiecewiseGraph
from text_gen.backends.torch.inputs import InputBuilder, Inputs
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.outputs import Packed, unpack
from text_gen.backends.torch.sampler.sampler import BatchedSampler
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import Ids, SamplerOutput

# Logits take rows times vocabulary, so they are made this many rows at a time.
LOGIT_ROWS = 256
# As int32.
_FAILED = FAILED - 2**32


class _LogitRows(NamedTuple):
    # Among the hidden states.
    indices: torch.Tensor
    adapters: AdapterRows | None


@dataclass
class Runner:
    model: Model
    device: Device
    collectives: Collectives
    kernels: Kernels
    attention: Attention
    cache: PagedCache
    input_builder: InputBuilder
    sampler: BatchedSampler
    # Both from the smallest up.
    graphs: Sequence[DecodeGraph] = ()
    piecewise_graphs: Sequence[PiecewiseGraph] = ()
    # Whether the host wants the tokens that it does not wait for, as a draft model does.
    downloads_unseen: bool = False
    _on_accept: Sequence[Callable[[torch.Tensor], None]] = ()

    def context_of(self, inputs: Inputs) -> ForwardContext:
        return ForwardContext(self.kernels, self.attention, self.cache, inputs)

    def hidden_of(self, context: ForwardContext) -> torch.Tensor:
        """For every token. This is what a graph holds; logits are made only for the rows that need them."""
        return self.model.hidden(context, None)

    def launch(self, step: StepInput) -> Launched:
        batch, staging, graph = step.batch, StagingBuffer(), self._graph_for(step.batch)
        padding = graph.rows - len(batch.tokens) if isinstance(graph, DecodeGraph) else 0
        arrive, indices = self.input_builder.stage(staging, batch, padding)
        # A graph has a row for every token, and a forward pass only for `logits_indices`.
        logits_indices, rows_of = staging.add(indices, np.int64), indices if graph else np.arange(len(indices))
        stage_rows = partial(self._stage_logit_rows, staging, batch, rows_of)
        scorings = [
            (stage_rows(np.arange(first, first + len(tokens))[own]), staging.add(tokens[own], np.int64), top_n)
            for first, tokens, top_n in step.score_requests
            for own in _stretches(len(tokens))
        ]
        sampler_rows = self.sampler.rows(step.sample_requests)
        samplings = [
            (
                stage_rows(step.sample_indices[own]),
                self.sampler.stage(staging, sampler_rows[own], step.tokenization) if step.is_driver else None,
            )
            for own in _stretches(len(sampler_rows))
        ]
        slots = staging.add(sampler_rows.slots, np.int64)
        stop = self.device.stopwatch()
        staging.send(self.device)
        # Ahead of the forward pass, so that reading it waits only for the step before.
        needs_last_sampled = step.is_driver and self.sampler.needs_last_sampled(step.sample_requests)
        last_sampled = self.device.download(self.sampler.last_sampled.int()) if needs_last_sampled else None

        logits_at = self._forward(arrive(), logits_indices(), graph)
        packed, sampled, has_drafts = [], [], bool(len(batch.draft_counts))
        for rows, following, top_n in scorings:
            logits = logits_at(rows())
            packed += [self.sampler.score_rows(logits, following(), top_n)] if step.is_driver else []
        for rows, sample in samplings:
            logits = logits_at(rows())
            if sample:
                tokens, outputs = sample(logits, step.masks(), last_sampled)
                packed.append(outputs)
                sampled.append(tokens.masked_fill(outputs.has_failed, _FAILED) if has_drafts else tokens)
            else:
                sampled.append(torch.empty_like(rows().indices))
        read_tokens = self._share(sampled, slots(), has_drafts=has_drafts) if sampled else None
        read, elapsed = self._download(packed), stop()
        scored = sum(len(request.following) for request in step.score_requests)

        def wait() -> StepOutput:
            outputs = read()
            return StepOutput(outputs[:scored], outputs[scored:], elapsed())

        if has_drafts and read_tokens:
            # The engine verifies the drafts by them, and puts the tokens that hold into their slots.
            return Launched(read_tokens(), wait)
        return Launched([UNSEEN] * len(step.sample_requests), wait, read_tokens)

    def accept_drafts(self, counts: Ids) -> None:
        if self._on_accept:
            staging = StagingBuffer()
            accepted = staging.add(counts, np.int64)
            staging.send(self.device)
            for advance in self._on_accept:
                advance(accepted())
        self._on_accept = ()

    def _stage_logit_rows(
        self, staging: StagingBuffer, batch: Batch, rows_of: NDArray[np.int64], own: list[int] | NDArray[np.int64]
    ) -> Callable[[], _LogitRows]:
        """`own` are some entries of the batch's `logits_indices`, and `rows_of` has the hidden state of each."""
        indices, adapters = staging.add(rows_of[own], np.int64), None
        if len(batch.adapter_slots):
            slots = batch.adapter_slots.repeat(batch.counts)[batch.logits_indices[own]]
            adapters = AdapterRows.stage(staging, slots, self.input_builder.adapter_slots)
        return lambda: _LogitRows(indices(), adapters() if adapters else None)

    def _graph_for(self, batch: Batch) -> Graph | None:
        if batch.images:
            return None
        tokens, drafts = len(batch.tokens), int(batch.draft_counts.sum())
        # A whole graph cannot hold recurrent state back until the drafts are verified.
        only_decodes = tokens == len(batch.slots) + drafts and not (
            drafts and self.cache.layout.groups[-1].kind == "state"
        )
        graphs: list[Graph] = [*(self.graphs if only_decodes else ()), *self.piecewise_graphs]
        is_plain = not len(batch.adapter_slots)
        fitting = (graph for graph in graphs if tokens <= graph.rows)
        return next((graph for graph in fitting if (graph.sample.inputs.adapters is None) == is_plain), None)

    def _forward(
        self, inputs: Inputs, logits_indices: torch.Tensor, graph: Graph | None
    ) -> Callable[[_LogitRows], torch.Tensor]:
        """Returns what gives the logits of some rows, in a tensor of their own."""
        context = self.context_of(inputs)
        hidden = graph.replay(context) if graph else self.model.hidden(context, logits_indices)
        self._on_accept = context.on_accept
        return lambda rows: self.model.logits(self.kernels, hidden.index_select(0, rows.indices), rows.adapters)

    def _share(
        self, sampled: list[torch.Tensor], slots: torch.Tensor, *, has_drafts: bool
    ) -> Callable[[], list[int]] | None:
        """Gives every rank the driver's tokens, and returns what reads them if the engine needs that."""
        tokens = torch.cat(sampled) if len(sampled) > 1 else sampled[0]
        self.collectives.broadcast(tokens)
        if not has_drafts:
            self.sampler.last_sampled.index_copy_(0, slots, tokens)
            if not self.downloads_unseen:
                return None
        download = self.device.download(tokens.int())
        return lambda: list(download().view(np.uint32).tolist())

    def _download(self, packed: list[Packed]) -> Callable[[], list[SamplerOutput]]:
        if not packed:
            return list
        download = self.device.download(torch.cat([part.values.flatten() for part in packed]))
        ends, top_n = np.cumsum([part.values.numel() for part in packed]), [part.top_n for part in packed]

        def read() -> list[SamplerOutput]:
            parts = zip(np.split(download(), ends[:-1]), top_n, strict=True)
            return [output for part in parts for output in unpack(*part)]

        return read


def _stretches(count: int) -> list[slice]:
    return [slice(start, start + LOGIT_ROWS) for start in range(0, count, LOGIT_ROWS)]
