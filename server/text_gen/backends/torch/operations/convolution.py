"""A causal depthwise convolution."""

import torch
from torch import Tensor

from text_gen.backends.torch.ops import ACTIVATIONS, TorchOps, compute
from text_gen.layers.ops import Convolution


@compute.register
def _convolve(convolution: Convolution, ops: TorchOps, x: Tensor) -> Tensor:
    assert ops.context
    filters, own = convolution.filters, ops.weights.linears[convolution.filters]
    inputs = ops.context.recent_inputs(convolution.cache, x, filters.inputs - 1)
    out = (inputs * own.weight.to(torch.float32).T).sum(1)
    return ACTIVATIONS[filters.activation](out if own.bias is None else out + own.bias).to(x.dtype)
