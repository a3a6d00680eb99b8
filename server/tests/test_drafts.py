"""Drafts change how many tokens a step yields, and nothing else."""

import random

import numpy as np
import pytest
import torch
from checkpoints import VOCABULARY, edit_json, load_reference, random_ids
from drafting import END_IDS, FEW, NEW_TOKENS, SLOTS, generate, guesser, only, random_request
from driving import admit, in_group, load_backend
from families import save_case
from paging import Pager, Row

from text_gen.checkpoint.config import Config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits
from text_gen.layers.split import Rank
from text_gen.sampling.types import SamplingParams


@pytest.fixture(scope="module", params=["mistral alternating", "lfm2 biased"])
def folder(request, tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("model"), request.param)


def start(folder, rank=Rank(), group=None):  # noqa: B008
    backend = load_backend(folder, "cpu", rank, group)
    return Pager(Engine(backend, Limits(SLOTS, VOCABULARY, 256, SLOTS * 256), END_IDS, is_driver=rank.index == 0))


@pytest.mark.parametrize("ranks", [1, 2])
def test_output_is_the_same_to_the_bit_with_any_drafts_or_none(folder, ranks):
    def on_each_rank(seed, truths):
        def run(rank, group):
            rng = random.Random(seed)
            requests = [random_request(rng) for _ in range(SLOTS)]
            return generate(start(folder, rank, group), requests, truths, guesser(rng))

        return in_group(ranks, run)[0]

    for seed in range(4):
        plain = on_each_rank(seed, None)
        assert [len(output) for output in plain] == [NEW_TOKENS] * SLOTS
        assert on_each_rank(seed, [[token for token, _, _ in output] for output in plain]) == plain, f"seed {seed}"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fault_after_an_accepted_draft_waits_for_the_next_step(folder, ranks):
    prompt, flags = random_ids(5), SAMPLE | MASKED

    def run(rank, group):
        pager = start(folder, rank, group)
        # The second draft is the token that stands for a failed sample in a slot.
        rows = [Row(0, 0, 5, flags, (7, 0, 9)), Row(1, 0, 5, flags, (0,)), Row(2, 0, 5, flags)]
        masks = [only(7), b"", only(9), only(9), b"", only(9), only(7)]
        first = pager.step(rows, [admit(slot, prompt) for slot in range(3)], masks)
        return first, pager.step([Row(0, 5, 1), Row(2, 5, 1)])

    first, second = in_group(ranks, run)[0]
    assert first.token_counts == [1, 1, 1] and first.tokens[::2] == [7, 7]
    assert list(first.errors) == [1] and "allow no next token" in first.errors[1]
    assert second.logprobs[0] == second.logprobs[1] and not second.errors


def test_a_prompt_is_scored_in_a_row_with_drafts(folder):
    prompt, pager = random_ids(40), start(folder)
    plain = pager.step([Row(0, 0, 40, SAMPLE | SCORE)], [admit(0, prompt)])
    drafted = pager.step([Row(0, 0, 40, SAMPLE | SCORE, (plain.tokens[0], 5))], [admit(0, prompt)])
    assert drafted.details == plain.details and len(plain.details[0].prompt_logprobs) == 39
    assert drafted.tokens[0] == plain.tokens[0] and drafted.token_counts[0] >= 2


def test_a_rejected_draft_that_is_not_finite_leaves_no_trace(folder, tmp_path):
    model, prompt = load_reference(folder), [1, 2, 3]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_input_embeddings().weight.data[200] = np.nan
    model.config.tie_word_embeddings = False
    model.save_pretrained(tmp_path)
    # transformers saves a Mistral with `layer_types` as another family.
    edit_json(tmp_path / "config.json", model_type=Config.read(folder).text("model_type"))
    pager, params = start(tmp_path), SamplingParams(allowed_token_ids=FEW)
    first = pager.step(
        [Row(0, 0, 3), Row(1, 0, 3, SAMPLE, (200, 200))], [admit(0, prompt, params), admit(1, prompt, params)]
    )
    second = pager.step([Row(0, 3, 1), Row(1, 3, 1), Row(2, 0, 1)], [admit(2, [200])])
    assert not first.errors and first.logprobs[0] == first.logprobs[1]
    assert second.logprobs[0] == second.logprobs[1] and second.spoiled == set(second.errors) == {2}
