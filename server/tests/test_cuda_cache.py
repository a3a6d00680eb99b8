"""Windows, recurrent state and drafts on the torch runner, against transformers and the CPU back end."""

import random

import numpy as np
import pytest
import torch
from checkpoints import LLAMA, VOCABULARY, assert_matches, load_reference, random_ids, reference_logprobs, save_tiny
from doubles import QUICK_ATTENTION, CountingDevice, spare_the_interpreter
from drafting import END_IDS, FEW, SLOTS, generate, guesser, only, random_request
from driving import admit, complete, in_group, load_backend, load_cuda, load_from_transformers, start_engine
from families import FOREIGN, save_case
from paging import Pager, Row

from text_gen.backends.torch.collectives import SharedMemory
from text_gen.engine.engine import Engine
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits
from text_gen.sampling.types import SamplingParams

PROMPT = random_ids(90)
thorough = pytest.mark.thorough
SCANNING = [pytest.param(case, marks=thorough) for case in ("qwen3_5_text", "granitemoehybrid dense")]


class PoisonedDevice(CountingDevice):
    """A block holds NaN until it is written, as if a request that failed had left it."""

    def zeros(self, size, dtype):
        zeros = super().zeros(size, dtype)
        return zeros.fill_(torch.nan) if dtype.is_floating_point else zeros


def load(folder, case, device=None, collectives=None, attention="sdpa"):
    device, is_quick = device or PoisonedDevice(), attention == "sdpa"
    attention = QUICK_ATTENTION if is_quick else attention
    if case in FOREIGN:
        return load_from_transformers(folder, "float32", device, collectives, attention=attention)
    backend = load_cuda(folder, "float32", device, collectives, attention=attention, graph_sizes=(2, 16))
    if is_quick:
        spare_the_interpreter(backend)
    return backend


def start(backend, slots=SLOTS, cache_tokens=SLOTS * 256, is_driver=True):
    limits = Limits(slots, VOCABULARY, cache_tokens=cache_tokens, step_tokens=16)
    return Pager(Engine(backend, limits, END_IDS, is_driver=is_driver))


def run_through(pager, prompt, chunk, new_tokens):
    tokens, logprobs, length = list(prompt), [], len(prompt)
    spans = [(start, min(chunk, length - start)) for start in range(0, length, chunk)]
    for first, count in spans + [(length + index, 1) for index in range(new_tokens - 1)]:
        row = Row(0, first, count, SCORE | SAMPLE * (first + count >= length))
        result = pager.step([row], [] if first else [admit(0, prompt)])
        logprobs += (result.details[0].prompt_logprobs if result.details else []) + result.logprobs
        tokens += result.tokens
    return tokens, logprobs


@pytest.mark.parametrize(
    ("case", "attention"),
    [("mistral", "sdpa"), ("starcoder2", "sdpa"), pytest.param("mistral", "triton", marks=thorough)],
)
def test_a_window_serves_a_prompt_four_times_the_size_of_the_cache(tmp_path, case, attention):
    pager = start(load(save_case(tmp_path, case), case, attention=attention), 1, cache_tokens=96)
    assert pager.engine.pool_blocks == (3,)
    assert_matches(tmp_path, *run_through(pager, random_ids(400), 40, 20))


def test_so_does_the_flash_adapter(tmp_path, flash_attn, without_triton):
    save_tiny(tmp_path, "mistral", **LLAMA | {"head_dim": 16, "sliding_window": 20, "max_position_embeddings": 2100})
    backend = load_cuda(tmp_path, "float16", PoisonedDevice(), attention="flash")
    tokens, logprobs = run_through(start(backend, 1, cache_tokens=512), random_ids(2040), 150, 35)
    expected = reference_logprobs(load_reference(tmp_path), tokens)
    np.testing.assert_allclose(logprobs, expected[range(len(logprobs)), tokens[1:]], atol=0.03)
    assert backend.graph_sizes == [1, 4]


@pytest.mark.parametrize(
    ("case", "attention"),
    [("gemma2", "sdpa"), ("cohere2", "sdpa"), pytest.param("gemma2", "triton", marks=thorough)],
)
def test_blocks_pass_from_a_window_to_the_full_layers(tmp_path, case, attention):
    pager = start(load(save_case(tmp_path, case), case, attention=attention), 1, cache_tokens=160)
    assert (pager.engine.pool_blocks, [group.kind for group in pager.layout.groups]) == ((10,), ["window", "full"])
    assert_matches(tmp_path, *run_through(pager, random_ids(200), 40, 16))


def assert_close(outputs, references):
    for output, reference in zip(outputs, references, strict=True):
        for (token, logprob, top), (expected_token, expected_logprob, expected_top) in zip(
            output, reference, strict=True
        ):
            assert (token, logprob) == (expected_token, pytest.approx(expected_logprob, abs=2e-4))
            assert dict(top or ()) == pytest.approx(dict(expected_top or ()), abs=2e-4)


