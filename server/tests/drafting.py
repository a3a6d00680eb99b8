"""Random requests, and a router that drafts for them, rightly and wrongly."""

from typing import NamedTuple

import numpy as np
from checkpoints import VOCABULARY, random_ids
from driving import admit
from paging import Row

from text_gen.engine.messages import MASKED, SAMPLE
from text_gen.sampling.types import SamplingParams

SLOTS, NEW_TOKENS, MOST_DRAFTS = 8, 48, 15
# With few tokens to choose from, penalties, bad words and the minimum length act at most positions.
FEW = tuple(range(3, 11))
END_IDS = FEW[:2]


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


def only(token):
    return (1 << token).to_bytes(VOCABULARY // 8 + 1, "little")
