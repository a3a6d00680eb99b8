"""Whole steps of the CUDA back end through the real engine, with the CPU as its GPU."""

import multiprocessing
from datetime import timedelta

import numpy as np
import pytest
import torch
from checkpoints import assert_matches, load_reference, random_ids, reference_logprobs, save_tiny
from doubles import CountingDevice, spare_the_interpreter
from driving import (
    RANK_SECONDS,
    admit,
    complete,
    launch,
    load_backend,
    load_cuda,
    load_from_transformers,
    start_engine,
    step,
)
from families import FAMILIES, QUICK, VARIANTS, marked, save_case

from text_gen.backends.torch.collectives import Distributed
from text_gen.backends.torch.registry import REGISTRY, Kernels
from text_gen.engine.messages import MASKED, SAMPLE, SCORE
from text_gen.errors import Failure
from text_gen.layers.split import Rank
from text_gen.sampling.types import SamplingParams

PROMPT = random_ids(35)
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # flash-attn takes only multiples of 8.
    return save_tiny(tmp_path_factory.mktemp("llama"), head_dim=16)


@thorough
@pytest.mark.parametrize("case", FAMILIES)
def test_on_tritons_kernels_a_model_matches_transformers(tmp_path, case):
    backend = load_cuda(save_case(tmp_path, case), graph_sizes=(2,))
    assert_matches(tmp_path, *complete(start_engine(backend), PROMPT, 3, chunk=30))
    assert (backend.attention.name, backend.graph_sizes) == ("triton", [2])
    assert backend.kernels.replacements.keys() == REGISTRY.keys()


@pytest.mark.parametrize("case", marked([*FAMILIES, *VARIANTS], QUICK - VARIANTS.keys()))
def test_without_triton_a_model_matches_transformers(tmp_path, without_triton, caplog, case):
    backend = load_cuda(save_case(tmp_path, case))
    assert_matches(tmp_path, *complete(start_engine(backend), PROMPT, 3, chunk=30))
    assert (backend.attention.name, backend.kernels, backend.graph_sizes) == ("sdpa", Kernels(), [])
    assert "in place of Triton's kernels: ModuleNotFoundError" in caplog.text


def test_through_the_flash_adapter_a_model_matches_transformers(folder, flash_attn, without_triton):
    backend = load_cuda(folder, "float16")
    tokens, logprobs = complete(start_engine(backend), random_ids(254), 5, chunk=150)
    assert (backend.attention.name, backend.cache_layout.block_size, backend.graph_sizes) == ("flash", 256, [1, 4])
    expected = reference_logprobs(load_reference(folder), tokens)
    np.testing.assert_allclose(logprobs, expected[range(len(logprobs)), tokens[1:]], atol=0.03)


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("triton", marks=thorough)])
@pytest.mark.parametrize("family", ["arcee", "cohere2"])
def test_a_model_from_transformers_runs_on_the_same_runner(tmp_path, family, attention):
    expected = busy_steps(start_engine(load_backend(save_case(tmp_path, family), "fallback")), ahead=False)
    backend = load_from_transformers(tmp_path, "float32", device := CountingDevice(), attention=attention)
    engine = start_engine(backend)
    assert_same_results(busy_steps(engine, ahead=True), expected)
    step(engine, [(1, 6, 1, SAMPLE)])
    device.calls.clear()
    launch(engine, [(0, 9, 1, SAMPLE), (1, 7, 1, SAMPLE)])
    assert (backend.attention.name, device.calls) == (attention, ["upload", "download"])


def busy_steps(engine, *, ahead):
    """Requests that come and go, with every kind of setting. With `ahead`, no result is read until the end."""
    penalized = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.7, presence_penalty=0.3, top_n=2)
    random = SamplingParams(temperature=1.3, top_k=50, top_p=0.9, seed=7, logit_bias=((3, 2.0),))
    marked = SamplingParams(watermark=(0.5, 4.0), frequency_penalty=2.0)
    first = [admit(0, PROMPT[:31], penalized), admit(1, PROMPT[:3], random), admit(2, PROMPT[:9], marked)]
    script = [
        ([(0, 0, 31, SAMPLE), (1, 0, 3, SAMPLE), (2, 0, 8, SCORE)], first),
        # Three rows of one token for a graph of four, which cross into a new block, and one of which is masked.
        ([(0, 31, 1, SAMPLE), (1, 3, 1, SAMPLE | MASKED), (2, 8, 1, SAMPLE)], (), [b"\xf0\x0f"]),
        ([(2, 9, 1, SAMPLE), (0, 32, 1, SAMPLE)],),
        # A chunk before the decodes, which the device has the other way round.
        ([(3, 0, 4, SCORE), (0, 33, 1, SAMPLE), (2, 10, 1, SAMPLE)], [admit(3, PROMPT[:6], SamplingParams(top_n=1))]),
        ([(3, 4, 1, SCORE), (1, 4, 1, SAMPLE)],),
        ([(3, 5, 1, SAMPLE)],),
        # A request that is resumed, output and all, in the slot of another.
        ([(0, 0, 8, SAMPLE), (2, 11, 1, SAMPLE)], [admit(0, [5, 9, 9, 7, 7, 9, 4, 7], penalized, prompt_length=3)]),
        ([(0, 8, 1, SAMPLE), (1, 5, 1, SAMPLE), (2, 12, 1, SAMPLE), (3, 6, 1, SAMPLE)],),
    ]
    if ahead:
        return [wait() for wait in [launch(engine, *arguments) for arguments in script]]
    return [step(engine, *arguments) for arguments in script]


