"""A hybrid's recurrent state through chunks, snapshots and replays. test_drafts.py rolls it back."""

import random

import numpy as np
import pytest
import torch
from checkpoints import VOCABULARY, assert_matches, edit_json, random_ids
from driving import admit, complete, in_group, load_backend, on_ranks, start_engine
from families import save_case
from paging import Pager, Row, ids
from serving import answer_of

from text_gen import _native
from text_gen.backends.base import Batch
from text_gen.backends.cpu.cache import CpuCache, cpu_cache_layout
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.loading import MatrixValues
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, SCORE, Limits
from text_gen.layers.ops import Convolution
from text_gen.layers.weights import Linear, Matrix

PROMPT = random_ids(90)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize(("channels", "taps", "activation"), [(77, 3, "identity"), (2100, 4, "silu"), (5, 1, "silu")])
def test_a_convolution_has_the_same_bits_wherever_chunks_end_and_drafts_fail(
    instruction_set, channels, taps, activation
):
    rng, length = np.random.default_rng(0), 60
    weight, bias, x = (
        rng.standard_normal(shape, np.float32) for shape in [(channels, taps), channels, (3, length, channels)]
    )
    filters = Matrix((Linear("filters", channels, taps, bias=True, depthwise=True).whole(),), activation)
    convolution = Convolution(filters)
    weights = Weights.pack(_native.Cpu(instruction_set, 3), [(filters, MatrixValues([weight], "float32", bias))], ())
    ops = Recorder(weights, cache=CpuCache("float32", cpu_cache_layout([convolution.cache], "float32"), [3]))
    ops.apply(convolution, ops.input(channels))

    def run(rows, draft_counts=()):
        """`rows` are the start and the inputs of each sequence."""
        counts, everything = ids([len(own) for _, own in rows]), np.concatenate([own for _, own in rows])
        each, tables = ids(range(len(everything))), ids([2, 0, 1]).reshape(3, 1, 1)
        starts = ids([start for start, _ in rows])
        batch = Batch(ids(range(3)), starts, counts, *[each] * 4, tables, each, ids(draft_counts))
        return np.split(ops.replay(batch, everything), counts.cumsum()[:-1])

    run([(0, np.full_like(own, np.nan)) for own in x])
    whole = np.stack(run([(0, own) for own in x]))
    padded = torch.nn.functional.pad(torch.from_numpy(x).transpose(1, 2), (taps - 1, 0))
    expected = torch.conv1d(padded, torch.from_numpy(weight)[:, None], torch.from_numpy(bias), groups=channels)
    expected = torch.nn.functional.silu(expected) if activation == "silu" else expected
    np.testing.assert_allclose(whole, expected.transpose(1, 2), atol=1e-5)

    for seed in range(5):
        choose, done = random.Random(seed), [0, 0, 0]
        while max(done) <= length - 12:
            known, accepted, rejected = ([choose.randint(least, 6) for _ in done] for least in (1, 0, 0))
            ends = np.sum([done, known, accepted], axis=0)
            wrong = [np.full((count, channels), np.nan, "f") for count in rejected]
            rows = [(done[i], np.concatenate([x[i, done[i] : ends[i]], wrong[i]])) for i in range(3)]
            for i, out in enumerate(run(rows, np.add(accepted, rejected))):
                np.testing.assert_array_equal(out[: ends[i] - done[i]], whole[i, done[i] : ends[i]])
            ops.accept_drafts(ids(accepted))
            done = ends


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("lfm2"), "lfm2 biased")


def test_chunks_of_any_size_give_the_same_bits(folder):
    engine = start_engine(load_backend(folder))
    whole = complete(engine, PROMPT, 6, chunk=90)
    assert_matches(folder, *whole)
    for chunk in (1, 2, 3, 7, 32):
        assert complete(engine, PROMPT, 6, chunk) == whole


@pytest.mark.parametrize("ranks", [3, 7])
def test_any_number_of_ranks_gives_the_same_answer(folder, ranks):
    assert_matches(folder, *on_ranks(folder, ranks, lambda engine: complete(engine, PROMPT, 6)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sequence_goes_on_from_a_snapshot_or_a_replay_as_if_it_had_never_stopped(folder, ranks):
    def run(rank, group):
        backend = load_backend(folder, "cpu", rank, group)
        pager = Pager(Engine(backend, Limits(4, VOCABULARY, 256), [], is_driver=rank.index == 0))
        snapshot, rest = pager.free[1].pop(), Row(0, 64, 26, SAMPLE | SCORE)
        pager.step([Row(0, 0, 64, 0)], [admit(0, PROMPT)], snapshots=[(0, snapshot)])
        uninterrupted = pager.step([rest])
        # Slot 0 keeps the keys and values of the prefix, while its state has moved on.
        restored = pager.step([rest], restores=[(snapshot, 0)])
        not_restored = pager.step([rest])
        # The replay is given the state block of another request, and finds that request's state in it.
        replayed = pager.step([Row(0, 0, 90)], [admit(0, PROMPT)])
        return uninterrupted, restored, not_restored, replayed

    uninterrupted, restored, not_restored, replayed = in_group(ranks, run)[0]
    assert restored == uninterrupted != not_restored
    assert (replayed.tokens, replayed.logprobs) == (uninterrupted.tokens, uninterrupted.logprobs)


def test_a_snapshot_after_drafts_holds_only_the_accepted_ones(folder):
    tokens, logprobs = complete(start_engine(load_backend(folder)), PROMPT, 4)
    pager = Pager(Engine(load_backend(folder), Limits(4, VOCABULARY, 256), [], is_driver=True))
    snapshot, drafts = pager.free[1].pop(), (*tokens[90:92], (tokens[92] + 1) % VOCABULARY, 1)
    first = pager.step([Row(0, 0, 90, SAMPLE, drafts)], [admit(0, PROMPT)], snapshots=[(0, snapshot)])
    assert first.tokens == tokens[90:93]
    assert pager.step([Row(0, 92, 1)]).logprobs == logprobs[-1:]
    assert pager.step([Row(0, 92, 1)], restores=[(snapshot, 0)]).logprobs == logprobs[-1:]


@pytest.mark.parametrize("tied", [False, True])
def test_the_spellings_of_the_published_configs_are_read(tmp_path, tied):
    path = save_case(tmp_path, "lfm2" if tied else "lfm2 no attention") / "config.json"
    spellings = {"tie_word_embeddings": not tied, "tie_embedding": tied, "intermediate_size": 999, "block_ff_dim": 100}
    edit_json(path, **spellings, rope_parameters=..., rope_theta=500.0)
    assert_matches(tmp_path, *answer_of(tmp_path))


def test_a_stored_head_that_differs_overrules_the_published_spelling(tmp_path):
    expected = answer_of(save_case(tmp_path, "lfm2 no attention"))
    edit_json(tmp_path / "config.json", tie_embedding=True)
    assert answer_of(tmp_path) == expected
