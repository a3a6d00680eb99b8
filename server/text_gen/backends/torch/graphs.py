"""Forward passes as CUDA graphs: a few launches in place of hundreds, for a batch that is padded to the graph's size.

A graph reads the addresses that it was captured with, so a step's inputs are copied there, on the device.
A graph is for batches with adapters or for those without, as its sample is. None takes a batch with an image.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.adapter_rows import AdapterRows, most_tiles
from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.forward import BySequence, ForwardContext
from text_gen.backends.torch.inputs import AttentionInputs, Inputs
from text_gen.backends.torch.self_tests import Mismatch, require_close
from text_gen.errors import CaptureFailed

logger = logging.getLogger(__name__)

# Beyond these a step takes the GPU longer than its launches take the host, for all but small models.
PIECEWISE_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)
# Even a single request fills these with its drafts.
_SMALL_SIZES = (1, 2, 4, 8, 16, 24, 32)

# Gives the hidden state of every token.
Forward = Callable[[ForwardContext], Tensor]


def default_sizes(slots: int) -> list[int]:
    """Up to the slots, in steps of 16, and from 256 on in steps of an eighth."""
    sizes = list(_SMALL_SIZES)
    while (last := sizes[-1]) < slots:
        sizes.append(min(last + max(16, 1 << last.bit_length() - 4), slots))
    return sizes


class Graph(Protocol):
    rows: int
    # A step to try it with.
    sample: ForwardContext

    def warm_up(self, forward: Forward) -> Tensor:
        """Runs the sample without a graph, which compiles and loads all that a capture must not."""

    def capture(self, forward: Forward) -> None: ...

    def replay(self, step: ForwardContext) -> Tensor:
        """A row for each token, which the next replay of any graph may overwrite."""


AnyGraph = TypeVar("AnyGraph", bound=Graph)


class DecodeGraph:
    """The whole forward pass, for a batch of decodes that was staged with its padding."""

    def __init__(self, device: GpuDevice, sample: ForwardContext, table_widths: Sequence[int]) -> None:
        """Takes over the tensors of `sample`. `table_widths` has the longest block table of each cache group."""
        self._device, self.sample, self.rows, attention = device, sample, len(sample.inputs.tokens), {}
        for group, own in sample.inputs.attention.items():
            assert own.decodes
            # No row reads its table past its length, so what an earlier step left there does no harm.
            tables = functional.pad(own.decodes.block_tables, (0, table_widths[group] - 1))
            attention[group] = own._replace(decodes=replace(own.decodes, block_tables=tables))
        self._fixed = replace(sample, inputs=replace(sample.inputs, attention=attention))

    def warm_up(self, forward: Forward) -> Tensor:
        return forward(replace(self._fixed))

    def capture(self, forward: Forward) -> None:
        self._replay, self._hidden = self._device.capture(lambda: forward(replace(self._fixed)))

    def replay(self, step: ForwardContext) -> Tensor:
        for own, given in zip(self._varying(self._fixed.inputs), self._varying(step.inputs), strict=True):
            own.narrow(-1, 0, given.shape[-1]).copy_(given)
        self._replay()
        return self._hidden

    @staticmethod
    def _varying(inputs: Inputs) -> Iterator[Tensor]:
        yield from _by_token(inputs)
        for _, decodes, _, _ in inputs.attention.values():
            assert decodes
            yield from (decodes.seq_lens, decodes.block_tables)
        if inputs.state:
            assert inputs.state.decodes
            yield from (inputs.state.decodes.blocks, inputs.state.decodes.is_new)


class PiecewiseGraph:
    """For any batch of up to `rows` tokens. Attention and recurrences are launched one by one between its pieces.

    All else treats each token by itself, so the rows that pad the batch may hold anything.
    """

    def __init__(self, device: GpuDevice, sample: ForwardContext, rows: int, adapter_slots: int = 0) -> None:
        def padded(values: Tensor, count: int = rows) -> Tensor:
            return values.new_zeros(count, *values.shape[1:])

        self._device, self.sample, self.rows, inputs = device, sample, rows, sample.inputs
        attention = {group: AttentionInputs(padded(own[0]), None, None) for group, own in inputs.attention.items()}
        angles = {rope: padded(own) for rope, own in inputs.angles.items()}
        adapters = inputs.adapters and AdapterRows(
            padded(inputs.adapters.slots), padded(inputs.adapters.tiles, most_tiles(rows, adapter_slots))
        )
        fixed = Inputs(padded(inputs.tokens), padded(inputs.positions), angles, attention, None, adapters)
        self._fixed = replace(sample, inputs=fixed, graph_break=self._break)
        # By layer: the shape of a row of its output, and the type.
        self._outputs: dict[Hashable, tuple[torch.Size, torch.dtype]] = {}

    def warm_up(self, forward: Forward) -> Tensor:
        count = self._take(self.sample)
        return forward(replace(self._fixed))[:count]

    def capture(self, forward: Forward) -> None:
        self._replay, self._hidden = self._device.capture(lambda: forward(replace(self._fixed)))

    def replay(self, step: ForwardContext) -> Tensor:
        count = self._take(step)
        self._replay()
        return self._hidden[:count]

    def _take(self, step: ForwardContext) -> int:
        self._step, self._count = step, len(step.inputs.tokens)
        for group, own in self._fixed.inputs.attention.items():
            own.slot_mapping.fill_(step.cache.padding_blocks[group] * step.cache.layout.block_size)
        if adapters := self._fixed.inputs.adapters:
            # A tile of an earlier step would add its adapter to rows of this one.
            adapters.tiles.zero_()
        for fixed, given in zip(_by_token(self._fixed.inputs), _by_token(step.inputs), strict=True):
            fixed[: len(given)].copy_(given)
        return self._count

    def _break(self, layer: Hashable, compute: BySequence, operands: Sequence[Tensor]) -> Tensor:
        if layer not in self._outputs:
            first, *_ = self._compute(compute, operands)
            self._outputs[layer] = first.shape[1:], first.dtype
        shape, dtype = self._outputs[layer]
        out = operands[0].new_empty((self.rows, *shape), dtype=dtype)
        self._device.break_graph(partial(self._fill, compute), out, *operands)
        return out

    def _fill(self, compute: BySequence, out: Tensor, *operands: Tensor) -> None:
        torch.cat(self._compute(compute, operands), out=out[: self._count])

    def _compute(self, compute: BySequence, operands: Sequence[Tensor]) -> list[Tensor]:
        return compute(self._step, *(operand[: self._count] for operand in operands))


def _by_token(inputs: Inputs) -> Iterator[Tensor]:
    yield from (inputs.tokens, inputs.positions, *inputs.angles.values(), *(inputs.adapters or ()))
    yield from (own.slot_mapping for own in inputs.attention.values())


def capture_graphs(wanted: Iterable[AnyGraph], forward: Forward, least: Callable[[int], int]) -> list[AnyGraph]:
    """From the smallest up, for graphs that come largest first. None at all if a replay differs on any rank."""
    graphs: list[AnyGraph] = []
    for graph in wanted:
        expected, is_right = graph.warm_up(forward), True
        try:
            graph.capture(forward)
            # A fault in the replay shows only when this waits for it.
            require_close(graph.replay(graph.sample), expected)
        except Mismatch as mismatch:
            logger.warning("Going on without a kind of CUDA graph, which is slower, because %s", mismatch)
            is_right = False
        except Exception as error:
            raise CaptureFailed(" ".join(str(error).split())[:400]) from error
        if not least(int(is_right)):
            return []
        graphs.insert(0, graph)
    return graphs
