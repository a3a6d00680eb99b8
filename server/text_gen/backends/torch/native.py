"""A native family as a model for the runner."""

import logging
import time
from collections.abc import Callable

import torch

from text_gen.backends.base import BatchLimits, ModelInfo
from text_gen.backends.draft import DraftModel
from text_gen.backends.torch import operations as operations  # Registers them.
from text_gen.backends.torch import selection
from text_gen.backends.torch.adapter_layout import SlotLayout
from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.adapter_slots import AdapterSlots
from text_gen.backends.torch.backend import TorchBackend
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.draft import Draft, HiddenStates
from text_gen.backends.torch.forward import ForwardContext
from text_gen.backends.torch.gpu import explaining_memory
from text_gen.backends.torch.ops import Adapters, Rows, TorchOps
from text_gen.backends.torch.registry import Kernels, Shapes
from text_gen.backends.torch.weights import Weights
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.weights import find_all
from text_gen.options import GpuOptions
from text_gen.units import size

logger = logging.getLogger(__name__)


class NativeModel:
    can_capture = True
    _adapters: AdapterSlots | None = None

    def __init__(self, decoder: Decoder, weights: Weights, collectives: Collectives, info: ModelInfo) -> None:
        self._decoder, self._weights, self._collectives = decoder, weights, collectives
        self.info, self.dtype, self.cache_specs = info, weights.dtype, decoder.cache_specs()
        self.shapes = Shapes(info.vocab_size, find_all(Heads, decoder), weights)

    def prepare(self, limits: BatchLimits, device: Device) -> AdapterSlots | None:
        if count := limits.adapter_slots:
            total = size(count * SlotLayout.of(self._decoder).nbytes(limits.max_lora_rank, self.dtype.itemsize))
            with explaining_memory(device.where, f"for {total} of adapters", "Lower --max-loras or --max-lora-rank"):
                self._adapters = AdapterSlots(self._decoder, count, limits.max_lora_rank, self.dtype, device)
            logger.info("Keeping %s for adapters: %d of up to rank %d", total, count, limits.max_lora_rank)
        return self._adapters

    def hidden(self, context: ForwardContext, logits_indices: torch.Tensor | None) -> torch.Tensor:
        hidden = self._hidden(self._ops(context.kernels, context, context.inputs.adapters))
        return hidden if logits_indices is None else hidden.index_select(0, logits_indices)

    def logits(self, kernels: Kernels, hidden: torch.Tensor, adapters: AdapterRows | None = None) -> torch.Tensor:
        return self._decoder.logits(self._ops(kernels, None, adapters), Rows(hidden)).values

    def _ops(self, kernels: Kernels, context: ForwardContext | None, rows: AdapterRows | None) -> TorchOps:
        adapters = Adapters(self._adapters, rows) if self._adapters and rows else None
        return TorchOps(self._weights, kernels, self._collectives, context, adapters)

    def _hidden(self, ops: TorchOps) -> torch.Tensor:
        return self._decoder.hidden(ops).values


class _WithMtpHead(NativeModel):
    """Leaves every token's hidden state for the head."""

    output: HiddenStates

    def _hidden(self, ops: TorchOps) -> torch.Tensor:
        self.output.put(hidden := super()._hidden(ops))
        return hidden


class _MtpHead(NativeModel):
    input: HiddenStates

    def _hidden(self, ops: TorchOps) -> torch.Tensor:
        assert ops.context
        return self._decoder.hidden_after_next(ops, Rows(self.input.get(len(ops.context.inputs.tokens)))).values


def load_native(
    decoder: Decoder,
    fill: Callable[[Weights], None],
    dtype: str,
    device: Device,
    collectives: Collectives,
    options: GpuOptions,
    draft: DraftModel | None = None,
    max_drafts: int = 0,
    *,
    int8_cache: bool = False,
    reserved_bytes: int = 0,
) -> TorchBackend:
    device.bind()
    layers, target = find_all(Heads, (decoder, draft and draft.decoder)), getattr(torch, dtype)
    # First, so that an --attention that cannot be used is refused before the weights load.
    attention = selection.choose_attention(options.attention, layers, target, device, collectives, int8_cache)
    remedy, began = "Free the GPU, raise --num-shard, or choose a smaller model", time.monotonic()
    with explaining_memory(device.where, "for the weights", remedy):
        fill(weights := Weights(decoder, target, device.where))
        if draft:
            (draft_weights := Weights(draft.decoder, target, device.where)).load(draft.loader)
    logger.info("Read the weights in %.1f s", time.monotonic() - began)
    name = decoder.quantization or dtype
    info = ModelInfo.of(decoder, device.kind, name, can_verify_drafts=True, has_draft_model=bool(draft))
    model, source = NativeModel(decoder, weights, collectives, info), None
    if draft:
        small = NativeModel(draft.decoder, draft_weights, collectives, info)
        source = Draft(small, find_all(Rope, draft.decoder), small.cache_specs)
    elif decoder.mtp:
        model, head = _WithMtpHead(decoder, weights, collectives, info), _MtpHead(decoder, weights, collectives, info)
        width = decoder.vocabulary.head.inputs
        model.output, head.input = (HiddenStates(width, target, device.where) for _ in range(2))
        source = Draft(head, find_all(Rope, decoder.mtp), [], (model.output, head.input))
    return TorchBackend(model, attention, device, collectives, options, source, max_drafts, int8_cache, reserved_bytes)
