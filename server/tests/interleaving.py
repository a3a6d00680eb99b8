"""Runs requests with adapters and images side by side, in chunks of random sizes."""

import random
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from driving import admit
from paging import Pager, Row

from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, SCORE, Limits

NEW_TOKENS, LONGEST = 6, 512


class Request(NamedTuple):
    prompt: list[int]
    adapter_slot: int = 0
    spans: tuple = ()
    # By position, for the image tokens.
    image_rows: dict = {}  # noqa: RUF012
    # Whether no chunk may end inside an image.
    is_bidirectional: bool = False


class Output(NamedTuple):
    tokens: list[int]
    # Of every token but the prompt's first.
    logprobs: list[float]
    # Pairs of a number of output tokens and the proposal that followed them.
    proposals: list


def start_pager(backend, rank, **limits):
    limits = Limits(6, backend.info.vocab_size, LONGEST, 6 * LONGEST, LONGEST, **limits)
    return Pager(Engine(backend, limits, [], is_driver=rank.index == 0))


def interleave(step, requests, seed=None, truths=None, lookahead=0):
    """`step` is a pager's. With no `seed`, each prompt is one chunk. Drafts are made of the `truths`, some wrongly."""
    rng, outputs, computed = random.Random(seed), [Output([], [], []) for _ in requests], [0] * len(requests)

    def next_row(slot):
        (prompt, _, _, image_rows, is_bidirectional), start = requests[slot], computed[slot]
        if start >= len(prompt):
            drafts = truths[slot].tokens[len(outputs[slot].tokens) : -1][: rng.randint(0, 3)] if truths else []
            return Row(slot, start, 1, SAMPLE, tuple(draft ^ (rng.random() < 0.3) for draft in drafts), lookahead)
        end = len(prompt) if seed is None else min(start + rng.choice([1, 2, 7, 40]), len(prompt))
        while is_bidirectional and end - 1 in image_rows and end in image_rows:
            end += 1
        return Row(slot, start, end - start, SCORE | SAMPLE * (end == len(prompt)))

    def admission(slot):
        own = requests[slot]
        return replace(admit(slot, own.prompt), adapter_slot=own.adapter_slot, images=own.spans)

    while rows := [next_row(slot) for slot, output in enumerate(outputs) if len(output.tokens) < NEW_TOKENS]:
        rng.shuffle(rows)
        own = [(requests[row.slot].image_rows, range(row.start, row.start + row.count)) for row in rows]
        embeddings = np.array([by_position[at] for by_position, span in own for at in span if at in by_position])
        result = step(rows, [admission(row.slot) for row in rows if not row.start], image_embeddings=embeddings)
        assert not result.errors
        counts, samples = iter(result.token_counts), zip(result.tokens, result.logprobs, strict=True)
        for index, row in enumerate(rows):
            output, count = outputs[row.slot], next(counts, 1) if row.flags & SAMPLE else 0
            output.logprobs.extend(result.details[index].prompt_logprobs if index in result.details else [])
            for token, logprob in islice(samples, count):
                output.tokens.append(token)
                output.logprobs.append(logprob)
            if index in result.proposals:
                output.proposals.append((len(output.tokens), result.proposals[index]))
            computed[row.slot] += row.count + max(count - 1, 0)
    return outputs


def assert_close(output, expected, tolerance):
    assert output.tokens == expected.tokens
    np.testing.assert_allclose(output.logprobs, expected.logprobs, rtol=0, atol=tolerance)
