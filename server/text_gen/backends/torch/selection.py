"""Chooses the kernels. A library is used only if it imports, compiles and gives the right answer on this GPU."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import torch

from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.attention.flash import FlashAttention
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.reference import Kernels
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.weights import Weights
from text_gen.errors import Failure
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.weights import find_all
from text_gen.scratch import scratch_folder

logger = logging.getLogger(__name__)
Item = TypeVar("Item")

ATTENTIONS = ("flash", "triton", "sdpa")
_temporary_cache = cache(scratch_folder)


class Unsuited(Exception):
    """Nothing is broken, but the library is not for this GPU or model, or was never asked for."""


def choose_attention(
    requested: str, layers: list[Heads], self_tests: SelfTests, least: Callable[[int], int]
) -> Attention:
    """The same on all ranks, since the size of a block depends on it."""
    reason = ""
    for name in ATTENTIONS if requested == "auto" else (requested,):
        attention, level = None, logging.WARNING
        try:
            attention = _tried(
                make_attention(name, self_tests.device.specs, self_tests.dtype, layers), layers, self_tests
            )
            reason = "it cannot be used on another shard"
        except Unsuited as unsuited:
            reason, level = str(unsuited), logging.INFO
        except Exception as error:
            reason = _describe(error)
        if least(int(attention is not None)) and attention:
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
        raise Unsuited("flash-attn has no float32")
    if size := next((heads.head_dim for heads in layers if heads.head_dim > 256 or heads.head_dim % 8), None):
        raise Unsuited(f"flash-attn takes no heads of size {size}")
    if find_spec("flash_attn") is None:
        raise Unsuited("flash-attn is not installed")
    return FlashAttention()


def triton_kernels(specs: Specs) -> Kernels:
    _prepare_triton(specs)
    from text_gen.backends.torch.kernels import experts, quantized, rotary, rowwise, sampling

    return Kernels(
        rowwise.add_norm,
        rowwise.gate,
        rotary.rotate_and_cache,
        partial(experts.mix_experts, specs),
        sampling.exponential_noise,
        sampling.threshold,
        quantized.quantized_matmul,
    )


def choose_kernels(model: Decoder, weights: Weights, self_tests: SelfTests) -> Kernels:
    """Triton's for each operation that passes its self-tests at the model's shapes, and the reference for any other."""
    reference = Kernels()
    try:
        kernels = triton_kernels(self_tests.device.specs)
    except Exception as error:
        logger.warning("Using plain torch, which is slower, in place of Triton's kernels: %s", _describe(error))
        return reference
    failed: dict[str, str] = {}
    for name, arguments in _cases(model, weights):
        try:
            if name not in failed:
                getattr(self_tests, name)(kernels, *arguments)
        except Exception as error:
            failed[name] = _describe(error)
    for reason in dict.fromkeys(failed.values()):
        names = ", ".join(name for name in failed if failed[name] == reason)
        logger.warning("Using plain torch, which is slower, for %s: %s", names, reason)
    return replace(kernels, **{name: getattr(reference, name) for name in failed})


def _cases(model: Decoder, weights: Weights) -> Iterator[tuple[str, tuple[object, ...]]]:
    for norm in _one_of_each(weights.norms, lambda norm: (norm.width, norm.centered, norm.bias)):
        yield "add_norm", (weights.norms[norm],)
    gated = [matrix for matrix in weights.linears if matrix.gated and matrix.outputs]
    for case in dict.fromkeys((matrix.outputs // 2, matrix.activation) for matrix in gated):
        yield "gate", case
    for heads in _kinds_of_heads(find_all(Heads, model)):
        yield "rotate_and_cache", (heads,)
    for moe in _one_of_each(weights.experts, lambda moe: weights.experts[moe].up.shape):
        # Few rows an expert and many get different tiles.
        for tokens in (2, 32 * len(moe.experts) // moe.top_k + 1):
            yield "mix_experts", (weights.experts[moe], moe.top_k, tokens)
    grouped = {matrix for moe in weights.experts for pair in moe.experts for matrix in pair}
    linears = {
        (product.weight.shape, product.weight.bits, product.bias is None): (product.weight, product.bias)
        for matrix, product in weights.linears.items()
        if isinstance(product.weight, Quantized) and matrix.size and matrix not in grouped
    }
    for operands in linears.values():
        yield "quantized_matmul", operands
    yield "exponential_noise", (model.vocabulary.size,)
    yield "threshold", (model.vocabulary.size,)


def _tried(attention: Attention, layers: list[Heads], self_tests: SelfTests) -> Attention:
    for heads in _kinds_of_heads(layers):
        # The window has to hide some keys of these short sequences.
        narrow = replace(heads, window=heads.window and min(heads.window, 40))
        for counts in ([3, 5], [1, 1]):
            self_tests.attention(attention, narrow, counts, [attention.block_size + 45, 5])
    return attention


def _kinds_of_heads(layers: list[Heads]) -> Iterable[Heads]:
    present = [heads for heads in layers if heads.num_heads]
    return _one_of_each(
        present, lambda heads: (heads.num_heads, heads.num_kv_heads, heads.head_dim, heads.softcap, heads.window)
    )


def _one_of_each(items: Iterable[Item], kind: Callable[[Item], object]) -> Iterable[Item]:
    return {kind(item): item for item in items}.values()


def _require_ampere(specs: Specs) -> None:
    if specs.capability < (8, 0):
        raise Unsuited(f"it needs compute capability 8.0, and {specs.name} has {'.'.join(map(str, specs.capability))}")


def _prepare_triton(specs: Specs) -> None:
    """Triton compiles libraries into its cache and loads them from there."""
    _require_ampere(specs)
    # Its default changes between releases, and it warns of that.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))  # noqa: PTH111
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton/cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_usable = os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:
        is_usable = False
    if not is_usable and folder != _temporary_cache():
        logger.info("Triton cannot keep its kernels in %s, so every start compiles them; set TRITON_CACHE_DIR", folder)
        os.environ["TRITON_CACHE_DIR"] = str(_temporary_cache())


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())[-400:]
    return text if isinstance(error, Unsuited) else f"{type(error).__name__}: {text}"
