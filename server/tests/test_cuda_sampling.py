"""The sampler's Triton kernels on vocabularies of several tiles, against the reference that takes a row at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from reference_sampler import ReferenceSampler

from text_gen.backends.torch.kernels import sampling
from text_gen.backends.torch.kernels.launch import Chained
from text_gen.backends.torch.registry import REGISTRY, Kernels, Shapes
from text_gen.backends.torch.sampler.adjust import add_biases, adjust
from text_gen.backends.torch.sampler.draw import draw, score
from text_gen.backends.torch.sampler.penalties import count_tokens
from text_gen.backends.torch.sampler.sampler import SynchronousSampler
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.sampling.types import SampleRequest, SamplingParams, Tokenization

thorough = pytest.mark.thorough

DEVICE = StandInDevice()
SIZE = 9001
TOKENIZATION = Tokenization(SIZE - 200, [2])
HISTORY = np.array([5, 9, 9, 8000, 7, 7, 7, 9, 300], np.uint32)
WARM = SamplingParams(temperature=0.8, top_n=2)
FILTERS = [
    replace(WARM, top_p=0.9),
    replace(WARM, top_k=20, top_p=0.8),
    replace(WARM, top_k=500, raw_logprobs=True),
    replace(WARM, min_p=0.05, top_p=0.99),
    replace(WARM, typical_p=0.4),
    replace(WARM, top_k=30, top_p=0.95, min_p=0.001, typical_p=0.8, repetition_penalty=1.3),
]


def make_logits(kind, rows):
    random = np.random.default_rng(0)
    logits = random.standard_normal((rows, SIZE), np.float32)
    if kind == "peaked":
        logits[:, random.permutation(SIZE)[:300]] += 20 - 2 * np.log(np.arange(1, 301))
    elif kind == "in one group":
        logits[:, 130:250] += 12
    elif kind == "tied":
        logits = logits.round()
    elif kind == "with outliers":
        logits[:, ::3] = -6e4
    elif kind == "best in the padding":
        logits[:, -150:] += 30
    return torch.from_numpy(logits)


def make_sampler(kernels=None):
    return SynchronousSampler(DEVICE, kernels or triton_kernels(DEVICE.specs), 8, SIZE)


def assert_like_the_reference(sampler, logits, settings, requests=None):
    requests = requests or [SampleRequest(slot, HISTORY, 4) for slot in range(len(settings))]
    reference, on_device = ReferenceSampler(), logits.to(DEVICE.where, copy=True)
    for slot, params in enumerate(settings):
        for own in (sampler, reference):
            own.admit(slot, replace(params, seed=slot))
    outputs = sampler.sample(on_device, requests, TOKENIZATION)
    assert torch.equal(on_device.cpu(), logits)
    assert_same_outputs(outputs, reference.sample(logits.clone(), requests, TOKENIZATION))


def assert_same_outputs(outputs, expected_outputs):
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert actual[:2] == pytest.approx(expected[:2], abs=1e-5) and actual[3] == expected[3]
        assert list(dict(actual[2])) == list(dict(expected[2]))
        assert dict(actual[2]) == pytest.approx(dict(expected[2]), abs=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=thorough)])
@pytest.mark.parametrize("reference", [draw, score, adjust, add_biases, count_tokens])
def test_self_tests(reference, dtype):
    for case in REGISTRY[reference].cases(Shapes(2100, [])):
        triton_kernels(DEVICE.specs).test(reference, SelfTests(DEVICE, getattr(torch, dtype)), *case)


@thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["flat", "peaked", "in one group", "tied", "with outliers", "best in the padding"])
def test_filters(kind, dtype):
    assert_like_the_reference(make_sampler(), make_logits(kind, len(FILTERS)).to(getattr(torch, dtype)), FILTERS)


@pytest.mark.parametrize("tiles", sampling._CANDIDATES)
def test_every_candidate_filters_a_vocabulary_that_needs_padding(monkeypatch, tiles):
    monkeypatch.setattr(sampling, "_CANDIDATES", [tiles])
    assert_like_the_reference(make_sampler(), make_logits("flat", 1).bfloat16(), FILTERS[:1])


@pytest.mark.parametrize("kernels", [Kernels(), None], ids=["torch", "triton"])
def test_penalties_keep_up_with_rows_that_gain_any_number_of_tokens(kernels):
    logits, params = make_logits("flat", 2), SamplingParams(repetition_penalty=1.1, frequency_penalty=0.3, top_n=3)
    logits[:, [7, 9, 300]] += 8
    sampler, reference = make_sampler(kernels), ReferenceSampler()
    for slot in range(2):
        sampler.admit(slot, params)
        reference.admit(slot, params)
    for lengths in ((4, 6), (5, 6), (6, 9)):
        requests = [SampleRequest(slot, HISTORY[:length], 4) for slot, length in enumerate(lengths)]
        actual = sampler.sample(logits.to(DEVICE.where), requests, TOKENIZATION)
        assert_same_outputs(actual, reference.sample(logits.clone(), requests, TOKENIZATION))


def test_a_mask_may_leave_fewer_tokens_than_top_k():
    requests = [SampleRequest(0, HISTORY, 4, bytes(700) + b"\x13" + bytes(300) + b"\x80")]
    settings = [replace(WARM, top_k=9, top_n=6)]
    assert_like_the_reference(make_sampler(), make_logits("flat", 1).bfloat16(), settings, requests)


@pytest.mark.parametrize("kernels", [Kernels(), None], ids=["torch", "triton"])
def test_penalties_count_a_rows_own_drafts_and_forget_them(kernels):
    logits = make_logits("flat", 4)
    logits[:, [7, 9, 300]] += 8
    params = SamplingParams(repetition_penalty=1.1, frequency_penalty=0.3, presence_penalty=0.2, top_n=3)
    requests = [SampleRequest(0, HISTORY[:length], 4, None, int(HISTORY[length])) for length in (5, 6)]
    requests += [SampleRequest(0, HISTORY[:7], 4), SampleRequest(1, HISTORY, 4)]
    sampler, reference = make_sampler(kernels), ReferenceSampler()
    assert_like_the_reference(sampler, logits, [params, SamplingParams()], requests)

    rejected = [SampleRequest(0, np.append(HISTORY[:5], np.uint32(300)), 4)]
    reference.admit(0, params)
    (actual,) = sampler.sample(logits[:1].to(DEVICE.where), rejected, TOKENIZATION)
    assert dict(actual[2]) == pytest.approx(dict(reference.sample(logits[:1], rejected, TOKENIZATION)[0][2]), abs=1e-5)


@pytest.mark.parametrize("kernels", [Kernels(), None], ids=["torch", "triton"])
def test_biases_add_up_and_never_lift_a_ban(kernels):
    params = SamplingParams(logit_bias=((4, 5.0), (2, 50.0), (4, 5.0), (8, 50.0)), min_new_tokens=9, top_n=2)
    requests = [SampleRequest(0, HISTORY, 4), SampleRequest(1, HISTORY, 4, b"\xff\x02")]
    assert_like_the_reference(make_sampler(kernels), make_logits("flat", 2), [params, params], requests)


@pytest.mark.parametrize(
    ("params", "launches"), [(SamplingParams(), 2), (WARM, 2), (replace(WARM, top_k=3, raw_logprobs=True), 3)]
)
def test_common_requests_take_two_or_three_launches(monkeypatch, params, launches):
    grids, launch = [], Chained.__call__

    def counting(kernel, grid, *arguments, **options):
        grids.append(grid)
        launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr(Chained, "__call__", counting)
    assert_like_the_reference(make_sampler(), make_logits("peaked", 1).bfloat16(), [params])
    assert len(grids) == launches
