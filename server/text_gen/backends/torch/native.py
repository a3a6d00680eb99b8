"""A native family as a model for the runner."""

from collections.abc import Callable

import torch

from text_gen.backends.base import ModelInfo
from text_gen.backends.torch import operations as operations  # Registers them.
from text_gen.backends.torch import selection
from text_gen.backends.torch.backend import TorchBackend
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.forward import ForwardContext
from text_gen.backends.torch.gpu import explaining_memory
from text_gen.backends.torch.ops import Rows, TorchOps
from text_gen.backends.torch.registry import Kernels, Shapes
from text_gen.backends.torch.weights import Weights
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.weights import find_all
from text_gen.options import GpuOptions


class NativeModel:
    can_capture = True

    def __init__(self, decoder: Decoder, weights: Weights, collectives: Collectives, info: ModelInfo) -> None:
        self._decoder, self._weights, self._collectives = decoder, weights, collectives
        self.info, self.dtype, self.cache_specs = info, weights.dtype, decoder.cache_specs()
        self.shapes = Shapes(info.vocab_size, find_all(Heads, decoder), weights)

    def hidden(self, context: ForwardContext, logits_indices: torch.Tensor | None) -> torch.Tensor:
        hidden = self._decoder.hidden(TorchOps(self._weights, context.kernels, self._collectives, context)).values
        return hidden if logits_indices is None else hidden.index_select(0, logits_indices)

    def logits(self, kernels: Kernels, hidden: torch.Tensor) -> torch.Tensor:
        return self._decoder.logits(TorchOps(self._weights, kernels, self._collectives), Rows(hidden)).values


def load_native(
    decoder: Decoder,
    fill: Callable[[Weights], None],
    dtype: str,
    device: Device,
    collectives: Collectives,
    options: GpuOptions,
) -> TorchBackend:
    device.bind()
    layers, target = find_all(Heads, decoder), getattr(torch, dtype)
    # First, so that an --attention that cannot be used is refused before the weights load.
    attention = selection.choose_attention(options.attention, layers, target, device, collectives)
    remedy = "Free the GPU, raise --num-shard, or choose a smaller model"
    with explaining_memory(device.where, "for the weights", remedy):
        fill(weights := Weights(decoder, target, device.where))
    info = ModelInfo.of(decoder, device.kind, decoder.quantization or dtype, can_verify_drafts=True)
    return TorchBackend(NativeModel(decoder, weights, collectives, info), attention, device, collectives, options)
