"""Decodes as CUDA graphs: one launch in place of hundreds, for a batch that is padded to the graph's size."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from text_gen.backends.cuda.card import Card
from text_gen.backends.cuda.inputs import Inputs
from text_gen.backends.cuda.trials import require_close

logger = logging.getLogger(__name__)


class Graph:
    """A graph reads the addresses that it was captured with, so a step's inputs are copied there, on the device."""

    def __init__(self, sample: Inputs, table_width: int) -> None:
        assert sample.decodes
        self.rows, decodes = len(sample.tokens), sample.decodes
        # No row reads its table past its length, so what an earlier step left there does no harm.
        tables = decodes.tables.new_zeros(self.rows, table_width)
        self.inputs = Inputs(
            sample.tokens.clone(),
            sample.positions.clone(),
            sample.places.clone(),
            {rope: angles.clone() for rope, angles in sample.angles.items()},
            replace(decodes, offsets=decodes.offsets.clone(), lengths=decodes.lengths.clone(), tables=tables),
            chunks=None,
        )
        self._copy_in(sample)

    def capture(self, card: Card, logits_of: Callable[[Inputs], torch.Tensor]) -> None:
        self._replay, self._logits = card.capture(lambda: logits_of(self.inputs))

    def replay(self, inputs: Inputs) -> torch.Tensor:
        """The logits, which the next replay of any graph may overwrite."""
        self._copy_in(inputs)
        self._replay()
        return self._logits

    def _copy_in(self, inputs: Inputs) -> None:
        own = self.inputs
        assert own.decodes and inputs.decodes
        own.tokens.copy_(inputs.tokens)
        own.positions.copy_(inputs.positions)
        own.places.copy_(inputs.places)
        for rope, angles in own.angles.items():
            angles.copy_(inputs.angles[rope])
        own.decodes.lengths.copy_(inputs.decodes.lengths)
        own.decodes.tables[:, : inputs.decodes.tables.shape[1]].copy_(inputs.decodes.tables)


def capture_graphs(
    card: Card,
    samples: Iterable[Inputs],
    table_width: int,
    logits_of: Callable[[Inputs], torch.Tensor],
    least: Callable[[int], int],
) -> list[Graph]:
    """From the smallest up, for samples that come largest first. None at all if one fails on any rank."""

    def succeeds(attempt: Callable[..., None], *arguments: object) -> bool:
        try:
            attempt(*arguments)
        except Exception as error:
            logger.warning("Decoding without CUDA graphs, which is slower, because of: %s", error)
            return bool(least(0))
        return bool(least(1))

    def compare(graph: Graph, sample: Inputs, expected: torch.Tensor) -> None:
        require_close(graph.replay(sample), expected)

    graphs: list[Graph] = []
    for sample in samples:
        graph = Graph(sample, table_width)
        # This also compiles and loads whatever the size needs, which a capture must not do.
        expected = logits_of(graph.inputs)
        if not succeeds(graph.capture, card, logits_of) or not succeeds(compare, graph, sample, expected):
            return []
        graphs.insert(0, graph)
    return graphs
