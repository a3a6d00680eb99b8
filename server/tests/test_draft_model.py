"""A draft model proposes what it would generate itself, and changes nothing of the model's output."""

import json

import numpy as np
import pytest
from checkpoints import LLAMA, VOCABULARY, random_ids, save_tiny
from driving import admit, describe
from families import save_case
from paging import Row, ids
from proposing import generate, on_each_rank, random_requests, start, use_quick_kernels

from text_gen.backends.base import Batch
from text_gen.backends.draft import DraftModel
from text_gen.backends.loading import Loader
from text_gen.check.memory import Machine
from text_gen.check.run import Refusal, check
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import locate
from text_gen.checkpoint.tensors import read_tensors
from text_gen.engine.catch_up import CatchUp
from text_gen.engine.messages import SAMPLE, Lookahead, Step
from text_gen.layers.split import Rank
from text_gen.options import CheckOptions, ShardOptions
from text_gen.shard.backend import load_backend

SETUPS = [("cpu", 1), ("cpu", 2), ("torch", 1), pytest.param("torch", 2, marks=pytest.mark.thorough)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    cases = {"windows": "mistral alternating", "hybrid": "lfm2", "foreign": "gptj"}
    folders = {name: save_case(tmp_path_factory.mktemp(name), case) for name, case in cases.items()}
    small = LLAMA | {"hidden_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
    for name, size in (("fewer ids", VOCABULARY - 9), ("more ids", VOCABULARY + 9)):
        folders[name] = save_tiny(tmp_path_factory.mktemp("small"), **small, vocab_size=size)
    return folders


@pytest.fixture(autouse=True)
def no_interpreter(monkeypatch):
    use_quick_kernels(monkeypatch)


def starter(kind, folder, draft_folder=None, **options):
    def load(folder, rank):
        return DraftModel(model := describe(folder, rank), Loader(model, read_tensors(folder)))

    return lambda rank, group: start(
        kind, *load(folder, rank), rank, group, draft_folder and load(draft_folder, rank), **options
    )


@pytest.mark.parametrize(("kind", "ranks"), SETUPS)
def test_a_model_that_is_its_own_draft_is_always_right(folders, kind, ranks):
    """So it has the settings, the noise and the whole cache, also after pauses and in blocks that are used again."""

    def work(step):
        runs = ((0, 1.0), (1, 0.15), (2, 0.5))
        return [output for seed, share in runs for output in generate(step, random_requests(seed), share)]

    for tokens, logprobs, proposals in on_each_rank(ranks, starter(kind, folders["windows"], folders["windows"]), work):
        assert proposals
        for known, (proposed, probabilities) in proposals.items():
            count = len(tokens[known:][: len(proposed)])
            assert proposed[:count] == tokens[known:][:count]
            np.testing.assert_allclose(np.log(probabilities[:count]), logprobs[known:][:count], atol=1e-3)


@pytest.mark.parametrize(("kind", "ranks"), SETUPS[:3])
@pytest.mark.parametrize(("model", "draft"), [("windows", "fewer ids"), ("hybrid", "more ids")])
def test_another_draft_model_changes_no_output(folders, kind, ranks, model, draft):
    requests = random_requests(3)
    plain = on_each_rank(ranks, starter(kind, folders[model]), lambda step: generate(step, requests, 0))
    drafted = on_each_rank(
        ranks, starter(kind, folders[model], folders[draft]), lambda step: generate(step, requests, 1)
    )
    for one, other in zip(plain, drafted, strict=True):
        assert one.tokens == other.tokens and len(other.proposals) > 10
        np.testing.assert_allclose(one.logprobs, other.logprobs, rtol=0, atol=0 if kind == "cpu" else 1e-4)


def test_a_long_backlog_takes_several_steps_and_an_unsure_proposal_stops(folders):
    pager = starter("cpu", folders["windows"], folders["windows"], step_tokens=40)(Rank(), None)
    pager.step([Row(0, 0, 100)], [admit(0, random_ids(100))])
    results = [pager.step([Row(0, start, 1, lookahead=4)]) for start in range(100, 104)]
    assert [len(result.proposals) for result in results] == [0, 0, 1, 1]
    assert results[2].proposals[0].tokens[0] == results[3].tokens[0]

    row = ids([0]), ids([104]), ids([1]), bytes([SAMPLE])
    step = Step([], ids([]).reshape(0, 4), *row, lookaheads=[Lookahead(0, 4, 0.6, 0.6, min_chance=0.4)])
    assert len(pager.engine.launch(step, list)().proposals[0].tokens) == 2


def test_shared_blocks_are_caught_up_on_once():
    tables = ids([[[0, 1, 2]], [[0, 1, 3]]])
    catch_up, both = CatchUp(tables, [0], blocks=4, block_size=4), [(0, 11), (1, 10)]
    assert list(catch_up.plan(both, 100)) == [(1, range(10))]
    assert list(catch_up.plan(both, 100)) == [(1, range(9, 10)), (0, range(8, 11))]
    # Block 0 goes to another sequence.
    catch_up.forget_new_blocks(Batch.of_prompt(ids([5, 5]), block_size=4))
    assert list(catch_up.plan([(0, 3)], 100)) == [(0, range(3))]


def plan_of(folder, draft, scratch, **flags):
    options = CheckOptions(model=str(folder), draft_model=draft and str(draft), **flags)
    return check(locate(str(folder)), options, Machine(1 << 34), scratch, None, draft and locate(str(draft))).plan


def test_the_plan_counts_the_draft_model_as_a_shard_loads_it(folders, tmp_path):
    model, draft = folders["windows"], folders["more ids"]
    alone, both = (plan_of(model, own, tmp_path, cache_tokens=1024) for own in (None, draft))
    options = ShardOptions(folder=model, rendezvous_file=tmp_path, draft_model="it", draft_folder=draft)
    backend = load_backend(Config.read(model), options, lambda *_: None)
    assert backend.info.draft_source == "DRAFT_MODEL" and backend.info.dtype == "float32"
    assert both.shards[0].cache_bytes == backend.cache_layout.total_bytes(32, 128) > alone.shards[0].cache_bytes
    in_int8 = plan_of(draft, None, tmp_path, quantize="int8").shards[0].weight_bytes
    assert both.shards[0].weight_bytes == alone.shards[0].weight_bytes + in_int8
    assert f"drafts   n-grams, and {draft}" in str(both)


@pytest.mark.parametrize(
    ("model", "draft", "words"),
    [
        ("windows", "hybrid", "has recurrent state"),
        ("windows", "foreign", "is not of a native family"),
        ("foreign", "windows", "the model runs through transformers"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(folders, tmp_path, model, draft, words):
    with pytest.raises(Refusal) as caught:
        plan_of(folders[model], folders[draft], tmp_path)
    [fault] = caught.value.faults
    assert fault.what.startswith("--draft-model: ") and words in str(fault)


def test_a_draft_model_must_have_the_same_tokens_and_whole_weights(folders, tmp_path):
    draft = save_tiny(tmp_path / "draft")

    def refusal():
        with pytest.raises(Refusal) as caught:
            plan_of(folders["windows"], draft, tmp_path)
        return "\n".join(map(str, caught.value.faults))

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"w7": 8, "w8": 7}
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert f"2 of {VOCABULARY} ids differ: 7 is 'w7' for the model, and 'w8' for" in refusal()
    (draft / "tokenizer.json").unlink()
    (draft / "model.safetensors").write_bytes(b"cut")
    assert "has no tokenizer" in refusal() and "not a whole safetensors file" in refusal()
