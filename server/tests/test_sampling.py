"""Rust's sampler, torch's and their reference, against each other and against transformers' processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from reference_sampler import ReferenceSampler

from text_gen import _native
from text_gen.backends.cpu.sampler import CpuSampler
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.sampler import SynchronousSampler
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.sampling.types import SampleRequest, SamplingParams, Tokenization

SIZE = 1003
EVERY_ID = Tokenization(SIZE, [])
HISTORY = np.array([5, 9, 9, 400, 7, 7, 7, 9, 1002], np.uint32)
PROMPT_LENGTH = 4
LOGITS = np.random.default_rng(0).standard_normal(SIZE, np.float32) * 3
LOGITS[[7, 9]] = 8, 9


class Batched(SynchronousSampler):
    def __init__(self, name):
        device = StandInDevice()
        super().__init__(device, triton_kernels(device.specs) if name == "batched triton" else Kernels(), 32, SIZE)


class Adapter:
    def __init__(self, name):
        if name in _native.instruction_sets():
            self.sampler, self.wrap = CpuSampler(_native.Cpu(name, 2)), np.asarray
        else:
            self.sampler, self.wrap = ReferenceSampler() if name == "reference" else Batched(name), torch.from_numpy

    def sample_one(self, params, logits=LOGITS, tokenization=EVERY_ID, allowed=None, history=HISTORY):
        self.sampler.admit(0, params)
        request = SampleRequest(0, history, PROMPT_LENGTH, allowed)
        return self.sampler.sample(self.wrap(logits[None].copy()), [request], tokenization)[0]

    def distribution(self, params, **arguments):
        token, logprob, top, fault = self.sample_one(replace(params, top_n=SIZE), **arguments)
        assert fault is None
        assert dict(top)[token] == logprob
        logprobs = np.full(SIZE, -np.inf)
        logprobs[[token for token, _ in top]] = [logprob for _, logprob in top]
        return logprobs


@pytest.fixture(
    params=[
        *_native.instruction_sets(),
        "reference",
        "batched",
        pytest.param("batched triton", marks=pytest.mark.thorough),
    ]
)
def sampler(request):
    return Adapter(request.param)


CASES = [
    (SamplingParams(), []),
    (SamplingParams(temperature=0.7), [transformers.TemperatureLogitsWarper(0.7)]),
    (SamplingParams(temperature=1, top_k=1), [transformers.TopKLogitsWarper(1)]),
    (SamplingParams(temperature=1, top_k=40), [transformers.TopKLogitsWarper(40)]),
    (SamplingParams(temperature=1, top_k=1_000_000), []),
    (SamplingParams(temperature=1, top_p=0.9), [transformers.TopPLogitsWarper(0.9)]),
    (SamplingParams(temperature=1, top_p=1e-6), [transformers.TopPLogitsWarper(1e-6)]),
    (SamplingParams(temperature=1, min_p=0.01), [transformers.MinPLogitsWarper(0.01)]),
    (SamplingParams(temperature=1, typical_p=0.3), [transformers.TypicalLogitsWarper(0.3)]),
    (SamplingParams(repetition_penalty=1.7), [transformers.RepetitionPenaltyLogitsProcessor(1.7)]),
    (SamplingParams(watermark=(0.25, 2.0)), [transformers.WatermarkLogitsProcessor(SIZE, "cpu", 0.25, 2.0)]),
    (
        SamplingParams(repetition_penalty=1.2, temperature=2, top_k=200, top_p=0.8, typical_p=0.7),
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.TemperatureLogitsWarper(2.0),
            transformers.TopKLogitsWarper(200),
            transformers.TopPLogitsWarper(0.8),
            transformers.TypicalLogitsWarper(0.7),
        ],
    ),
]


@pytest.mark.parametrize(("params", "processors"), CASES)
def test_distribution_is_that_of_transformers(sampler, params, processors):
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([HISTORY.tolist()]), torch.tensor(LOGITS)[None])
    np.testing.assert_allclose(sampler.distribution(params), scores[0].log_softmax(0), atol=1e-5)


def test_frequency_and_presence_count_the_output_only(sampler):
    expected = torch.tensor(LOGITS)
    expected[[7, 9, 1002]] -= torch.tensor([3, 1, 1]) * 0.5 + 0.25
    expected[3] += 4
    params = SamplingParams(frequency_penalty=0.5, presence_penalty=0.25, logit_bias=((3, 4.0),))
    np.testing.assert_allclose(sampler.distribution(params), expected.log_softmax(0), atol=1e-5)


def test_every_device_draws_the_same_tokens(sampler):
    reference = Adapter("reference")
    for seed in [*range(40), 2**64 - 1]:
        params = SamplingParams(temperature=2, top_p=0.95 if seed % 2 else 1, seed=seed)
        assert sampler.sample_one(params)[0] == reference.sample_one(params)[0]


def test_a_row_gets_in_a_batch_what_it_gets_alone(sampler):
    reference, logits = Adapter("reference"), np.stack([np.roll(LOGITS, slot) for slot in range(len(CASES))])
    requests, expected = [], []
    for slot, (params, _) in enumerate(CASES):
        params, allowed = replace(params, seed=slot, top_n=slot % 3), b"\xaa" * 100 if slot % 4 == 1 else None
        sampler.sampler.admit(slot, params)
        requests.append(SampleRequest(slot, HISTORY, PROMPT_LENGTH, allowed))
        expected.append(reference.sample_one(params, logits[slot], allowed=allowed))
    for actual, alone in zip(sampler.sampler.sample(sampler.wrap(logits), requests, EVERY_ID), expected, strict=True):
        assert actual[:2] == pytest.approx(alone[:2], abs=1e-5)
        assert dict(actual[2]) == pytest.approx(dict(alone[2]), abs=1e-5)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    sampler, count = Adapter(_native.instruction_sets()[0]), 20_000
    chances = np.array([0.4, 0.3, 0.15, 0.1, 0.04, 0.009, 0.001], np.float32)
    history, counts = np.zeros(PROMPT_LENGTH + count, np.uint32), np.zeros(len(chances))
    for index in range(count):
        seed, length = (index, PROMPT_LENGTH) if varied == "seed" else (0, PROMPT_LENGTH + index)
        token, *_ = sampler.sample_one(
            SamplingParams(temperature=1, seed=seed), np.log(chances), history=history[:length]
        )
        counts[token] += 1
    # Chi-squared with 6 degrees of freedom passes 22.5 once in a thousand times.
    assert ((counts - count * chances) ** 2 / (count * chances)).sum() < 22.5


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-30, 1e-45])
def test_a_tiny_temperature_is_greedy(sampler, temperature):
    token, logprob, _, fault = sampler.sample_one(SamplingParams(temperature=temperature, top_p=0.9, typical_p=0.9))
    assert (token, fault) == (LOGITS.argmax(), None)
    assert np.isfinite(logprob)


@pytest.mark.parametrize("penalty", [1e-44, 3e38])
@pytest.mark.parametrize("temperature", [0, 1, 3e38])
def test_extreme_settings_give_a_token(sampler, penalty, temperature):
    _, logprob, _, fault = sampler.sample_one(
        SamplingParams(repetition_penalty=penalty, temperature=temperature, typical_p=0.5)
    )
    assert fault is None
    assert np.isfinite(logprob)


def test_of_equal_logits_the_lowest_id_wins(sampler):
    logits = np.zeros(SIZE, np.float32)
    logits[[900, 300, 700]] = 1
    token, _, top, _ = sampler.sample_one(SamplingParams(top_n=4), logits)
    assert (token, [token for token, _ in top]) == (300, [300, 700, 900, 0])


def test_bans(sampler):
    def possible(params, **arguments):
        return set(np.flatnonzero(np.isfinite(sampler.distribution(params, **arguments))))

    assert possible(SamplingParams(), tokenization=Tokenization(500, [])) == set(range(500))
    assert possible(SamplingParams(), allowed=bytes([0b101, 0b10])) == {0, 2, 9}
    ending = Tokenization(SIZE, [2, 9, SIZE + 5])
    assert possible(SamplingParams(min_new_tokens=6), tokenization=ending) == set(range(SIZE)) - {2, 9}
    assert possible(SamplingParams(min_new_tokens=5), tokenization=ending) == set(range(SIZE))
    assert sampler.sample_one(SamplingParams(), allowed=b"")[3] == "nothing_allowed"


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_logit_fails_its_row_alone(sampler, bad):
    logits = np.stack([LOGITS, LOGITS])
    logits[0, -1] = bad
    sampler.sampler.admit(0, SamplingParams())
    requests = [SampleRequest(0, HISTORY, PROMPT_LENGTH)] * 2
    sampled = sampler.sampler.sample(sampler.wrap(logits.copy()), requests, EVERY_ID)
    scored = sampler.sampler.score(sampler.wrap(logits.copy()), HISTORY[:2], 0)
    assert [output[3] for output in sampled + scored] == ["not_finite", None] * 2


def test_scores(sampler):
    logits = np.random.default_rng(1).standard_normal((len(HISTORY), SIZE), np.float32) * 40
    outputs = sampler.sampler.score(sampler.wrap(logits.copy()), HISTORY, 3)
    for expected, token, (_, logprob, top, _) in zip(
        torch.tensor(logits).log_softmax(1), HISTORY, outputs, strict=True
    ):
        assert logprob == pytest.approx(float(expected[int(token)]), abs=1e-4)
        assert [token for token, _ in top] == expected.topk(3).indices.tolist()


def test_token_bans(sampler):
    def barred(params, **arguments):
        logprobs = sampler.distribution(params, **arguments)
        expected = torch.tensor(LOGITS).masked_fill(torch.tensor(np.isinf(logprobs)), -torch.inf).log_softmax(0)
        np.testing.assert_allclose(logprobs, expected, atol=1e-5)
        return set(np.flatnonzero(np.isinf(logprobs)))

    every_id, beyond = set(range(SIZE)), 2**32 - 1
    assert barred(SamplingParams(allowed_token_ids=(1002, 8, 0, beyond, 8, 9))) == every_id - {0, 8, 9, 1002}
    assert barred(SamplingParams(allowed_token_ids=(1, 2, 900)), allowed=bytes([0b1100])) == every_id - {2}
    favoured = SamplingParams(allowed_token_ids=(1, 2), bad_words=((1,),), logit_bias=((1, 100.0),))
    assert barred(favoured) == every_id - {2}
    stopping = SamplingParams(stop_token_ids=(4, beyond), min_new_tokens=6)
    assert barred(stopping, tokenization=Tokenization(SIZE, [2])) == {2, 4}
    assert barred(replace(stopping, min_new_tokens=5), tokenization=Tokenization(SIZE, [2])) == set()
    # The output is 7 7 7 9 1002, and the prompt ends with 400.
    matching = ((1,), (1002, 2), (1002, 3), (9, 1002, 4), (7, 7, 7, 9, 1002, 5), (1002, beyond))
    others = ((), (9, 6), (7, 1002, 7), (400, 7, 7, 7, 9, 1002, 8), (beyond, 10))
    assert barred(SamplingParams(bad_words=matching + others)) == {1, 2, 3, 4, 5}
    assert barred(SamplingParams(bad_words=((1,), (400, 2))), history=HISTORY[:PROMPT_LENGTH]) == {1}


def test_a_row_with_every_token_barred_fails_alone(sampler):
    rows = [
        SamplingParams(allowed_token_ids=(5,), bad_words=((1002, 5),), raw_logprobs=True),
        SamplingParams(allowed_token_ids=(5,), stop_token_ids=(5,), min_new_tokens=9, temperature=1),
        SamplingParams(allowed_token_ids=(SIZE,)),
        SamplingParams(allowed_token_ids=(5,), temperature=1),
        SamplingParams(),
    ]
    for slot, params in enumerate(rows):
        sampler.sampler.admit(slot, params)
    requests = [SampleRequest(slot, HISTORY, PROMPT_LENGTH) for slot in range(len(rows))]
    outputs = sampler.sampler.sample(sampler.wrap(np.stack([LOGITS] * len(rows))), requests, EVERY_ID)
    assert [fault or token for token, _, _, fault in outputs] == ["nothing_allowed"] * 3 + [5, LOGITS.argmax()]


def test_raw_logprobs_are_the_models_own_and_leave_the_draw_alone(sampler):
    banning = SamplingParams(
        logit_bias=((3, 50.0),), presence_penalty=2, bad_words=((9,),), allowed_token_ids=(3, 4, 9)
    )
    rows = [replace(params, top_n=4, seed=1) for params in [*(params for params, _ in CASES), banning]]
    rows += [replace(params, raw_logprobs=True) for params in rows]
    for slot, params in enumerate(rows):
        sampler.sampler.admit(slot, params)
    requests = [SampleRequest(slot, HISTORY, PROMPT_LENGTH, b"\x5a" * 100) for slot in range(len(rows))]
    outputs = sampler.sampler.sample(sampler.wrap(np.stack([LOGITS] * len(rows))), requests, Tokenization(700, []))
    adjusted, raw = outputs[: len(rows) // 2], outputs[len(rows) // 2 :]
    expected = torch.tensor(LOGITS).log_softmax(0)
    best = dict(zip(expected.topk(4).indices.tolist(), expected.topk(4).values.tolist(), strict=True))
    for (token, logprob, top, fault), other in zip(raw, adjusted, strict=True):
        assert (token, top, fault) == (other[0], raw[0][2], None)
        assert logprob == pytest.approx(float(expected[token]), abs=1e-5) and other[1] > logprob
        assert dict(top) == pytest.approx(best, abs=1e-5)
