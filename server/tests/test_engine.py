"""Whole steps on tiny models, without a router."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from checkpoints import load_reference, random_ids, reference_logprobs, save_tiny
from driving import admit, complete, in_group, load_backend, on_ranks, start_engine, step

from text_gen import host
from text_gen.engine.engine import Engine
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits
from text_gen.errors import Failure
from text_gen.layers.split import Rank
from text_gen.sampling.types import SamplingParams

PROMPT = random_ids(130)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), attention_bias=True, mlp_bias=True, shard_size="100KB")


def assert_matches_transformers(folder, tokens, logprobs, tolerance=1e-4):
    expected = reference_logprobs(load_reference(folder), tokens)[:-1]
    np.testing.assert_allclose(logprobs, expected[range(len(expected)), tokens[1:]], atol=tolerance)
    assert tokens[len(PROMPT) :] == expected[len(PROMPT) - 1 :].argmax(1).tolist()


@pytest.mark.parametrize("kind", ["cpu", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tied", [False, True])
def test_llama_matches_transformers(tmp_path, kind, dtype, tied):
    save_tiny(tmp_path, dtype=dtype, tie_word_embeddings=tied, head_dim=20)
    assert_matches_transformers(tmp_path, *complete(start_engine(load_backend(tmp_path, kind)), PROMPT, 6, chunk=110))


@pytest.mark.parametrize("ranks", [2, 4, 7], ids=["uneven", "repeated KV heads", "more ranks than heads"])
def test_any_number_of_ranks_gives_the_same_answer(folder, ranks):
    assert_matches_transformers(folder, *on_ranks(folder, ranks, lambda engine: complete(engine, PROMPT, 6)))


def test_every_head_has_exactly_one_rank():
    for queries, keys in [(9, 3), (32, 8), (4, 4), (71, 1), (8, 2)]:
        for count in range(1, 13):
            shares = [Rank(index, count).heads(queries, keys) for index in range(count)]
            assert [head for own, _ in shares for head in own] == list(range(queries))
            assert all({head // (queries // keys) for head in own} == set(own_keys) for own, own_keys in shares)


def test_a_mixed_step_gives_each_row_what_it_gets_alone(folder):
    engine = start_engine(load_backend(folder))
    alone_tokens, alone_logprobs = complete(engine, PROMPT[:50], 2)
    step(engine, [(1, 0, 50, SAMPLE)], [admit(1, PROMPT[:50])])
    admissions = [admit(0, PROMPT), admit(2, PROMPT[:50], SamplingParams(top_n=2)), admit(3, PROMPT[:9])]
    rows = [(1, 50, 1, SAMPLE), (0, 0, 20, 0), (2, 0, 50, SCORE | SAMPLE), (3, 0, 9, SAMPLE | MASKED)]
    result = step(engine, rows, admissions, masks=[bytes([0, 0b100])])
    assert result.tokens == [alone_tokens[51], alone_tokens[50], 10]
    assert result.logprobs == [alone_logprobs[50], alone_logprobs[49], 0]
    assert list(result.details) == [2]
    assert result.details[2].prompt_logprobs == alone_logprobs[:49]
    assert [len(top) for top in result.details[2].prompt_top] == [2] * 49
    assert result.details[2].top[0][0] == (alone_tokens[50], alone_logprobs[49])


def test_the_default_cache_is_a_quarter_of_free_memory_over_all_ranks(folder, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 4_000_000)

    def run(rank, group):
        backend = load_backend(folder, "cpu", rank, group)
        engine = Engine(backend, Limits(128, 211), [], is_driver=rank.index == 0)
        return *engine.pool_blocks, *backend.cache_layout.block_bytes

    (blocks, first), (other_blocks, second) = in_group(2, run)
    assert first == 2 * second
    assert blocks == other_blocks == 1_000_000 // (first + second)


def test_a_cache_that_cannot_fit_is_refused(folder):
    with pytest.raises(Failure, match=r"4000000000 tokens does not fit.*--max-batch-total-tokens \d+ or less"):
        Engine(load_backend(folder), Limits(1, 211, cache_tokens=4_000_000_000), [], is_driver=True)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("text_gen.shard", ["torch", "transformers"]),
        (
            "text_gen.engine.engine, text_gen.models, text_gen.backends.torch.native",
            ["text_gen._native", "grpc", "triton", "opentelemetry"],
        ),
        ("text_gen.backends.fallback.loading", ["text_gen._native", "grpc", "opentelemetry"]),
    ],
)
def test_imports_stay_light(modules, absent):
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
