"""A transformers model with our paged attention plugged in, so that a ragged batch runs as one long row."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers

from text_gen.backends.base import Batch
from text_gen.backends.eager.attention import PagedCache, block_bytes
from text_gen.backends.eager.device import BLOCK_SIZE, OnDevice, RankDevice
from text_gen.backends.fallback import traits
from text_gen.backends.fallback.gpu_attention import GpuAttention, GpuCache
from text_gen.backends.torch.device import Device
from text_gen.layers.ops import Heads
from text_gen.sampling.types import Ids

_ATTENTION = "text_gen_paged"
# Each of these changes the result in a way that our attention does not follow.
_UNKNOWN_ARGUMENTS = ("s_aux", "sinks", "head_mask", "position_bias", "alibi")


class Unfit(Exception):
    """The model's attention cannot be replaced, for the reason given."""


@dataclass
class _Pass:
    """Reaches each attention layer as a keyword argument. A layer gets its cache when it is first seen."""

    batch: Batch
    blocks: int
    caches: dict[torch.nn.Module, tuple[Heads, PagedCache | GpuCache]]
    calls: Counter[torch.nn.Module] = field(default_factory=Counter)


def _attend(
    module: torch.nn.Module,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    text_gen_pass: _Pass | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    if text_gen_pass is None:
        raise Unfit("it does not pass arguments on to its attention")
    if module not in text_gen_pass.caches:
        if mask is not None or any(arguments.get(name) is not None for name in _UNKNOWN_ARGUMENTS):
            raise Unfit("its attention has a mask or a bias of its own")
        if "sliding_window" not in arguments and getattr(getattr(module, "config", None), "sliding_window", None):
            raise Unfit("it keeps its sliding window in a mask")
        if values.shape != keys.shape:
            raise Unfit("its keys and values differ in size")
        size, window, softcap = keys.shape[-1], arguments.get("sliding_window"), arguments.get("softcap")
        scale = arguments.get("scaling") or size**-0.5
        heads = Heads(queries.shape[1], keys.shape[1], size, scale, window=window, softcap=softcap)
        text_gen_pass.caches[module] = (
            heads,
            PagedCache(heads, text_gen_pass.blocks, BLOCK_SIZE, keys.dtype, keys.device),
        )
    text_gen_pass.calls[module] += 1
    _, cache = text_gen_pass.caches[module]
    by_token = (tensor[0].transpose(0, 1) for tensor in (queries, keys, values))
    return cache.attend(text_gen_pass.batch, *by_token).contiguous()[None], None


transformers.AttentionInterface.register(_ATTENTION, _attend)


def _probe_prompt(model: Any) -> Ids:
    return (np.arange(12, dtype=np.uint32) * 7 + 5) % len(model.get_input_embeddings().weight)


@torch.no_grad()
def probe_logits(model: Any) -> torch.Tensor:
    """From the model's own attention."""
    tokens = torch.tensor([_probe_prompt(model).tolist()], device=model.device)
    logits: torch.Tensor = model(tokens, use_cache=False).logits[0]
    return logits.float().cpu()


class PagedBackend(OnDevice):
    def __init__(self, model: Any, device: RankDevice) -> None:
        """Raises `Unfit` unless a probe shows that the model gives the same answer this way."""
        super().__init__(device)
        self._model = model
        self._on_gpu: GpuAttention | None = None
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.info = traits.model_info(model, paged=True)
        try:
            model.set_attn_implementation("eager")
            expected = probe_logits(model)
            model.set_attn_implementation(_ATTENTION)
            self.check_against(expected)
        except Unfit:
            raise
        except Exception as error:
            raise Unfit(f"a probe ended in {type(error).__name__}: {error}") from error
        self._layers = {module: heads for module, (heads, _) in self._caches.items()}

    @property
    def block_bytes(self) -> int:
        return sum(block_bytes(heads, self.info.block_size, self._model.dtype) for heads in self._layers.values())

    def use_gpu_attention(self, device: Device, requested: str, least: Callable[[int], int]) -> None:
        self._on_gpu = GpuAttention(list(self._layers.values()), self._model.dtype, device, requested, least)
        self.info = replace(self.info, block_size=self._on_gpu.block_size)

    def allocate(self, blocks: int) -> None:
        self._blocks = blocks
        self._caches: dict[torch.nn.Module, tuple[Heads, PagedCache | GpuCache]] = {}
        if self._on_gpu:
            caches = zip(self._layers.items(), self._on_gpu.allocate(blocks), strict=True)
            self._caches = {module: (heads, cache) for (module, heads), cache in caches}

    @torch.no_grad()
    def forward(self, batch: Batch) -> torch.Tensor:
        tokens, positions, logits_indices = (
            torch.from_numpy(column.astype(np.int64)).to(self.device.where)
            for column in (batch.tokens, batch.positions, batch.logits_indices)
        )
        one_pass = _Pass(batch, self._blocks, self._caches)
        arguments = {"position_ids": positions[None], "use_cache": False, "text_gen_pass": one_pass}
        if self._keeps_logits:
            logits: torch.Tensor = self._model(tokens[None], **arguments, logits_to_keep=logits_indices).logits[0]
        else:
            logits = self._model(tokens[None], **arguments).logits[0, logits_indices]
        if list(one_pass.calls.values()) != [1] * traits.text_config(self._model).num_hidden_layers:
            raise Unfit("not every layer calls the replaced attention once")
        return logits

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        # The model's own head has run, with whatever it does to the logits.
        return hidden

    def check_against(self, expected: torch.Tensor) -> None:
        """Raises `Unfit` unless the probe prompt gets the `expected` logits, in two chunks and beside other tokens."""
        tokens = _probe_prompt(self._model)
        self.allocate(2)
        self.forward(Batch.of_prompt(tokens[:7], BLOCK_SIZE))
        slots, starts, counts = np.array([[1, 0], [0, 7], [4, 5]], np.uint32)
        positions = np.r_[0:4, 7:12].astype(np.uint32)
        mixed = replace(
            Batch.of_prompt(np.r_[tokens[:7:-1], tokens[7:]], BLOCK_SIZE),
            slots=slots,
            starts=starts,
            counts=counts,
            positions=positions,
            block_tables=np.array([[0], [1]], np.uint32),
        )
        error = (self.forward(mixed)[4:].float().cpu() - expected[7:]).norm() / expected[7:].norm()
        if not error <= max(1e-4, 4 * torch.finfo(self._model.dtype).eps):
            raise Unfit("its answer changes")
