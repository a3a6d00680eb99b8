"""A causal depthwise convolution."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from text_gen.backends.torch.ops import ACTIVATIONS, TorchOps, compute
from text_gen.backends.torch.recurrent import compare_recurrent, run_recurrent
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.spans import Spans
from text_gen.layers.ops import Convolution
from text_gen.layers.weights import Activation


@compute.register
def _convolve(convolution: Convolution, ops: TorchOps, x: Tensor) -> Tensor:
    assert ops.context
    own = ops.weights.linears[convolution.filters]
    assert isinstance(own.weight, Tensor)
    kernel = partial(ops.kernels[convolve], own.weight, own.bias, convolution.filters.activation)
    return run_recurrent(ops.context, convolution.cache, kernel, kernel, x, x)


def _test(tests: SelfTests, kernel: Callable[..., None], convolution: Convolution) -> None:
    filters = convolution.filters
    bias = tests.values(filters.outputs) if filters.has_bias else None
    weights = tests.values(filters.outputs, filters.inputs), bias, filters.activation
    kernels = [partial(own, *weights) for own in (kernel, convolve)]
    for counts in ((1, 1), (2, 43)):
        x = tests.values(sum(counts), filters.outputs)
        compare_recurrent(tests, kernels, counts, convolution.cache.values, x, x)


def _cases(shapes: Shapes) -> Cases:
    layers = [own for own in shapes.operations if isinstance(own, Convolution) and own.filters.size]
    return [(own,) for own in one_of_each(layers, lambda own: (own.filters.outputs, own.filters.inputs))]


@has_triton_kernel("convolution", _test, _cases)
def convolve(
    taps: Tensor, bias: Tensor | None, activation: Activation, spans: Spans, states: Tensor, out: Tensor, x: Tensor
) -> None:
    """`taps` has a row for each channel. A state has a row for each earlier position, oldest first."""
    channels, history = taps.shape[0], taps.shape[1] - 1
    # Spans are padded to the longest, which would multiply the memory that a long one takes.
    for own in spans.each() if spans.longest > 32 else [spans]:
        offsets = torch.arange(own.longest, device=x.device)
        tokens = own.starts[:, None] + offsets
        earlier = own.read(states).view(len(own), history, channels)
        inputs = torch.cat([earlier, x[tokens.clamp(max=len(x) - 1)].float()], dim=1)
        total = inputs[:, : own.longest] * taps[:, 0]
        for tap in range(1, history + 1):
            total += inputs[:, tap : tap + own.longest] * taps[:, tap]
        total = ACTIVATIONS[activation](total if bias is None else total + bias)
        out[tokens.masked_fill(offsets >= own.counts[:, None], len(x))] = total.to(out.dtype)
        kept = own.counts[:, None] + torch.arange(history, device=x.device)
        own.write(states, inputs.gather(1, kept[:, :, None].expand(-1, -1, channels)))
