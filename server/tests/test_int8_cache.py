"""`--kv-cache-dtype int8` on the CPU and in plain torch. `test_cuda_int8_cache.py` has Triton's kernels."""

import random

import numpy as np
import pytest
import torch
from checkpoints import VOCABULARY, load_reference, random_ids
from drafting import END_IDS, SLOTS, generate, guesser, random_request
from driving import admit, complete, in_group, load_backend, start_engine
from families import marked, save_case
from paging import Pager, Row
from serving import answer_of, plan_of, refusal_of
from test_family_matrix import HittingPager
from test_kernels import ATTENTIONS, BLOCK, CPU, cache_for, ragged, rope
from test_kernels import harness as harness

from text_gen.backends import loading
from text_gen.backends.base import Batch
from text_gen.backends.torch.cache import PagedCache
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, SCORE, Limits
from text_gen.errors import Failure
from text_gen.layers.cache import CacheFormat, CacheLayout
from text_gen.layers.ops import Heads

PROMPT = random_ids(90)
# Windows with shared keys and values, latents, sinks, a key bias, and recurrent state.
CASES = marked(["gemma4_text", "deepseek_v3", "gpt_oss", "gpt2", "qwen3_next"], {"gemma4_text", "deepseek_v3"})


def error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def attention(harness, heads, dtype, x):
    ops = harness.record(lambda ops, x: ops.attend(x, heads), [x.shape[1]], cache_for(heads, dtype, 4))
    return ops.replay(Batch.of_prompt(np.zeros(len(x), np.uint32), BLOCK), x)


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_both_back_ends_round_alike_and_little(harness, kind):
    heads = ATTENTIONS[kind](harness)
    x = harness.random(101, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
    whole, tables = attention(harness, heads, "int8", x), np.array([[2, 0, 3, 1]], np.uint32)
    assert 1e-3 < error(whole, attention(harness, heads, "float32", x)) < 0.02

    layout = CacheLayout.of([heads.cache], CacheFormat.of_torch(BLOCK, 4, int8=True))
    cache = PagedCache(layout, [4], [heads], torch.float32, CPU, int8=True)
    expected = harness.reference(lambda ops, x: ops.attend(x, heads), [x], ragged(tables, {0: range(101)}), cache)
    assert error(whole, expected) < 1e-3

    ops = harness.record(lambda ops, x: ops.attend(x, heads), [x.shape[1]], cache_for(heads, "int8", 4))
    # What a failed request left in the blocks must not reach the next.
    ops.replay(ragged(tables, {0: range(128)}), np.full((128, x.shape[1]), np.nan, "f"))
    for span in (range(15), range(15, 17), range(17, 33), range(33, 34), range(34, 101)):
        np.testing.assert_array_equal(ops.replay(ragged(tables, {0: span}), x[span]), whole[span])


def test_a_large_channel_of_the_keys_does_not_set_their_scale(harness):
    heads, x = Heads(1, 1, 128, 128**-0.5, rope(64)), harness.random(101, 384)
    # Rounded as they are, the other channels would get steps of 0.4, and the result an error of a tenth.
    x[:, 127], x[:, 255] = 0, 50
    assert error(attention(harness, heads, "int8", x), attention(harness, heads, "float32", x)) < 0.035


def test_large_weights_of_a_key_norm_move_to_the_queries_and_change_no_bit(tmp_path, monkeypatch):
    model = load_reference(save_case(tmp_path, "qwen3", attention_bias=False))
    for layer in model.model.layers:
        # These two channels turn together.
        layer.self_attn.k_norm.weight.data[[7, 15]] *= 30
        layer.self_attn.q_norm.weight.data[[7, 15]] /= 30
    model.save_pretrained(tmp_path)
    exact, rounded = (answer_of(tmp_path, kv_cache_dtype=dtype)[1][:29] for dtype in (None, "int8"))
    monkeypatch.setattr(loading, "balancing_factors", lambda *_: {})
    assert answer_of(tmp_path)[1][:29] == exact
    assert error(rounded, exact) < error(answer_of(tmp_path, kv_cache_dtype="int8")[1][:29], exact) / 4


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("case"), request.param)


