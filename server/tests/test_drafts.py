"""Drafts change how many tokens a step yields, and nothing else."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from checkpoints import VOCABULARY, edit_json, load_reference, random_ids
from driving import admit, in_group, load_backend
from families import save_case
from paging import Pager, Row

from text_gen.checkpoint.config import Config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits
from text_gen.layers.split import Rank
from text_gen.sampling.types import SamplingParams

SLOTS, NEW_TOKENS, MOST_DRAFTS = 8, 48, 15
# With few tokens to choose from, penalties, bad words and the minimum length act at most positions.
FEW = tuple(range(3, 11))
END_IDS = FEW[:2]


@pytest.fixture(scope="module", params=["mistral alternating", "lfm2 biased"])
def folder(request, tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("model"), request.param)


def start(folder, rank=Rank(), group=None):  # noqa: B008
    backend = load_backend(folder, "cpu", rank, group)
    return Pager(Engine(backend, Limits(SLOTS, VOCABULARY, 256, SLOTS * 256), END_IDS, is_driver=rank.index == 0))


class Request(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    flags: int


def random_request(rng):
    choices = {
        "watermark": (0.5, 2.0),
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": 0.7,
        "min_new_tokens": rng.randrange(NEW_TOKENS),
        "temperature": rng.choice([0.5, 1.5]),
        "top_p": 0.9,
        "top_n": 3,
        "allowed_token_ids": FEW,
        "bad_words": tuple((token, rng.choice(FEW)) for token in FEW),
        "raw_logprobs": True,
    }
    params = SamplingParams(seed=rng.getrandbits(64), **{k: v for k, v in choices.items() if rng.random() < 0.5})
    return Request(random_ids(rng.randint(1, 70), rng.getrandbits(32)), params, SAMPLE | rng.choice([0, MASKED]))


def mask_after(tokens):
    """Like a grammar's, it depends on all that came before."""
    bits = np.random.default_rng(tokens).random(VOCABULARY) < 0.7
    bits[FEW[-2:],] = True
    return np.packbits(bits, bitorder="little").tobytes()


def generate(pager, requests, truths, guess):
    """Each request's tokens, logprobs and likeliest tokens. Only rank 0 gets them, so all go by the `truths`.

    Without those, there must be no drafts. Masks are then made from the output, which only rank 0 needs.
    """
    outputs, done = [[] for _ in requests], [0] * len(requests)
    while running := [slot for slot in range(len(requests)) if done[slot] < NEW_TOKENS]:
        rows, masks, counts = [], [], []
        for slot in running:
            prompt, _, flags = requests[slot]
            drafts, accepted = guess(truths[slot][done[slot] :]) if truths else ((), 0)
            start = len(prompt) + done[slot] - 1 if done[slot] else 0
            rows.append(Row(slot, start, len(prompt) + done[slot] - start, flags, drafts))
            known = prompt + [token for token, _, _ in outputs[slot]]
            masks += [mask_after([*known, *drafts[:count]]) for count in range(len(drafts) + 1) if flags & MASKED]
            counts.append(accepted + 1)
        admissions = [admit(slot, *requests[slot][:2]) for slot in running if not done[slot]]
        result = pager.step(rows, admissions, masks)
        assert not result.errors
        if result.tokens:
            assert result.token_counts == (counts if any(row.drafts for row in rows) else [])
            assert len(result.tokens) == len(result.logprobs) == sum(counts)
        for row, (slot, count) in enumerate(zip(running, counts, strict=True)):
            own, tops = slice(sum(counts[:row]), sum(counts[: row + 1])), [None] * count
            tops = result.details[row].top if row in result.details else tops
            if result.tokens:
                outputs[slot] += zip(result.tokens[own], result.logprobs[own], tops, strict=True)
            done[slot] += count
    return outputs


def guesser(rng):
    def guess(truth):
        """Some drafts, and how many are right before the first that is wrong."""
        drafts = truth[: rng.randint(0, min(MOST_DRAFTS, len(truth) - 1))]
        accepted = rng.choice([len(drafts), rng.randint(0, len(drafts))])
        if accepted < len(drafts):
            drafts[accepted] = rng.choice([token for token in (0, *FEW) if token != drafts[accepted]])
        return tuple(drafts), accepted

    return guess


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


def only(token):
    return (1 << token).to_bytes(VOCABULARY // 8 + 1, "little")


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
