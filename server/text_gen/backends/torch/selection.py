"""Chooses the kernels. A library is used only if it imports, compiles and gives the right answer on this GPU."""

import logging
import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.attention.flash import FlashAttention
from text_gen.backends.torch.attention.reference import kinds_of_heads, self_test
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device, GpuDevice, Specs
from text_gen.backends.torch.kernel_cache import kernel_cache
from text_gen.backends.torch.registry import REGISTRY, Kernels, Shapes
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.errors import Failure
from text_gen.layers.ops import Heads

logger = logging.getLogger(__name__)

ATTENTIONS = ("flash", "triton", "sdpa")


class Unsupported(Exception):
    """Nothing is broken, but the library is not for this GPU or model, or was never asked for."""


def choose_attention(
    requested: str, layers: list[Heads], dtype: torch.dtype, device: Device, collectives: Collectives
) -> Attention:
    """The same on all ranks, since the size of a block depends on it."""
    if not isinstance(device, GpuDevice):
        return SdpaAttention()
    reason = ""
    for name in ATTENTIONS if requested == "auto" else (requested,):
        attention, level = None, logging.WARNING
        try:
            attention = _tested(make_attention(name, device.specs, dtype, layers), layers, SelfTests(device, dtype))
            reason = "it cannot be used on another shard"
        except Unsupported as unsuited:
            reason, level = str(unsuited), logging.INFO
        except Exception as error:
            reason = _describe(error)
        if collectives.least(int(attention is not None)) and attention:
            return attention
        if requested == "auto":
            logger.log(level, "Not using %s attention: %s", name, reason)
    if requested == "auto":
        raise Failure("No attention works on this GPU", reason, "Check that torch works there, or pass --device cpu")
    raise Failure(f"--attention {requested} cannot be used", reason, "Leave it out, to get the best that works here")


def make_attention(name: str, specs: Specs, dtype: torch.dtype, layers: list[Heads]) -> Attention:
    if name == "sdpa":
        return SdpaAttention()
    if name == "triton":
        _prepare_triton(specs)
        from text_gen.backends.torch.kernels.attention import TritonAttention

        return TritonAttention(specs)
    _require_ampere(specs)
    if dtype == torch.float32:
        raise Unsupported("flash-attn has no float32")
    if size := next((heads.head_dim for heads in layers if heads.head_dim > 256 or heads.head_dim % 8), None):
        raise Unsupported(f"flash-attn takes no heads of size {size}")
    if any(heads.sinks for heads in layers):
        raise Unsupported("flash-attn 2 has no attention sinks")
    if find_spec("flash_attn") is None:
        raise Unsupported("flash-attn is not installed")
    return FlashAttention()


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
    tests, failed = SelfTests(device, dtype), defaultdict(list)
    for reference in list(kernels.replacements):
        try:
            for case in REGISTRY[reference].cases(shapes):
                kernels.test(reference, tests, *case)
        except Exception as error:
            failed[_describe(error)].append(reference.__name__)
            del kernels.replacements[reference]
    for reason, names in failed.items():
        logger.warning("Using plain torch, which is slower, for %s: %s", ", ".join(names), reason)
    return kernels


def _tested(attention: Attention, layers: list[Heads], tests: SelfTests) -> Attention:
    for heads in kinds_of_heads(layers):
        # The window has to hide some keys of these short sequences.
        narrow = replace(heads, window=heads.window and min(heads.window, 40))
        for counts in ([3, 5], [1, 1]):
            self_test(tests, attention, narrow, counts, [attention.block_size + 45, 5])
    return attention


def _require_ampere(specs: Specs) -> None:
    if specs.capability < (8, 0):
        raise Unsupported(
            f"it needs compute capability 8.0, and {specs.name} has {'.'.join(map(str, specs.capability))}"
        )


def _prepare_triton(specs: Specs) -> None:
    _require_ampere(specs)
    # Its default changes between releases, and it warns of that.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    kernel_cache()


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())[-400:]
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"
