"""Every registered kernel, each attention and the sampler against its reference, at the shapes of real models.

The cases are the registry's own, and each runs with every candidate that autotuning could choose.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, get_args

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.checking import Job, Record, check, choosing, run_jobs
from benchmarks.gpu.products import random_matrix
from benchmarks.gpu.published import PUBLISHED
from benchmarks.gpu.shape import TINY
from benchmarks.gpu.stored import FORMS, quantized
from text_gen import models
from text_gen.backends.loading import Loader
from text_gen.backends.torch import operations as operations  # Registers them.
from text_gen.backends.torch import selection
from text_gen.backends.torch.adapter_slots import AdapterSlots
from text_gen.backends.torch.attention.reference import kinds_of_heads, self_test, ways_to_attend
from text_gen.backends.torch.device import Device, GpuDevice
from text_gen.backends.torch.ops import matmul
from text_gen.backends.torch.profiling import DEMANDING
from text_gen.backends.torch.registry import REGISTRY, Kernels, Shapes
from text_gen.backends.torch.sampler.sampler import SynchronousSampler
from text_gen.backends.torch.self_tests import Mismatch, SelfTests, require_close
from text_gen.backends.torch.weights import LinearWeights, Weights
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all
from text_gen.options import Quantize
from text_gen.sampling.types import SampleRequest, SamplingParams, Tokenization

# Counts and lengths: a long chunk beside short ones, a short chunk after a long prefix, and decodes.
_BATCHES = ([700, 2, 3], [2100, 1025, 3]), ([16], [9000]), ([1, 1, 1], [9000, 1025, 1]), ([1] * 70, range(1, 700, 10))
_MAX_LORA_RANK = 64
_TINY_BATCHES = ([3, 2], [9, 2]), ([1, 1], [9, 1])


class Subject(NamedTuple):
    name: str
    fields: dict[str, Any]
    dtype: str = "bfloat16"
    quantize: str | None = None

    @property
    def title(self) -> str:
        return f"{self.name} in {self.dtype}{f' and {self.quantize}' * bool(self.quantize)}"

    def describe(self) -> Decoder:
        model = models.describe(Config(Path("config.json"), self.fields), Rank())
        return quantized(model, self.quantize) if self.quantize else model


def _cut(name: str, dtype: str = "bfloat16", quantize: str | None = None, **changes: object) -> Subject:
    """To what loads in a second or two."""
    small = {"num_hidden_layers": 1, "vocab_size": 4096, "tie_word_embeddings": True}
    return Subject(name, PUBLISHED[name] | small | changes, dtype, quantize)


SUBJECTS = (
    _cut("llama-3-8b", vocab_size=128256),
    _cut("qwen3-30b"),
    _cut("llama-3-8b", "float16", "int4"),
    _cut("deepseek-v3", first_k_dense_replace=0, n_routed_experts=16, moe_intermediate_size=256),
    _cut("qwen3.5-4b", num_hidden_layers=2),
    _cut("gemma-2-9b", num_hidden_layers=2),
    _cut("gemma-3-12b", num_hidden_layers=2),
    _cut("gpt-oss-20b", "bfloat16", "int8", num_local_experts=8),
    _cut("nemotron-h-56b", hybrid_override_pattern="M"),
    _cut("llama-3-8b", "bfloat16", "Q4_K_M"),
    _cut("llama-3-8b", "float16", "act-order"),
    _cut("gpt-oss-20b", "bfloat16", "mxfp4", num_local_experts=8),
    _cut("qwen3-30b", "bfloat16", "nvfp4", num_experts=16),
    _cut("qwen3-30b", "float16", "unlike-experts", num_experts=16),
)


def measure(device: GpuDevice, tiny: bool) -> Iterator[dict[str, object]]:
    subjects = [Subject("a tiny model", TINY.config)] if tiny else SUBJECTS
    jobs: dict[str, Job] = {}
    for subject in subjects:
        subject = subject._replace(dtype=device.choose_dtype(subject.dtype, None))
        model = subject.describe()
        shapes = _shapes(model, Weights(model, getattr(torch, subject.dtype), torch.device("meta")))
        # A checkpoint's form changes no other kernel.
        is_stored = subject.quantize not in (None, *get_args(Quantize))
        for module in dict.fromkeys(own.module for own in REGISTRY.values() if list(own.cases(shapes))):
            if not is_stored or module in ("matmul", "experts", "widening"):
                jobs[f"{module} for {subject.title}"] = partial(_check_module, subject, module, tiny)
        if shapes.layers and not is_stored:
            jobs[f"attention for {subject.title}"] = partial(_check_attentions, subject, tiny)
    for name in ("Q4_K",) if tiny else FORMS:
        jobs[f"a product in {name}"] = partial(_check_form, name, tiny)
    jobs["sampler"] = partial(_check_sampler, subjects[0].fields["vocab_size"])
    yield from run_jobs(device, jobs)


def _check_module(subject: Subject, module: str, tiny: bool, device: GpuDevice) -> list[Record]:
    model, tests = subject.describe(), SelfTests(device, getattr(torch, subject.dtype))
    weights = Weights(model, tests.dtype, device.where)
    weights.load(Loader(model, {name: _random(shape) for name, shape in model.tensors().items()}))

    def run(reference: Callable[..., Any], cases: Sequence[Any]) -> None:
        kernels = selection.triton_kernels(device.specs)
        for case in cases:
            kernels.test(reference, tests, *case)

    return [
        check(f"{reference.__name__} for {subject.title}", partial(_sweep, partial(run, reference, cases), tiny))
        for reference, registration in REGISTRY.items()
        if registration.module == module and (cases := list(registration.cases(_shapes(model, weights))))
    ]


def _check_form(name: str, tiny: bool, device: GpuDevice) -> list[Record]:
    """A decode's first tile size, since each form has its own instructions, and these differ by type."""
    own = LinearWeights(random_matrix(name, *((16, 256) if tiny else (1024, 4096)), device))

    def compare() -> str:
        dtypes = sorted({device.choose_dtype(stored, None) for stored in ("bfloat16", "float16")})
        for dtype in dtypes:
            x = SelfTests(device, getattr(torch, dtype)).values(3, own.weight.shape[1])
            require_close(selection.triton_kernels(device.specs)[matmul](x, own, None), matmul(x, own, None))
        return f"in {' and '.join(dtypes)}"

    return [check(f"a product in {name}", compare)]


