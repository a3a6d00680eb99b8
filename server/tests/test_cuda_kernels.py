"""Triton's kernels in its interpreter, and each attention, against plain torch."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from text_gen.backends.cuda.attention.sdpa import SdpaAttention
from text_gen.backends.cuda.cache import LayerCache
from text_gen.backends.cuda.choice import make_attention, triton_kernels
from text_gen.backends.cuda.inputs import Sequences
from text_gen.backends.cuda.quantized import Quantized
from text_gen.backends.cuda.stand_in import StandInCard
from text_gen.backends.cuda.trials import Mismatch, Trials, require_close
from text_gen.backends.cuda.twins import Kernels
from text_gen.backends.cuda.weights import ExpertWeights, NormWeights
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.weights import Activation

CARD = StandInCard()
thorough = pytest.mark.thorough
GROUPED = Heads(6, 2, 24, 0.3)
HEADS = {
    "grouped": GROUPED,
    "one key": Heads(19, 1, 8, 0.3),
    "window": replace(GROUPED, window=17),
    "window of one": replace(GROUPED, window=1),
    "softcap": replace(GROUPED, softcap=2.0),
    "alibi": Heads(3, 3, 16, 0.25, alibi_slopes=(0.5, 0.1, 0.01)),
    "all at once": Heads(4, 2, 80, 0.1, window=70, softcap=3.0, alibi_slopes=(0.3, 0.1, 0.03, 0.01)),
}
# Counts and lengths: a first chunk, later ones that cross pages and tiles, and decodes.
BATCHES = {"chunks": ([50, 2, 9], [50, 300, 65]), "decodes": ([1, 1, 1], [1, 290, 64])}


@pytest.fixture(params=["bfloat16", pytest.param("float16", marks=thorough), pytest.param("float32", marks=thorough)])
def trials(request):
    return Trials(CARD, getattr(torch, request.param))


@pytest.fixture
def kernels():
    return triton_kernels(CARD.specs)


@pytest.mark.parametrize(("width", "centered"), [(72, False), (1030, True)])
def test_add_norm(trials, kernels, width, centered):
    weight, bias = trials.values(2, width, dtype=torch.float32)
    trials.add_norm(kernels, NormWeights(weight, bias if centered else None, 0.1, centered))


@pytest.mark.parametrize("activation", get_args(Activation))
def test_gate(trials, kernels, activation):
    trials.gate(kernels, 1100, activation)


def test_a_kernel_rounds_to_the_nearest_as_a_card_does(trials, kernels):
    x = trials.values(2, 2200)
    x[0, :2] = torch.tensor([torch.nan, torch.inf])
    expected = Kernels().gate(x, "identity")
    torch.testing.assert_close(kernels.gate(x, "identity"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("pairs", [0, 5, 12])
def test_rotate_and_cache(trials, kernels, pairs):
    trials.rotate_and_cache(kernels, Heads(18, 9, 24, 1, Rope(np.ones(pairs), 100) if pairs else None))


@pytest.mark.parametrize(("count", "top_k", "tokens"), [(5, 2, 1), (9, 3, 20), (3, 2, 210)])
def test_experts(trials, kernels, count, top_k, tokens):
    experts = ExpertWeights(trials.values(count, 140, 136) / 12, trials.values(count, 136, 70) / 8, "silu")
    trials.mix_experts(kernels, experts, top_k, tokens)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_product(trials, kernels, bits):
    weight = Quantized.of(trials.values(140, 300), bits)
    for bias in (None, 9 * trials.values(140)):
        trials.quantized_product(kernels, weight, bias)


@pytest.mark.parametrize(("bits", "tokens"), [(8, 1), (4, 1), (4, 60)])
def test_quantized_experts(trials, kernels, bits, tokens):
    up, down = Quantized.of(trials.values(3, 140, 136) / 12, bits), Quantized.of(trials.values(3, 136, 70) / 8, bits)
    trials.mix_experts(kernels, ExpertWeights(up, down, "silu"), 2, tokens)


def test_sampling_kernels(kernels):
    Trials(CARD, torch.float32).waits(kernels, 3000)
    Trials(CARD, torch.float32).threshold(kernels, 9000)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", ["triton", "sdpa"])
def test_attention(trials, name, heads, batch):
    trials.attention(make_attention(name, CARD.specs, trials.dtype, []), HEADS[heads], *BATCHES[batch])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
def test_the_flash_adapter_against_a_model_of_the_librarys_contract(flash_attn, heads, batch):
    attention = make_attention("flash", CARD.specs, torch.float16, [HEADS[heads]])
    Trials(CARD, torch.float16).attention(attention, HEADS[heads], *BATCHES[batch])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", ["grouped", "all at once"])
def test_sdpa_in_small_parts(trials, heads, batch):
    trials.attention(SdpaAttention(most_values=4000), HEADS[heads], *BATCHES[batch])


def test_a_page_past_what_32_bits_can_count(kernels):
    """The cache is never touched but for that page, so it takes no memory."""
    trials, attention = Trials(CARD, torch.float16), make_attention("triton", CARD.specs, torch.float16, [])
    heads = Heads(2, 1, 16, 0.25)
    page = 2**31 // (32 * 16) + 3
    keys, values = (torch.empty(page + 1, 32, 1, 16, dtype=torch.float16) for _ in range(2))
    cache, new = LayerCache(heads, keys, values, None), trials.values(1, 4, 16).split([2, 1, 1], dim=1)
    queries = kernels.rotate_and_cache(*new, None, torch.tensor([page * 32]), cache)
    columns = (torch.tensor(column, dtype=torch.int32) for column in ([0, 1], [1], [[page]]))
    out = attention.decode(queries, cache, Sequences(*columns, np.ones(1), np.ones(1), 1))
    assert keys[page, 0].equal(new[1][0])
    assert out.equal(new[2].expand(1, 2, 16))


def test_a_trial_sees_a_window_that_is_off_by_one(trials):
    class Wider(SdpaAttention):
        def decode(self, queries, cache, sequences):
            return super().decode(queries, replace(cache, heads=replace(cache.heads, window=18)), sequences)

    with pytest.raises(Mismatch):
        trials.attention(Wider(), HEADS["window"], *BATCHES["decodes"])


def test_a_trial_sees_a_missing_cache_write_and_a_nan(trials):
    with pytest.raises(Mismatch):
        trials.rotate_and_cache(Kernels(rotate_and_cache=lambda queries, *_: queries), GROUPED)
    with pytest.raises(Mismatch):
        require_close(torch.tensor([[1, torch.nan]]), torch.ones(1, 2))
