"""Decodes as CUDA graphs: one launch in place of hundreds, for a batch that is padded to the graph's size."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.inputs import Inputs
from text_gen.backends.torch.self_tests import require_close

logger = logging.getLogger(__name__)


class Graph:
    """A graph reads the addresses that it was captured with, so a step's inputs are copied there, on the device."""

    def __init__(self, sample: Inputs, table_width: int) -> None:
        assert sample.decodes
        self.rows, decodes = len(sample.tokens), sample.decodes
        # No row reads its table past its length, so what an earlier step left there does no harm.
        tables = decodes.block_tables.new_zeros(self.rows, table_width)
        self.inputs = Inputs(
            sample.tokens.clone(),
            sample.positions.clone(),
            sample.slot_mapping.clone(),
            {rope: angles.clone() for rope, angles in sample.angles.items()},
            replace(
                decodes,
                query_start_loc=decodes.query_start_loc.clone(),
                seq_lens=decodes.seq_lens.clone(),
                block_tables=tables,
            ),
            chunks=None,
        )
        self._copy_in(sample)

    def capture(self, device: GpuDevice, logits_of: Callable[[Inputs], torch.Tensor]) -> None:
        self._replay, self._logits = device.capture(lambda: logits_of(self.inputs))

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
        own.slot_mapping.copy_(inputs.slot_mapping)
        for rope, angles in own.angles.items():
            angles.copy_(inputs.angles[rope])
        own.decodes.seq_lens.copy_(inputs.decodes.seq_lens)
        own.decodes.block_tables[:, : inputs.decodes.block_tables.shape[1]].copy_(inputs.decodes.block_tables)


def capture_graphs(
    device: GpuDevice,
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
        if not succeeds(graph.capture, device, logits_of) or not succeeds(compare, graph, sample, expected):
            return []
        graphs.insert(0, graph)
    return graphs