@pytest.mark.parametrize(("ranks", "logit_rows"), [(1, 128), (2, 5)])
@pytest.mark.parametrize("case", ["mistral alternating", "lfm2 biased", "cohere2", *SCANNING])
def test_random_drafts_change_no_token(tmp_path, quick_kernels, loading_in_turns, monkeypatch, case, ranks, logit_rows):
    monkeypatch.setattr("text_gen.backends.torch.runner.LOGIT_ROWS", logit_rows)
    rng, folder, devices = random.Random(ranks), save_case(tmp_path, case), [PoisonedDevice() for _ in range(ranks)]
    requests = [random_request(rng) for _ in range(SLOTS)]
    plain = generate(start(load_backend(folder, "fallback" if case in FOREIGN else "cpu")), requests, None, None)

    def run(rank, group):
        backend = load(folder, case, devices[rank.index], SharedMemory(rank, group))
        truths = [[token for token, _, _ in output] for output in plain]
        return generate(start(backend, is_driver=rank.index == 0), requests, truths, guesser(random.Random(0)))

    assert_close(in_group(ranks, run)[0], plain)


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("triton", marks=thorough)])
def test_drafts_follow_a_token_that_the_host_has_not_seen_and_replay_in_a_graph(tmp_path, attention):
    folder, device = save_case(tmp_path, "mistral alternating"), PoisonedDevice()
    words = tuple(zip(FEW, FEW[3:], strict=False))
    params = SamplingParams((0.5, 2.0), 1.3, 0.4, allowed_token_ids=FEW, bad_words=words, temperature=1.0, seed=3)
    on_cpu, pager = start(load_backend(folder)), start(load(folder, "mistral", device, attention=attention))
    plain = [on_cpu.step([Row(0, 0, 30)], [admit(0, PROMPT[:30], params)])]
    plain += [on_cpu.step([Row(0, 30 + index, 1)]) for index in range(8)]
    tokens = [result.tokens[0] for result in plain]

    results = [pager.step([Row(0, 0, 30)], [admit(0, PROMPT[:30], params)])]
    device.calls.clear()
    for first, drafts in ((30, (*tokens[1:3], 0, 5)), (33, ()), (34, ()), (35, tuple(tokens[6:8]))):
        results.append(pager.step([Row(0, first, 1, SAMPLE, drafts)]))
    assert [call for call in device.calls if "replay" in call] == ["replay 16", "replay 2", "replay 2", "replay 16"]
    assert [token for result in results for token in result.tokens] == tokens
    logprobs = [logprob for result in results for logprob in result.logprobs]
    np.testing.assert_allclose(logprobs, [result.logprobs[0] for result in plain], atol=1e-4)


@pytest.mark.stand_in
@pytest.mark.parametrize("case", ["mistral alternating", "lfm2 biased"])
def test_every_rank_learns_of_a_fault_among_drafts(tmp_path, quick_kernels, case):
    folder, flags = save_case(tmp_path, case), SAMPLE | MASKED

    def run(rank, group):
        pager = start(load(folder, case, None, SharedMemory(rank, group)), is_driver=rank.index == 0)
        # A sample that fails has token 0 on the device, and so does the draft at its position.
        rows = [Row(0, 0, 5, flags, (7, 0, 9)), Row(1, 0, 5, flags, (0,)), Row(2, 0, 5, flags)]
        masks = [only(7), b"", only(9), only(9), b"", only(9), only(7)]
        first = pager.step(rows, [admit(slot, PROMPT[:5]) for slot in range(3)], masks)
        return first, pager.step([Row(0, 5, 1), Row(2, 5, 1)])

    first, second = in_group(2, run)[0]
    assert (first.token_counts, first.tokens[::2], list(first.errors)) == ([1, 1, 1], [7, 7], [1])
    assert second.logprobs[0] == pytest.approx(second.logprobs[1], abs=1e-5) and not second.errors


@pytest.mark.parametrize("case", ["mistral", "lfm2 biased"])
def test_a_rejected_draft_that_is_not_finite_leaves_no_trace(tmp_path, quick_kernels, case):
    model = load_reference(save_case(tmp_path / "sound", case))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[200] = np.nan
    model.config.tie_word_embeddings = False
    model.save_pretrained(tmp_path)
    pager, params = start(load(tmp_path, case)), SamplingParams(allowed_token_ids=FEW)
    admissions = [admit(slot, [1, 2, 3], params) for slot in range(2)]
    first = pager.step([Row(0, 0, 3), Row(1, 0, 3, SAMPLE, (200, 200))], admissions)
    second = pager.step([Row(0, 3, 1), Row(1, 3, 1), Row(2, 0, 1)], [admit(2, [200])])
    for result, failed in ((first, set()), (second, {2})):
        assert result.logprobs[0] == pytest.approx(result.logprobs[1], abs=1e-5) and set(result.errors) == failed


@pytest.mark.parametrize("case", ["lfm2 biased", "lfm2 no attention", *SCANNING])
def test_states_are_snapshotted_after_accepted_drafts_and_restored(tmp_path, quick_kernels, case):
    tokens, logprobs = complete(start_engine(load_backend(save_case(tmp_path, case))), PROMPT, 4)
    pager = start(load(tmp_path, case))
    early, late = pager.free[-1].pop(), pager.free[-1].pop()
    pager.step([Row(0, 0, 64, 0)], [admit(0, PROMPT)], snapshots=[(0, early)])
    drafts = (*tokens[90:92], (tokens[92] + 1) % VOCABULARY, 1)
    assert pager.step([Row(0, 64, 26, SAMPLE, drafts)], snapshots=[(0, late)]).tokens == tokens[90:93]
    is_right = pytest.approx(logprobs[-1:], abs=1e-4)
    assert pager.step([Row(0, 92, 1)]).logprobs == is_right
    assert pager.step([Row(0, 92, 1)], restores=[(late, 0)]).logprobs == is_right
    assert pager.step([Row(0, 92, 1)]).logprobs != is_right
    again = pager.step([Row(0, 64, 26, SAMPLE | SCORE)], restores=[(early, 0)])
    np.testing.assert_allclose(again.details[0].prompt_logprobs, logprobs[64:89], atol=1e-4)
