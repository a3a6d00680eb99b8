"""A transformers model for the runner: with paged attention plugged in, a ragged batch runs as one long row."""

import inspect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers

from text_gen.backends.base import Batch, BatchLimits
from text_gen.backends.fallback import traits
from text_gen.backends.fallback.splitting import Cut
from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.cache import PagedCache
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.forward import ForwardContext
from text_gen.backends.torch.inputs import InputBuilder
from text_gen.backends.torch.registry import Kernels, Shapes
from text_gen.layers.cache import CacheFormat, CacheLayout, CacheSpec
from text_gen.layers.ops import Heads
from text_gen.sampling.types import Ids

_ATTENTION = "text_gen_paged"
# Each of these changes the result in a way that our attention does not follow.
_UNKNOWN_ARGUMENTS = ("s_aux", "sinks", "head_mask", "position_bias", "alibi")


class Unfit(Exception):
    """The model's attention cannot be replaced, for the reason given."""


@dataclass
class _Pass:
    """Reaches each attention layer as a keyword argument."""

    layers: dict[torch.nn.Module, Heads]
    # None in the first pass, which only finds the layers.
    context: ForwardContext | None
    calls: Counter[torch.nn.Module] = field(default_factory=Counter)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    text_gen_pass: _Pass | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Some models pass these by transformers' names for them."""
    queries, keys, values, mask = query, key, value, attention_mask
    if text_gen_pass is None:
        raise Unfit("it does not pass arguments on to its attention")
    text_gen_pass.calls[module] += 1
    if context := text_gen_pass.context:
        heads, dtype = text_gen_pass.layers[module], context.cache.dtype
        by_token = (tensor[0].transpose(0, 1).to(dtype).contiguous() for tensor in (queries, keys, values))
        return context.attend(heads, *by_token).to(queries.dtype).contiguous()[None], None
    if mask is not None or any(arguments.get(name) is not None for name in _UNKNOWN_ARGUMENTS):
        raise Unfit("its attention has a mask or a bias of its own")
    if "sliding_window" not in arguments and getattr(getattr(module, "config", None), "sliding_window", None):
        raise Unfit("it keeps its sliding window in a mask")
    if values.shape != keys.shape:
        raise Unfit("its keys and values differ in size")
    size, window, softcap = keys.shape[-1], arguments.get("sliding_window"), arguments.get("softcap")
    scale = arguments.get("scaling") or size**-0.5
    # Which projection makes the keys is not known, so any bias counts.
    has_bias = any(name.endswith(".bias") for name, _ in module.named_parameters())
    text_gen_pass.layers[module] = Heads(
        queries.shape[1], keys.shape[1], size, scale, window=window, softcap=softcap, has_key_bias=has_bias
    )
    return queries.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_ATTENTION, _attend)


def _probe_prompt(model: Any) -> Ids:
    return (np.arange(12, dtype=np.uint32) * 7 + 5) % len(model.get_input_embeddings().weight)


@torch.no_grad()
def probe_logits(model: Any) -> torch.Tensor:
    """From the model's own attention."""
    tokens = torch.tensor([_probe_prompt(model).tolist()], device=model.device)
    logits: torch.Tensor = model(input_ids=tokens, use_cache=False).logits[0]
    return logits.float().cpu()


def find_layers(model: Any) -> dict[torch.nn.Module, Heads]:
    """Replaces the attention, and raises `Unfit` if what that is given rules ours out. It needs no weights' values."""
    model.set_attn_implementation(_ATTENTION)
    one_pass, positions = _Pass({}, None), torch.arange(2, device=model.device)
    _forward(model, one_pass, positions, positions)
    return one_pass.layers


@torch.no_grad()
def _forward(model: Any, one_pass: _Pass, tokens: torch.Tensor, positions: torch.Tensor, **more: Any) -> torch.Tensor:
    output = model(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, text_gen_pass=one_pass, **more
    )
    if list(one_pass.calls.values()) != [1] * traits.text_config(model).num_hidden_layers:
        raise Unfit("not every layer calls the replaced attention once")
    logits: torch.Tensor = output.logits[0]
    return logits


class PagedModel:
    # transformers' code may wait for the device, or branch on its values.
    can_capture = False

    def __init__(self, model: Any, device: Device, cuts: Sequence[Cut] = ()) -> None:
        """Raises `Unfit` unless a probe shows that the model gives the same answer this way."""
        self._model, self._device = model, device
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.info, self.dtype = traits.model_info(model, paged=True), model.dtype
        try:
            model.set_attn_implementation("eager")
            expected = probe_logits(model)
            self._layers = find_layers(model)
            for cut in cuts:
                if cut.module in self._layers:
                    self._layers[cut.module] = replace(self._layers[cut.module], total_kv_heads=cut.total_kv_heads)
            self.shapes = Shapes(self.info.vocab_size, list(self._layers.values()))
            self.cache_specs: list[CacheSpec] = [heads.cache for heads in self._layers.values()]
            self.check_against(expected)
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(f"a probe ended in {type(error).__name__}: {error}") from error

    def prepare(self, limits: BatchLimits, device: Device) -> None:
        traits.require_plain_text(limits)

    def hidden(self, context: ForwardContext, logits_indices: torch.Tensor | None) -> torch.Tensor:
        """These are the logits already, since the model's own head may do anything to them."""
        arguments = self._model, _Pass(self._layers, context), context.inputs.tokens, context.inputs.positions
        if logits_indices is None:
            return _forward(*arguments)
        if self._keeps_logits:
            return _forward(*arguments, logits_to_keep=logits_indices)
        return _forward(*arguments)[logits_indices]

    def logits(self, kernels: Kernels, hidden: torch.Tensor, adapters: AdapterRows | None = None) -> torch.Tensor:
        return traits.fit_logits(hidden, self.info.vocab_size)

    def check_against(self, expected: torch.Tensor) -> None:
        """Raises `Unfit` unless the probe prompt gets the `expected` logits, in two chunks and beside other tokens."""
        tokens, attention = _probe_prompt(self._model), SdpaAttention()
        layout = CacheLayout.of(self.cache_specs, CacheFormat(attention.block_size, self.dtype.itemsize))
        groups = len(layout.groups)
        cache = PagedCache(layout, [2 * groups], self.shapes.layers, self.dtype, self._device)
        builder = InputBuilder((), cache, self._device.zeros(16, torch.int64))

        def run(batch: Batch) -> torch.Tensor:
            return self.hidden(ForwardContext(Kernels(), attention, cache, builder.send(self._device, batch)), None)

        run(Batch.of_prompt(tokens[:7], attention.block_size, groups))
        slots, starts, counts = np.array([[1, 0], [0, 7], [4, 5]], np.uint32)
        mixed = replace(
            Batch.of_prompt(np.r_[tokens[:7:-1], tokens[7:]], attention.block_size),
            slots=slots,
            starts=starts,
            counts=counts,
            positions=np.r_[0:4, 7:12].astype(np.uint32),
            block_tables=np.arange(2 * groups, dtype=np.uint32).reshape(2, groups, 1),
        )
        if not traits.agree(run(mixed)[4:], expected[7:], self.dtype):
            raise Unfit("its answer changes")