@pytest.fixture(scope="module")
def on_cpu(folder):
    return busy_steps(start_engine(load_backend(folder)), ahead=False)


def assert_same_results(results, references):
    for actual, expected in zip(results, references, strict=True):
        assert (actual.tokens, actual.errors, list(actual.details)) == (expected.tokens, {}, list(expected.details))
        np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-4)
        for row, details in expected.details.items():
            for name, values in vars(details).items():
                np.testing.assert_allclose(getattr(actual.details[row], name), values, atol=1e-4)


@pytest.mark.parametrize(
    "attention", [pytest.param("sdpa", marks=pytest.mark.stand_in), pytest.param("triton", marks=thorough)]
)
def test_steps_launched_ahead_and_replayed_give_what_the_cpu_gives(folder, on_cpu, attention):
    backend = load_cuda(folder, device=(device := CountingDevice()), attention=attention)
    if attention == "sdpa":
        spare_the_interpreter(backend)
    engine = start_engine(backend)
    device.calls.clear()
    assert_same_results(busy_steps(engine, ahead=True), on_cpu)
    assert [int(call[-1]) for call in device.calls if "replay" in call] == [4, 4, 6, 4, 1, 4]

    step(engine, [(1, 6, 1, SAMPLE)])
    device.calls.clear()
    launch(engine, [(0, 9, 1, SAMPLE), (1, 7, 1, SAMPLE)])
    assert device.calls == ["upload", "replay 4", "download"]


def test_more_rows_than_logits_are_made_of_at_once(folder, on_cpu, quick_kernels, monkeypatch):
    monkeypatch.setattr("text_gen.backends.torch.runner.LOGIT_ROWS", 3)
    assert_same_results(busy_steps(start_engine(load_cuda(folder)), ahead=True), on_cpu)


def test_a_row_that_fails_leaves_the_others_and_the_next_step_alone(folder, quick_kernels):
    engine = start_engine(load_cuda(folder))
    admissions = [admit(0, PROMPT), admit(1, PROMPT, SamplingParams(temperature=1))]
    first = launch(engine, [(0, 0, 35, SAMPLE), (1, 0, 35, SAMPLE | MASKED)], admissions, [b""])
    second = launch(engine, [(0, 35, 1, SAMPLE), (1, 35, 1, SAMPLE)])
    result = first()
    assert (list(result.errors), result.spoiled) == ([1], set())
    assert result.errors[1].startswith("the request's constraints allow no next token")
    assert [first().tokens[0], second().tokens[0]] == complete(engine, PROMPT, 2)[0][-2:]


def join(rendezvous, index, seconds=RANK_SECONDS):
    return Distributed(Rank(index, 2), torch.device("cpu"), rendezvous, timedelta(seconds=seconds))


def leave():
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def other_process():
    """One for all tests, since it takes seconds to import torch."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


@pytest.fixture
def on_two_ranks(other_process, tmp_path):
    """Gives what `work(group, *arguments)` returns on each."""

    def run(work, *arguments):
        follower = other_process.apply_async(as_rank, (tmp_path / "rendezvous", 1, work, *arguments))
        return as_rank(tmp_path / "rendezvous", 0, work, *arguments), follower.get(RANK_SECONDS)

    return run


def as_rank(rendezvous, index, work, *arguments):
    try:
        return work(join(rendezvous, index), *arguments)
    finally:
        leave()


def run_cuda(group, folder, attention):
    backend = load_cuda(folder, collectives=group, attention=attention, graph_sizes=(4,))
    if attention == "sdpa":
        spare_the_interpreter(backend)
    results = busy_steps(start_engine(backend, is_driver=group.rank.index == 0), ahead=True)
    return backend.agree_on(100 - group.rank.index), results


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("triton", marks=thorough)])
def test_two_ranks_agree_on_the_cache_and_the_answer(folder, on_cpu, on_two_ranks, attention):
    (blocks, results), (other_blocks, _) = on_two_ranks(run_cuda, folder, attention)
    assert blocks == other_blocks == 99
    assert_same_results(results, on_cpu)


def run_on_cpu(group, folder):
    backend = load_backend(folder, "torch", group.rank, group)
    return complete(start_engine(backend, is_driver=group.rank.index == 0), random_ids(130), 6)


def test_ranks_on_the_cpu_join_through_torch_distributed(tmp_path, on_two_ranks):
    (tokens, logprobs), _ = on_two_ranks(run_on_cpu, save_tiny(tmp_path / "model", attention_bias=True, mlp_bias=True))
    assert_matches(tmp_path / "model", tokens, logprobs, 1e-4)
    assert tokens[130:] == reference_logprobs(load_reference(tmp_path / "model"), tokens)[129:-1].argmax(1).tolist()


def go_on_alone(group):
    if group.rank.index == 0:
        x = torch.zeros(1, 1)
        for use in (group.all_reduce, group.broadcast, lambda x: group.all_gather(x, (1, 1)), lambda _: group.least(1)):
            with pytest.raises(Failure, match=r"The shards cannot reach each other.*another shard has ended"):
                use(x)


def test_a_rank_that_has_gone_is_no_bug_of_the_others(on_two_ranks):
    on_two_ranks(go_on_alone)


def test_a_rank_that_never_comes_is_given_up_at_our_timeout(tmp_path):
    with pytest.raises(Failure, match=r"The shards cannot reach each other.*(?i:timeout)"):
        join(tmp_path / "rendezvous", 0, seconds=0.2)