def score(backend, is_driver=True, chunk=40):
    return complete(start_engine(backend, is_driver), PROMPT, 1, chunk)[1][:-1]


def test_a_model_is_close_to_float32_on_both_back_ends_and_on_two_shards(folder):
    def on_rank(rank, group):
        return score(load_backend(folder, "cpu", rank, group, kv_cache_dtype="int8"), rank.index == 0)

    exact = np.array(score(load_backend(folder)))
    rounded = [score(load_backend(folder, kind, kv_cache_dtype="int8")) for kind in ("cpu", "torch")]
    for logprobs in (*rounded, in_group(2, on_rank)[0]):
        # The median, since a near tie between experts may go the other way.
        assert 1e-4 < np.median(abs(logprobs - exact)) < 0.03
    assert score(load_backend(folder, kv_cache_dtype="int8"), chunk=7) == rounded[0]


def test_cache_hits_drafts_and_other_requests_change_no_bit(folder):
    def start():
        backend = load_backend(folder, kv_cache_dtype="int8")
        return Engine(backend, Limits(SLOTS, VOCABULARY, 256, SLOTS * 256), END_IDS, is_driver=True)

    pager = HittingPager(start())
    snapshots = [pager.free[-1].pop()] if pager.layout.groups[-1].kind == "state" else []
    pager.step([Row(0, 0, 64, 0)], [admit(0, [*PROMPT[:64], 5])], snapshots=[(0, block) for block in snapshots])
    hit = pager.step([Row(1, 64, 26, SAMPLE | SCORE)], [admit(1, PROMPT)], restores=[(block, 1) for block in snapshots])
    replayed = pager.step([Row(0, 0, 90, SAMPLE | SCORE)], [admit(0, PROMPT)])
    assert hit.details[0].prompt_logprobs == replayed.details[0].prompt_logprobs[64:]

    def outputs(count, truths=None):
        rng = random.Random(0)
        return generate(Pager(start()), [random_request(rng) for _ in range(count)], truths, guesser(rng))

    plain = outputs(3)
    assert outputs(2, [[token for token, _, _ in output] for output in plain]) == plain[:2]


def test_the_plan_has_the_cache_that_the_shard_makes(folder):
    plan = plan_of(folder, kv_cache_dtype="int8", cache_tokens=4096)
    layout = load_backend(folder, dtype=None, kv_cache_dtype="int8").cache_layout
    assert plan.shards[0].cache_bytes == layout.total_bytes(128, slots=128)
    assert "about 4096 tokens in 8 bits" in str(plan)


def test_a_paged_model_from_transformers_takes_it(tmp_path):
    folder = save_case(tmp_path, "arcee")
    exact, rounded = (load_backend(folder, "fallback", kv_cache_dtype=dtype) for dtype in (None, "int8"))
    # Heads of 12: four bytes a value, or one and a scale.
    assert (exact.cache_layout.block_bytes, rounded.cache_layout.block_bytes) == ((384 * 48,), (384 * 16,))
    assert plan_of(folder, kv_cache_dtype="int8", cache_tokens=32).shards[0].cache_bytes == 384 * 16
    assert 1e-4 < np.median(abs(np.subtract(score(rounded), score(exact)))) < 0.03
    assert "which is float32. Pass --dtype float16 too" in refusal_of(folder, kv_cache_dtype="float16")


def test_a_model_with_its_own_cache_is_refused(tmp_path):
    folder = save_case(tmp_path, "mpt")
    assert refusal_of(folder, kv_cache_dtype="int8").startswith("--kv-cache-dtype cannot give this model")
    with pytest.raises(Failure, match="--kv-cache-dtype cannot give this model"):
        load_backend(folder, "fallback", kv_cache_dtype="int8")
