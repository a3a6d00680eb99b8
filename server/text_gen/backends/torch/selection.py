"""Chooses the kernels. A library is used only if it imports, compiles and gives the right answer on this GPU."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from text_gen.backends.torch import tuning
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.attention.libraries import installed, make_adapter
from text_gen.backends.torch.attention.reference import (
    LONG_LOOP_BATCHES,
    SELF_TEST_BATCHES,
    kind_of,
    kinds_of_heads,
    self_test,
    ways_to_attend,
)
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.attention.timing import typical_seconds
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device, GpuDevice, Specs
from text_gen.backends.torch.kernel_cache import kernel_cache
from text_gen.backends.torch.ops import cases_for_adapters
from text_gen.backends.torch.precompile import fault_in, is_alive, precompile
from text_gen.backends.torch.registry import REGISTRY, Cases, Kernels, Shapes
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.self_tests import Unsupported as Unsupported
from text_gen.errors import Failure
from text_gen.layers.ops import Heads

logger = logging.getLogger(__name__)

# Of those that are equally fast, the first is taken. The last is only for where no other works, having no graphs.
ATTENTIONS = ("triton", "flash3", "flash", "varlen", "sdpa")
# A library must be this much faster than one before it, so that noise seldom decides.
_MARGIN = 0.97
_LONGEST_NANOSECONDS = 1 << 40


def choose_attention(
    requested: str,
    layers: list[Heads],
    dtype: torch.dtype,
    device: Device,
    collectives: Collectives,
    int8_cache: bool = False,
) -> Attention:
    """The same on all ranks, since the size of a block depends on it."""
    if not isinstance(device, GpuDevice):
        return SdpaAttention()
    choice = _AttentionChoice(layers, dtype, device, collectives, int8_cache)
    if requested != "auto":
        if attention := choice.tested(requested):
            return attention
        remedy = "Leave it out, to get the best that works here"
        raise Failure(f"--attention {requested} cannot be used", choice.reason, remedy)
    if attention := choice.remembered() or choice.fastest() or choice.tested("sdpa"):
        return attention
    raise Failure("No attention works on this GPU", choice.reason, "Check that torch works there, or pass --device cpu")


class _AttentionChoice:
    """All ranks take each step together."""

    def __init__(
        self, layers: list[Heads], dtype: torch.dtype, device: GpuDevice, collectives: Collectives, int8_cache: bool
    ) -> None:
        self._layers, self._dtype, self._device, self._collectives = layers, dtype, device, collectives
        kinds = [(kind_of(heads), not heads.alibi_slopes) for heads in kinds_of_heads(layers)]
        self._int8_cache, self._key = int8_cache, (dtype, int8_cache, collectives.rank, kinds, installed())
        # Why the last that was tested cannot be used, and whether that is a fault.
        self.reason, self._level = "", logging.INFO

    def tested(self, name: str) -> Attention | None:
        attention, self._level = None, logging.WARNING
        try:
            attention = self._tested_here(name)
            self.reason = "it cannot be used on another shard"
        except Unsupported as unsuited:
            self.reason, self._level = str(unsuited), logging.INFO
        except Failure:
            raise
        except Exception as error:
            _require_alive(self._device, f"{name} attention", error)
            self.reason = _describe(error)
        return attention if self._collectives.least(int(attention is not None)) else None

    def remembered(self) -> Attention | None:
        name = tuning.recall(self._device.specs, ("attention", self._key)) if self._device.specs.can_time else ""
        index = ATTENTIONS.index(name) if name in ATTENTIONS else len(ATTENTIONS)
        least, most = self._collectives.least(index), self._most(index, len(ATTENTIONS))
        return self.tested(name) if least == most < len(ATTENTIONS) else None

    def fastest(self) -> Attention | None:
        usable: dict[str, Attention] = {}
        for name in ATTENTIONS[:-1]:
            if not (attention := self.tested(name)):
                logger.log(self._level, "Not using %s attention: %s", name, self.reason)
            elif self._device.specs.can_time:
                usable[name] = attention
            else:
                return attention
        best, least = next(iter(usable.values()), None), _LONGEST_NANOSECONDS
        for name, attention in usable.items() if len(usable) > 1 else ():
            # A step takes as long as its slowest rank.
            nanoseconds = self._most(self._nanoseconds(attention), _LONGEST_NANOSECONDS)
            logger.info("A typical call of %s attention takes %.0f microseconds", name, nanoseconds / 1e3)
            if nanoseconds < least * _MARGIN:
                best, least = attention, nanoseconds
        # Triton may only lack a compiler, and the next start must notice when it has one.
        if best and "triton" in usable:
            tuning.remember(self._device.specs, ("attention", self._key), best.name)
        return best

    def _tested_here(self, name: str) -> Attention:
        attention = make_attention(name, self._device.specs, self._dtype, self._layers, self._int8_cache)
        jobs = self._self_tests(attention, SELF_TEST_BATCHES, window=40)
        if name == "triton":
            precompile(self._device, self._key, jobs)
            if self._device.specs.processors > 1:
                # Split among all processors, keys are too few for a program to reuse its shared memory. This comes
                # last, so that it gets the tiles that were tuned for the whole GPU.
                alone = make_attention(name, self._device.specs._replace(processors=1), self._dtype, self._layers)
                jobs += self._self_tests(alone, LONG_LOOP_BATCHES, window=600)
        for job in jobs:
            job()
        return attention

    def _self_tests(
        self, attention: Attention, batches: Sequence[tuple[list[int], list[int]]], window: int
    ) -> list[Callable[[], None]]:
        """Longer windows are cut to `window`, which hides some keys of these short sequences."""
        layers = [replace(own, window=own.window and min(own.window, window)) for own in kinds_of_heads(self._layers)]
        return [
            partial(self_test, SelfTests(self._device, self._dtype), attention, heads, *batch, self._int8_cache, causal)
            for heads in layers
            for batch in batches
            for causal in ways_to_attend(heads, batch[0])
        ]

    def _nanoseconds(self, attention: Attention) -> int:
        try:
            return int(1e9 * typical_seconds(attention, self._layers, self._dtype, self._device.where))
        except Exception as error:
            _require_alive(self._device, f"{attention.name} attention", error)
            logger.warning("Cannot time %s attention: %s", attention.name, _describe(error))
            return _LONGEST_NANOSECONDS

    def _most(self, value: int, limit: int) -> int:
        return limit - self._collectives.least(limit - value)


def make_attention(
    name: str, specs: Specs, dtype: torch.dtype, layers: list[Heads], int8_cache: bool = False
) -> Attention:
    if name == "sdpa":
        return SdpaAttention()
    if name == "triton":
        _prepare_triton(specs)
        from text_gen.backends.torch.kernels.tiled_attention import TritonAttention

        return TritonAttention(specs)
    _require_ampere(specs)
    return make_adapter(name, specs, dtype, layers, int8_cache)


def triton_kernels(specs: Specs) -> Kernels:
    _prepare_triton(specs)
    kernels = Kernels()
    for reference, registration in REGISTRY.items():
        kernel = getattr(import_module(f"{__package__}.kernels.{registration.module}"), reference.__name__)
        kernels.replacements[reference] = partial(kernel, specs) if registration.takes_specs else kernel
    return kernels


def choose_kernels(shapes: Shapes, dtype: torch.dtype, device: Device) -> Kernels:
    """Triton's for each kernel that passes its self-test at the model's shapes, and the reference for any other."""
    if not isinstance(device, GpuDevice):
        return Kernels()
    try:
        kernels = triton_kernels(device.specs)
    except Exception as error:
        logger.warning("Using plain torch, which is slower, in place of Triton's kernels: %s", _describe(error))
        return Kernels()
    cases = {reference: REGISTRY[reference].cases(shapes) for reference in kernels.replacements}
    _drop_what_fails(kernels, cases, _outline(shapes), dtype, device)
    return kernels


def choose_for_adapters(kernels: Kernels, shapes: Shapes, dtype: torch.dtype, device: Device) -> None:
    """Of the `kernels` that were chosen, drops any that fails at what only a step with adapters asks of it."""
    if isinstance(device, GpuDevice) and kernels.replacements and shapes.adapters:
        cases = {own: cases for own, cases in cases_for_adapters(shapes).items() if own in kernels.replacements}
        _drop_what_fails(kernels, cases, (_outline(shapes), shapes.adapters.rank), dtype, device)


def _drop_what_fails(
    kernels: Kernels, cases: dict[Callable[..., Any], Cases], key: object, dtype: torch.dtype, device: GpuDevice
) -> None:
    jobs: dict[Callable[..., Any], list[Callable[[], None]]] = {
        reference: [partial(kernels.test, reference, SelfTests(device, dtype), *case) for case in own]
        for reference, own in cases.items()
    }
    failed = defaultdict(list)
    precompile(device, (dtype, key), [job for own in jobs.values() for job in own])
    for reference, own in jobs.items():
        try:
            for job in own:
                job()
        except Exception as error:
            _require_alive(device, f"Triton's {reference.__name__}", error)
            failed[_describe(error)].append(reference.__name__)
            del kernels.replacements[reference]
    for reason, names in failed.items():
        logger.warning("Using plain torch, which is slower, for %s: %s", ", ".join(names), reason)


def _outline(shapes: Shapes) -> object:
    """Enough to tell most models apart that need other kernels."""
    linears = shapes.weights.linears if shapes.weights else {}
    matrices = sorted({repr((own.inputs, own.outputs, own.form)) for own in linears})
    return shapes.vocab_size, shapes.int8_cache, [kind_of(heads) for heads in kinds_of_heads(shapes.layers)], matrices


def _require_alive(device: GpuDevice, kernel: str, error: Exception) -> None:
    """After an illegal address every call to CUDA fails, so there is no falling back, and others would be blamed."""
    if not is_alive(device):
        raise fault_in(kernel, error) from error


def _require_ampere(specs: Specs) -> None:
    if specs.capability < (8, 0):
        raise Unsupported(
            f"it needs compute capability 8.0, and {specs.name} has {'.'.join(map(str, specs.capability))}"
        )


def _prepare_triton(specs: Specs) -> None:
    _require_ampere(specs)
    if os.environ.get("TEXT_GEN_TRITON") == "0":
        raise Unsupported("TEXT_GEN_TRITON is 0")
    # Its default changes between releases, and it warns of that.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    kernel_cache()


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())[-400:]
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"