def _check_attentions(subject: Subject, tiny: bool, device: GpuDevice) -> list[Record]:
    layers, tests = find_all(Heads, subject.describe()), SelfTests(device, getattr(torch, subject.dtype))

    def run(name: str) -> None:
        attention = selection.make_attention(name, device.specs, tests.dtype, layers)
        for heads in kinds_of_heads(layers):
            for counts, lengths in _TINY_BATCHES if tiny else _BATCHES:
                for is_causal in ways_to_attend(heads, counts):
                    self_test(tests, attention, heads, counts, lengths, is_causal=is_causal)

    def run_if_supported(name: str) -> str:
        try:
            return _sweep(partial(run, name), tiny)
        except selection.Unsupported as reason:
            return f"not used, since {reason}"

    # The libraries have no kernels for a CPU.
    names = ("triton", "sdpa") if tiny else selection.ATTENTIONS
    return [check(f"{name} attention for {subject.title}", partial(run_if_supported, name)) for name in names]


def _check_sampler(size: int, device: GpuDevice) -> list[Record]:
    banning = replace(DEMANDING, allowed_token_ids=tuple(range(0, size, 3)), bad_words=((8, 6),), raw_logprobs=False)
    drawing = SamplingParams(temperature=2, seed=2**63)
    settings = [DEMANDING, banning, SamplingParams(), drawing, replace(drawing, top_p=0.9), replace(drawing, top_k=9)]
    history, slots = np.arange(9, dtype=np.uint32), range(len(settings))
    requests = [SampleRequest(slot, history, 4, b"\x55" * size if slot == 1 else None) for slot in slots]
    logits = 4 * torch.randn(len(settings), size, generator=torch.Generator().manual_seed(0))

    def sample(on: Device, kernels: Kernels) -> list[Any]:
        sampler = SynchronousSampler(on, kernels, len(settings), size)
        for slot, params in enumerate(settings):
            sampler.admit(slot, params)
        return sampler.sample(logits.to(on.where, copy=True), requests, Tokenization(size - 1, [0]))

    def compare() -> str:
        pairs = zip(sample(device, selection.triton_kernels(device.specs)), sample(Device(), Kernels()), strict=True)
        for actual, expected in pairs:
            if actual[0] != expected[0] or not abs(actual[1] - expected[1]) < 1e-3:
                raise Mismatch(f"the GPU sampled {actual[:2]}, and the CPU {expected[:2]}")
        return f"{len(settings)} settings give the CPU's tokens"

    return [check("sampler", compare)]


def _sweep(work: Callable[[], None], only_first: bool) -> str:
    for index in count():
        with choosing(index) as choice:
            try:
                work()
            except Exception as error:
                error.add_note(f"With the autotuning candidate at index {index}")
                raise
        if only_first or index + 1 >= choice.most:
            break
    return f"candidates checked: {index + 1}"


def _shapes(model: Decoder, weights: Weights) -> Shapes:
    # The self-tests take only the sizes of these slots, and the CPU's zeros take no memory.
    adapters = AdapterSlots(model, 1, min(model.vocabulary.head.inputs // 8, _MAX_LORA_RANK), weights.dtype, Device())
    return Shapes(model.vocabulary.size, find_all(Heads, model), weights, adapters=adapters)


def _random(shape: tuple[int, ...]) -> Tensor:
    """Its rows are overlapping stretches of a few million values, which takes no time at any size."""
    width, rows = shape[-1], math.prod(shape[:-1])
    values = _values(width if len(shape) > 1 else 1)
    # Each matrix starts elsewhere, or all experts would be alike.
    start = next(_starts) * 1009 % (len(values) // 2)
    windows = np.lib.stride_tricks.sliding_window_view(values[start:], width)[::7][:rows]
    return Tensor("bfloat16", shape, windows.reshape(shape))


_starts = count()


@cache
def _values(inputs: int) -> NDArray[Any]:
    """Scaled so that a product of so many inputs is near 1."""
    values: NDArray[Any] = np.random.default_rng(inputs).standard_normal(1 << 21, np.float32) * inputs**-0.5
    return values.astype(ml_dtypes.bfloat16)
