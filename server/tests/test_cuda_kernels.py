"""Triton's kernels in its interpreter, and each attention, against plain torch."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from text_gen.backends.torch.attention.reference import self_test
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.forward import rotate_and_cache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.operations.latent import attend_latents
from text_gen.backends.torch.operations.moe import mix_experts
from text_gen.backends.torch.ops import add_norm, gate, quantized_matmul
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.filters import threshold
from text_gen.backends.torch.sampler.noise import exponential_noise
from text_gen.backends.torch.selection import Unsupported, make_attention, triton_kernels
from text_gen.backends.torch.self_tests import Mismatch, SelfTests, require_close
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import ExpertWeights, NormWeights
from text_gen.layers.latent import LatentHeads
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import ActivationName, ClampedSwiglu, Norm

DEVICE = StandInDevice()
thorough = pytest.mark.thorough
GROUPED = Heads(6, 2, 24, 0.3)
HEADS = {
    "grouped": GROUPED,
    "one key": Heads(19, 1, 8, 0.3),
    "window": replace(GROUPED, window=17),
    "window of one": replace(GROUPED, window=1),
    "softcap": replace(GROUPED, softcap=2.0),
    "alibi": Heads(3, 3, 16, 0.25, alibi_slopes=(0.5, 0.1, 0.01)),
    "sinks": replace(GROUPED, window=40, sinks=Vector("sinks", (6,))),
    "large heads": Heads(2, 1, 512, 0.04),
    "all at once": Heads(4, 2, 80, 0.1, window=70, softcap=3.0, alibi_slopes=(0.3, 0.1, 0.03, 0.01)),
}
BEYOND_FLASH = {"sinks": "no attention sinks", "large heads": "no heads of size 512"}
# Counts and lengths: a first chunk, later ones that cross pages and tiles, and decodes.
BATCHES = {"chunks": ([50, 2, 9], [50, 300, 65]), "decodes": ([1, 1, 1], [1, 290, 64])}


@pytest.fixture(params=["bfloat16", pytest.param("float16", marks=thorough), pytest.param("float32", marks=thorough)])
def self_tests(request):
    return SelfTests(DEVICE, getattr(torch, request.param))


@pytest.fixture
def kernels():
    return triton_kernels(DEVICE.specs)


@pytest.mark.parametrize(("width", "centered"), [(72, False), (1030, True)])
def test_add_norm(self_tests, kernels, width, centered):
    weight, bias = self_tests.values(2, width, dtype=torch.float32)
    kernels.test(add_norm, self_tests, NormWeights(weight, bias if centered else None, 0.1, centered))


@pytest.mark.parametrize("activation", [*get_args(ActivationName), ClampedSwiglu(1.702, 2.0)])
def test_gate(self_tests, kernels, activation):
    kernels.test(gate, self_tests, 1100, activation)


def test_a_kernel_rounds_to_the_nearest_as_a_gpu_does(self_tests, kernels):
    x = self_tests.values(2, 2200)
    x[0, :2] = torch.tensor([torch.nan, torch.inf])
    expected = gate(x, "identity")
    torch.testing.assert_close(kernels[gate](x, "identity"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("pairs", [0, 5, 12])
def test_rotate_and_cache(self_tests, kernels, pairs):
    kernels.test(rotate_and_cache, self_tests, Heads(18, 9, 24, 1, Rope(np.ones(pairs), 100) if pairs else None))


@pytest.mark.parametrize(("count", "top_k", "tokens"), [(5, 2, 1), (9, 3, 20), (3, 2, 210)])
def test_experts(self_tests, kernels, count, top_k, tokens):
    experts = ExpertWeights(self_tests.values(count, 140, 136) / 12, self_tests.values(count, 136, 70) / 8, "silu")
    kernels.test(mix_experts, self_tests, experts, top_k, tokens)


@pytest.mark.parametrize(
    ("activation", "gated"), [("relu2", False), ("sigmoid", True), (ClampedSwiglu(1.702, 0.8), True)]
)
def test_experts_with_biases(self_tests, kernels, activation, gated):
    outputs, values = 70 * (1 + gated), self_tests.values
    weights = values(3, outputs, 136) / 12, values(3, 136, 70) / 8
    experts = ExpertWeights(*weights, activation, gated, values(3, outputs), values(3, 136))
    kernels.test(mix_experts, self_tests, experts, 2, 3)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_product(self_tests, kernels, bits):
    weight = Quantized.of(self_tests.values(140, 300), bits)
    for bias in (None, 9 * self_tests.values(140)):
        kernels.test(quantized_matmul, self_tests, weight, bias)


@pytest.mark.parametrize(("bits", "tokens"), [(8, 1), (4, 1), (4, 60)])
def test_quantized_experts(self_tests, kernels, bits, tokens):
    up = Quantized.of(self_tests.values(3, 140, 136) / 12, bits)
    down = Quantized.of(self_tests.values(3, 136, 70) / 8, bits)
    kernels.test(mix_experts, self_tests, ExpertWeights(up, down, "silu"), 2, tokens)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("count", [3, pytest.param(20, marks=thorough)])
def test_latent_attention(self_tests, kernels, count, batch):
    heads = LatentHeads(count, 44, Rope(np.ones(4), 100), True, 0.3, Norm("norm", 44, 1e-6))
    kernels.test(attend_latents, self_tests, heads, *BATCHES[batch])


def test_sampling_kernels(kernels):
    kernels.test(exponential_noise, SelfTests(DEVICE, torch.float32), 3000)
    kernels.test(threshold, SelfTests(DEVICE, torch.float32), 9000)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", ["triton", "sdpa"])
def test_attention(self_tests, name, heads, batch):
    self_test(self_tests, make_attention(name, DEVICE.specs, self_tests.dtype, []), HEADS[heads], *BATCHES[batch])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", [name for name in HEADS if name not in BEYOND_FLASH])
def test_the_flash_adapter_against_a_model_of_the_librarys_contract(flash_attn, heads, batch):
    attention = make_attention("flash", DEVICE.specs, torch.float16, [HEADS[heads]])
    self_test(SelfTests(DEVICE, torch.float16), attention, HEADS[heads], *BATCHES[batch])


@pytest.mark.parametrize("heads", BEYOND_FLASH)
def test_flash_is_passed_over_where_any_layer_is_beyond_it(flash_attn, heads):
    with pytest.raises(Unsupported, match=BEYOND_FLASH[heads]):
        make_attention("flash", DEVICE.specs, torch.float16, [GROUPED, HEADS[heads]])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", ["grouped", "all at once"])
def test_sdpa_in_small_parts(self_tests, heads, batch):
    self_test(self_tests, SdpaAttention(most_values=4000), HEADS[heads], *BATCHES[batch])


def test_sdpa_does_not_pad_short_decodes_to_a_long_one(self_tests, monkeypatch):
    lengths, gathered, attend = [3] * 20 + [9000] + [5] * 20, [], torch.nn.functional.scaled_dot_product_attention

    def counting(queries, keys, *arguments, **options):
        gathered.append(keys.shape[0] * keys.shape[2])
        return attend(queries, keys, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    self_test(self_tests, SdpaAttention(), Heads(2, 2, 64, 0.1), [1] * len(lengths), lengths)
    assert len(gathered) == 3 and sum(gathered) < 3 * sum(lengths)


def test_a_page_past_what_32_bits_can_count(kernels):
    """The cache is never touched but for that page, so it takes no memory."""
    self_tests, attention = SelfTests(DEVICE, torch.float16), make_attention("triton", DEVICE.specs, torch.float16, [])
    heads = Heads(2, 1, 16, 0.25)
    page = 2**31 // (32 * 16) + 3
    keys, values = (torch.empty(page + 1, 32, 1, 16, dtype=torch.float16) for _ in range(2))
    cache, new = LayerCache(heads, keys, values, None), self_tests.values(1, 4, 16).split([2, 1, 1], dim=1)
    queries = kernels[rotate_and_cache](*new, None, torch.tensor([page * 32]), cache)
    columns = (torch.tensor(column, dtype=torch.int32) for column in ([0, 1], [1], [[page]]))
    out = attention.decode(queries, cache, AttentionMetadata(*columns, np.ones(1), np.ones(1), 1))
    assert keys[page, 0].equal(new[1][0])
    assert out.equal(new[2].expand(1, 2, 16))


def test_a_self_test_sees_a_window_that_is_off_by_one(self_tests):
    class Wider(SdpaAttention):
        def decode(self, queries, cache, metadata):
            return super().decode(queries, replace(cache, heads=replace(cache.heads, window=18)), metadata)

    with pytest.raises(Mismatch):
        self_test(self_tests, Wider(), HEADS["window"], *BATCHES["decodes"])


def test_a_self_test_sees_a_missing_cache_write_and_a_nan(self_tests):
    with pytest.raises(Mismatch):
        Kernels({rotate_and_cache: lambda queries, *_: queries}).test(rotate_and_cache, self_tests, GROUPED)
    with pytest.raises(Mismatch):
        require_close(torch.tensor([[1, torch.nan]]), torch.ones(1, 2))
