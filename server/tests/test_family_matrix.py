"""All that "native" promises, for every family, variant and wrapper. `make test-families` runs it."""

import random

import pytest
from checkpoints import VOCABULARY, assert_matches, random_ids
from drafting import END_IDS, SLOTS, generate, guesser, random_request
from driving import admit, complete, in_group, load_backend, load_cuda, on_ranks, start_engine
from families import FAMILIES, VARIANTS, WRAPPERS, save_case
from paging import Pager, Row
from serving import answer_of, plan_of
from test_quantize import CPU_TOLERANCE, assert_shards_match_float_kernels, rounded

from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, SCORE, Limits

pytestmark = pytest.mark.thorough
# Longer than the cases' windows, than a chunk and than two blocks.
PROMPT = random_ids(90)


@pytest.fixture(scope="module", params=[*FAMILIES, *VARIANTS, *WRAPPERS])
def folder(request, tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("case") / "model", request.param)


def run(engine, chunk=40):
    return complete(engine, PROMPT, 4, chunk)


def start(folder, rank, group):
    backend = load_backend(folder, "cpu", rank, group)
    return Engine(backend, Limits(SLOTS, VOCABULARY, 256, SLOTS * 256), END_IDS, is_driver=rank.index == 0)


def test_it_passes_the_check_and_loads_as_a_shard_does(folder):
    assert plan_of(folder).backend == plan_of(folder, shards=3, quantize="int8").backend == "native"
    assert_matches(folder, *answer_of(folder, dtype="float32"))


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_shards_match_transformers(folder, ranks):
    assert_matches(folder, *on_ranks(folder, ranks, run))


def test_the_torch_back_end_matches_transformers(folder, quick_kernels):
    assert_matches(folder, *run(start_engine(load_cuda(folder))))


def test_chunks_change_no_bit(folder):
    engine = start_engine(load_backend(folder))
    whole = run(engine, len(PROMPT))
    assert_matches(folder, *whole)
    for chunk in (1, 7, 32):
        assert run(engine, chunk) == whole, chunk


class HittingPager(Pager):
    """Gives slot 1 the blocks of keys and values that slot 0 has filled."""

    def _grow(self, row):
        for group, (kind, _, _) in enumerate(self.layout.groups):
            cached = self.tables[0, group] if row.slot == 1 and kind != "state" else {}
            for index in [index for index in self._needed(row, group) if index in cached]:
                self.tables[1, group][index] = cached.pop(index)
                yield 1, group, index, self.tables[1, group][index]
        yield from super()._grow(row)


def test_a_cache_hit_and_a_replay_change_no_bit(folder):
    def on_rank(rank, group):
        pager = HittingPager(start(folder, rank, group))
        snapshots = [pager.free[-1].pop()] if pager.layout.groups[-1].kind == "state" else []
        pager.step([Row(0, 0, 64, 0)], [admit(0, [*PROMPT[:64], 5])], snapshots=[(0, block) for block in snapshots])
        rest, restores = Row(1, 64, 26, SAMPLE | SCORE), [(block, 1) for block in snapshots]
        hit = pager.step([rest], [admit(1, PROMPT)], restores=restores)
        # Slot 0 starts again, in blocks that hold what is left of its last request.
        return hit, pager.step([Row(0, 0, 90, SAMPLE | SCORE)], [admit(0, PROMPT)])

    hit, replayed = in_group(2, on_rank)[0]
    assert (hit.tokens, hit.logprobs) == (replayed.tokens, replayed.logprobs)
    assert hit.details[0].prompt_logprobs == replayed.details[0].prompt_logprobs[64:]


def test_drafts_and_other_requests_change_no_bit(folder):
    def outputs(count, truths=None):
        def on_rank(rank, group):
            rng = random.Random(0)
            requests = [random_request(rng) for _ in range(count)]
            return generate(Pager(start(folder, rank, group)), requests, truths, guesser(rng))

        return in_group(1, on_rank)[0]

    plain = outputs(4)
    assert outputs(3, [[token for token, _, _ in output] for output in plain]) == plain[:3]


def test_quantized_weights_match_transformers(folder, quick_kernels):
    reference = rounded(folder, "int4")
    assert_matches(reference, *run(start_engine(load_backend(folder, quantize="int4"))), CPU_TOLERANCE)
    assert_matches(reference, *run(start_engine(load_cuda(folder, quantize="int4"))))
    assert_shards_match_float_kernels(folder, "int8", 2)
