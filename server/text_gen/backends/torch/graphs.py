"""Decodes as CUDA graphs: one launch in place of hundreds, for a batch that is padded to the graph's size."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.inputs import Inputs
from text_gen.backends.torch.self_tests import require_close

logger = logging.getLogger(__name__)


class Graph:
    """A graph reads the addresses that it was captured with, so a step's inputs are copied there, on the device."""

    def __init__(self, sample: Inputs, table_widths: Sequence[int]) -> None:
        """Takes over the tensors of `sample`. `table_widths` has the longest block table of each cache group."""
        self.rows, attention = len(sample.tokens), {}
        for group, own in sample.attention.items():
            assert own.decodes
            # No row reads its table past its length, so what an earlier step left there does no harm.
            tables = functional.pad(own.decodes.block_tables, (0, table_widths[group] - 1))
            attention[group] = own._replace(decodes=replace(own.decodes, block_tables=tables))
        self.inputs = replace(sample, attention=attention)

    def capture(self, device: GpuDevice, logits_of: Callable[[Inputs], torch.Tensor]) -> None:
        self._replay, self._logits = device.capture(lambda: logits_of(self.inputs))

    def replay(self, inputs: Inputs) -> torch.Tensor:
        """The logits, which the next replay of any graph may overwrite."""
        for own, given in zip(_varying(self.inputs), _varying(inputs), strict=True):
            own.narrow(-1, 0, given.shape[-1]).copy_(given)
        self._replay()
        return self._logits


def _varying(inputs: Inputs) -> Iterator[torch.Tensor]:
    """All that differs between two batches of as many decodes."""
    yield from (inputs.tokens, inputs.positions, *inputs.angles.values())
    for slot_mapping, decodes, _ in inputs.attention.values():
        assert decodes
        yield from (slot_mapping, decodes.seq_lens, decodes.block_tables)
    if inputs.state:
        assert inputs.state.decodes
        yield from (inputs.state.decodes.blocks, inputs.state.decodes.is_new)


def capture_graphs(
    device: GpuDevice,
    samples: Iterable[Inputs],
    table_widths: Sequence[int],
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
        graph = Graph(sample, table_widths)
        # This also compiles and loads whatever the size needs, which a capture must not do.
        expected = logits_of(graph.inputs)
        if not succeeds(graph.capture, device, logits_of) or not succeeds(compare, graph, sample, expected):
            return []
        graphs.insert(0, graph)
    return graphs
