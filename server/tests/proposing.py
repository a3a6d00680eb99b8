"""Engines with a draft model or an MTP head, and a router that sends what they propose as the next drafts."""

import random
from functools import partial
from threading import Barrier
from typing import NamedTuple

from checkpoints import VOCABULARY
from doubles import IS_REAL_GPU, CapturableSdpa
from drafting import random_request
from driving import RANK_SECONDS, admit, in_group
from paging import Pager, Row

from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.torch import selection
from text_gen.backends.torch.collectives import Collectives, SharedMemory
from text_gen.backends.torch.native import load_native
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import Weights
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, Limits
from text_gen.options import GpuOptions

SLOTS, NEW_TOKENS, CHUNK = 3, 30, 40


class Generated(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    # By the number of output tokens that they follow.
    proposals: dict


def use_quick_kernels(monkeypatch):
    """Leaves the graphs of a stand-in GPU, and spares it Triton's interpreter."""
    if not IS_REAL_GPU:
        monkeypatch.setattr(selection, "choose_attention", lambda *_: CapturableSdpa())
        monkeypatch.setattr(selection, "choose_kernels", lambda *_: Kernels())


def make_backend(kind, model, loader, rank, group, draft=None, dtype="float32"):
    if kind == "cpu":
        return CpuBackend(model, loader, dtype, rank, group, draft)
    collectives = SharedMemory(rank, group) if rank.count > 1 else Collectives()
    fill, options = partial(Weights.load, loader=loader), GpuOptions(graph_sizes=(2, 8))
    return load_native(model, fill, dtype, StandInDevice(), collectives, options, draft)


def start(kind, model, loader, rank, group, draft=None, step_tokens=256):
    backend = make_backend(kind, model, loader, rank, group, draft)
    limits = Limits(SLOTS, VOCABULARY, 160, SLOTS * 160, step_tokens)
    return Pager(Engine(backend, limits, [], is_driver=rank.index == 0))


def on_each_rank(count, start_rank, work):
    """What `work(step)` returns, where `step` is `Pager.step` but gives every rank the driver's result."""
    results, barrier = [], Barrier(count, timeout=RANK_SECONDS)

    def run(rank, group):
        pager = start_rank(rank, group)

        def step(*arguments, **options):
            result = pager.step(*arguments, **options)
            barrier.wait()
            results.extend([result] * (rank.index == 0))
            barrier.wait()
            return results[-1]

        return work(step)

    return in_group(count, run)[0]


def random_requests(seed):
    rng = random.Random(seed)
    return [random_request(rng) for _ in range(SLOTS)]


def generate(step, requests, share_with_lookahead):
    """Runs all to their end, with their prompts in chunks."""
    rng, outputs = random.Random(0), [Generated([], [], {}) for _ in requests]
    computed = [0] * len(requests)
    while running := [slot for slot, output in enumerate(outputs) if len(output.tokens) < NEW_TOKENS]:
        rows = []
        for slot in running:
            tokens, _, proposals = outputs[slot]
            left = len(requests[slot].prompt) + len(tokens) - computed[slot]
            proposed = proposals[len(tokens)].tokens if len(tokens) in proposals else []
            drafts = tuple(proposed[: rng.randint(0, 4)][: NEW_TOKENS - len(tokens) - 1])
            lookahead = rng.randint(1, 4) * (left <= CHUNK and rng.random() < share_with_lookahead)
            rows.append(Row(slot, computed[slot], min(left, CHUNK), SAMPLE * (left <= CHUNK), drafts, lookahead))
        result = step(rows, [admit(slot, *requests[slot][:2]) for slot in running if not computed[slot]])
        assert not result.errors
        counts, samples = iter(result.token_counts), zip(result.tokens, result.logprobs, strict=True)
        for index, row in enumerate(rows):
            output, count = outputs[row.slot], next(counts, 1) if row.flags else 0
            for token, logprob in (next(samples) for _ in range(count)):
                output.tokens.append(token)
                output.logprobs.append(logprob)
            computed[row.slot] += row.count + max(count - 1, 0)
            if index in result.proposals:
                assert len(result.proposals[index].tokens) == row.lookahead
                output.proposals[len(output.tokens)] = result.proposals[index]
    return outputs
