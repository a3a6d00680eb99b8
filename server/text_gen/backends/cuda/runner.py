"""Queues a step: one copy in, the forward pass, scores and draws, and one copy out. It never waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from text_gen.backends.base import UNSEEN, Launched, StepInput, StepOutput
from text_gen.backends.cuda.card import Card
from text_gen.backends.cuda.graphs import Graph
from text_gen.backends.cuda.inputs import Inputs, Stager
from text_gen.backends.cuda.ops import CudaOps, Rows
from text_gen.backends.cuda.parcel import Parcel
from text_gen.backends.cuda.sampler.outcomes import Packed, unpack
from text_gen.backends.cuda.sampler.sampler import BatchedSampler, score
from text_gen.layers.decoder import Decoder
from text_gen.sampling.types import SamplerOutput

# Logits take rows times vocabulary, so they are made this many rows at a time.
LOGIT_ROWS = 128


class Runner:
    def __init__(self, model: Decoder, card: Card, ops: CudaOps, stager: Stager, sampler: BatchedSampler) -> None:
        self._model, self._card, self._ops, self.stager, self._sampler = model, card, ops, stager, sampler
        # From the smallest up.
        self.graphs: Sequence[Graph] = ()

    def logits_of(self, inputs: Inputs) -> torch.Tensor:
        """For every token. This is what a graph holds."""
        return self._head(self._hidden(inputs))

    def launch(self, step: StepInput) -> Launched:
        batch, parcel, graph = step.batch, Parcel(), self._graph_for(step)
        arrive, places = self.stager.stage(parcel, batch, graph.rows - len(batch.slots) if graph else 0)
        scorings = [
            (parcel.add(places[first:][: len(following)][own], np.int64), parcel.add(following[own], np.int64), top_n)
            for first, following, top_n in step.score_requests
            for own in _stretches(len(following))
        ]
        samplings = [
            (
                parcel.add(places[step.sample_indices[own]], np.int64),
                parcel.add([request.slot for request in step.sample_requests[own]], np.int64),
                self._sampler.stage(parcel, step.sample_requests[own], step.tokenization) if step.is_driver else None,
            )
            for own in _stretches(len(step.sample_requests))
        ]
        stop = self._card.stopwatch()
        parcel.send(self._card)
        # Ahead of the forward pass, so that reading it waits only for the step before.
        needs_latest = step.is_driver and self._sampler.needs_latest(step.sample_requests)
        latest = self._card.download(self.stager.latest.int()) if needs_latest else None

        logits_at = self._forward(arrive(), graph)
        packed = []
        for rows, following, top_n in scorings:
            logits = logits_at(rows())
            packed += [score(logits, following(), top_n)] if step.is_driver else []
        for rows, slots, sample in samplings:
            logits = logits_at(rows())
            if sample:
                tokens, outcomes = sample(logits, step.masks(), latest)
                packed.append(outcomes)
            else:
                tokens = torch.empty_like(slots())
            self._ops.collectives.share(tokens)
            self.stager.latest.index_copy_(0, slots(), tokens)
        read, elapsed = self._download(packed), stop()
        scored = sum(len(request.following) for request in step.score_requests)

        def wait() -> StepOutput:
            outcomes = read()
            return StepOutput(outcomes[:scored], outcomes[scored:], elapsed())

        return Launched([UNSEEN] * len(step.sample_requests), wait)

    def _graph_for(self, step: StepInput) -> Graph | None:
        rows = len(step.batch.slots)
        return next((graph for graph in self.graphs if len(step.batch.tokens) == rows <= graph.rows), None)

    def _forward(self, inputs: Inputs, graph: Graph | None) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns what gives the logits of some tokens, in a tensor of their own."""
        if graph:
            return partial(graph.replay(inputs).index_select, 0)
        hidden = self._hidden(inputs)
        return lambda rows: self._head(hidden.index_select(0, rows))

    def _hidden(self, inputs: Inputs) -> torch.Tensor:
        return self._model.hidden(replace(self._ops, inputs=inputs)).values

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._model.logits(self._ops, Rows(hidden)).values

    def _download(self, packed: list[Packed]) -> Callable[[], list[SamplerOutput]]:
        if not packed:
            return list
        download = self._card.download(torch.cat([part.values.flatten() for part in packed]))
        ends, top_n = np.cumsum([part.values.numel() for part in packed]), [part.top_n for part in packed]

        def read() -> list[SamplerOutput]:
            parts = zip(np.split(download(), ends[:-1]), top_n, strict=True)
            return [outcome for part in parts for outcome in unpack(*part)]

        return read


def _stretches(count: int) -> list[slice]:
    return [slice(start, start + LOGIT_ROWS) for start in range(0, count, LOGIT_ROWS)]
