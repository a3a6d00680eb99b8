"""How layers are cut into groups and pools, how large those get, and that a window needs nothing behind it."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import VOCABULARY, assert_matches, edit_json, random_ids
from driving import admit, complete, load_backend, start_engine
from families import save_case
from paging import Pager, Row, ids
from serving import plan_of, refusal_of

from text_gen import _native, host
from text_gen.backends.base import Batch
from text_gen.backends.cpu.cache import BLOCK_SIZE, CpuCache, cpu_cache_layout
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, SCORE, Limits
from text_gen.layers.cache import CacheFormat, CacheLayout, KvSpec, StateSpec
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank

FORM = CacheFormat(block_size=32, item_bytes=2)


def interleaved(layers, period, window=(8, 256, 1024), full=(8, 256)):
    return [KvSpec(*(window if (index + 1) % period else full)) for index in range(layers)]


@pytest.mark.parametrize(
    ("specs", "groups", "padding"),
    [
        (interleaved(32, 1), {"full": 1}, 0),
        (interleaved(32, 99), {"window": 1}, 0),
        (interleaved(42, 2), {"window": 1, "full": 1}, 0),
        (interleaved(48, 6), {"window": 5, "full": 1}, 0),
        (interleaved(34, 6), {"window": 6, "full": 1}, 1 / 34),
        (interleaved(62, 6), {"window": 11, "full": 2}, 3 / 62),
        (interleaved(60, 6, (16, 256, 1024), (4, 512)), {"window": 10, "full": 1}, 0),
        (interleaved(15, 5, (1, 256, 512), (1, 512)), {"window": 2, "full": 1}, 0),
    ],
    ids=["full", "window", "1:1", "5:1", "29:5", "52:10", "smaller full layers", "larger full layers"],
)
def test_attention_layers_share_one_pool_in_few_groups_with_little_padding(specs, groups, padding):
    layout = CacheLayout.of(specs, FORM)
    assert Counter(group.kind for group in layout.groups) == groups
    (block_bytes,) = layout.block_bytes
    needed = sum(2 * 32 * spec.num_kv_heads * spec.head_dim * 2 for spec in specs)
    assert len(layout.groups) * block_bytes / needed - 1 == pytest.approx(padding)


def test_where_no_grouping_is_tight_a_long_request_is_padded_least():
    """As in Gemma 4 26B, the five full layers are as large as two and a half of the others."""
    specs = interleaved(30, 6, full=(2, 512))
    layout = CacheLayout.of(specs, FORM)
    needed = sum(spec.block_bytes(FORM) * (spec.window or 32_768) // 32 for spec in specs)
    assert layout.total_bytes(layout.least_blocks(32_768), slots=1) < 1.1 * needed


def test_layers_never_overlap_and_all_ranks_have_the_same_groups_and_pools():
    for seed in range(200):
        rng = random.Random(seed)
        shapes = [(rng.randint(1, 8), rng.choice([64, 80, 256]), rng.choice([None, 128, 4096])) for _ in range(3)]
        layers, count = [rng.choice([*shapes, None]) for _ in range(rng.randint(1, 40))], rng.randint(1, 5)
        layouts = []
        for rank in (Rank(index, count) for index in range(count)):
            specs = [
                KvSpec(len(rank.heads(shape[0], shape[0])[1]), *shape[1:], total_kv_heads=shape[0])
                if shape
                else StateSpec(len(rank.share(1000)), 1000)
                for shape in layers
            ]
            layouts.append(layout := CacheLayout.of(specs, FORM))
            ends = Counter()
            for spec in specs:
                group, pool, offset, size = layout.placements[spec]
                kind = "state" if isinstance(spec, StateSpec) else "window" if spec.window else "full"
                assert layout.groups[group] == (kind, getattr(spec, "window", None), pool), seed
                assert ends[group] <= offset and offset + size <= layout.block_bytes[pool], seed
                assert size == spec.block_bytes(FORM)
                ends[group] = offset + size
        assert len({(layout.groups, layout.pool_blocks(50, 16)) for layout in layouts}) == 1, seed


@pytest.mark.parametrize(
    ("state_values", "blocks", "states"),
    [(15 << 20, 96_000, 384), (15 << 20, 960, 10), (15 << 20, 1, 2), (40_960, 96_000, 24_000), (100, 50, 178)],
    ids=["three a slot", "half of the memory", "at least two", "a share for snapshots", "one a slot and a block"],
)
def test_recurrent_state_has_a_pool_that_follows_the_size_of_the_cache(state_values, blocks, states):
    layout = CacheLayout.of([StateSpec(state_values), *(KvSpec(2, 256) for _ in range(10))], FORM)
    assert layout.groups == (("full", None, 0), ("state", None, 1))
    assert layout.pool_blocks(blocks, slots=128) == (blocks, states)
    assert layout.total_bytes(blocks, 128) == blocks * 655_360 + states * 4 * state_values
    assert layout.pool_blocks(layout.useful_blocks(128, 64), 128)[1] >= 384


def test_a_window_leaves_its_blocks_to_the_full_layers():
    layout = CacheLayout.of(interleaved(48, 6), FORM)
    # Of 600 blocks, each of five windows holds 33.
    assert layout.longest(100, 10**6) == (600 - 5 * 33) * 32
    assert layout.longest(20, 10**6) == 20 * 32


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("mistral"), "mistral")


def test_a_window_serves_a_sequence_that_is_longer_than_the_cache(mistral):
    pager = Pager(Engine(load_backend(mistral), Limits(1, VOCABULARY, cache_tokens=96), [], is_driver=True))
    assert pager.engine.pool_blocks == (3,)
    tokens, logprobs = random_ids(440), []
    for start, count in [*((start, 40) for start in range(0, 440, 40)), *((start, 1) for start in range(440, 511))]:
        row = Row(0, start, count, SCORE | SAMPLE * (start + count >= 440))
        result = pager.step([row], [] if start else [admit(0, tokens)])
        logprobs += (result.details[0].prompt_logprobs if result.details else []) + result.logprobs
        tokens += result.tokens
    assert_matches(mistral, tokens, logprobs)
    whole_tokens, whole_logprobs = complete(start_engine(load_backend(mistral)), tokens[:250], 1)
    assert whole_tokens[:250] == tokens[:250] and whole_logprobs[:249] == logprobs[:249]


def test_the_check_counts_only_the_window(mistral):
    assert plan_of(mistral, cache_tokens=64).max_total_tokens == 512
    assert plan_of(mistral, cache_tokens=64, max_total_tokens=500, max_input_tokens=499).cache_tokens == 64
    assert refusal_of(mistral, cache_tokens=32, max_total_tokens=500) == (
        "--max-total-tokens is too high: it is 500, but a cache of 32 tokens serves requests of at most 32. "
        "Pass --max-total-tokens 32 or less, or --max-batch-total-tokens 64."
    )


def test_the_check_refuses_a_request_that_full_layers_cannot_hold(tmp_path):
    folder = save_case(tmp_path, "mistral alternating")
    assert plan_of(folder, cache_tokens=128).max_total_tokens == 192
    assert "at most 192. Pass --max-total-tokens 192 or less, or --max-batch-total-tokens 160" in refusal_of(
        folder, cache_tokens=128, max_total_tokens=193
    )
    assert "must fit 192 tokens, which is what the cache serves" in refusal_of(
        folder, cache_tokens=128, max_input_tokens=192
    )


@pytest.mark.parametrize("case", ["llama", "mistral", "gemma2"])
def test_the_plan_has_the_default_cache_of_the_shard(tmp_path, case, monkeypatch):
    edit_json(save_case(tmp_path, case) / "config.json", max_position_embeddings=20_000)
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 34)
    plan, backend = plan_of(tmp_path, slots=4), load_backend(tmp_path, dtype=None)
    engine = Engine(backend, Limits(4, VOCABULARY), [], is_driver=True)
    assert plan.shards[0].cache_bytes == np.dot(engine.pool_blocks, engine.cache_layout.block_bytes)
    # A window has two blocks for each slot, and room for the chunks of two steps.
    window, full = 4 * 2 + 256, 4 * 625
    assert engine.pool_blocks[0] == {"mistral": window, "gemma2": window + full}.get(case, full)


def record(instruction_set, dtype, layers, blocks):
    """A program that attends in each layer to an input of its own, and outputs the last."""
    layout = cpu_cache_layout([heads.cache for heads in layers], dtype)
    ops = Recorder(Weights(_native.Cpu(instruction_set, 2), {}, {}), cache=CpuCache(dtype, layout, [blocks]))
    widths = [
        (heads.num_heads + (0 if heads.kv_source else 2 * heads.num_kv_heads)) * heads.head_dim for heads in layers
    ]
    for x, heads in zip([ops.input(width) for width in widths], layers, strict=True):
        ops.attend(x, heads)
    return ops, layout


def batch_of(span, tables):
    positions, rows = ids(span), ids(range(len(span)))
    return Batch(ids([0]), ids([span.start]), ids([len(span)]), *[positions] * 4, ids([tables]), rows)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("dtype", ["float32", None])
@pytest.mark.parametrize("window", [1, 32, 33, 45])
def test_attention_reads_no_block_behind_its_window(instruction_set, dtype, window):
    # In a block that the two share, the keys of the first lie over both the keys and the values of the second.
    layers = Heads(1, 1, 64, 0.1), Heads(3, 1, 32, 0.2, window=window)
    ops, layout = record(instruction_set, dtype, layers, 13)
    assert [layout.placements[heads.cache][:3] for heads in layers] == [(0, 0, 0), (1, 0, 0)]
    rng = np.random.default_rng(0)
    poison, x = np.full((192, 192), np.nan, "f"), rng.standard_normal((192, 160), np.float32)
    theirs, own, poisoned = list(range(6)), list(range(6, 12)), 12
    ops.replay(batch_of(range(BLOCK_SIZE), [[poisoned], [0]]), poison[:BLOCK_SIZE], x[:BLOCK_SIZE])
    expected = ops.replay(batch_of(range(192), [theirs, own]), poison, x)
    assert np.isfinite(expected).all()

    def replay(span, stale):
        batch = batch_of(span, [theirs, [poisoned] * stale + own[stale:]])
        return ops.replay(batch, poison[span], x[span])

    for start in range(192):
        for span in (range(start, start + 1), range(start, min(start + 14, 192))):
            np.testing.assert_array_equal(replay(span, max(start + 1 - window, 0) // BLOCK_SIZE), expected[span])
    if window > 1:
        assert np.isnan(replay(range(160, 161), 5)).all()


def test_layers_that_share_keys_and_values_cache_them_once():
    first = Heads(4, 2, 16, 0.25, window=40)
    shared, layout = record("portable", "float32", [first, replace(first, kv_source=first)], 3)
    alone, own_layout = record("portable", "float32", [first], 3)
    assert layout.block_bytes == own_layout.block_bytes
    rng = np.random.default_rng(0)
    qkv, queries = rng.standard_normal((70, 128), np.float32), rng.standard_normal((70, 64), np.float32)
    for span in (range(50), range(50, 70)):
        batch, joined = batch_of(span, [[2, 0, 1]]), np.hstack([queries[span], qkv[span, 64:]])
        np.testing.assert_array_equal(shared.replay(batch, qkv[span], queries[span]), alone.replay(batch, joined))
