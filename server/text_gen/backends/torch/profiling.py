"""Memory profiling: dummy runs warm the kernels up and show how much memory real steps take."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from text_gen.backends.base import Batch, BatchLimits, DraftPass, ScoreRequest, StepInput
from text_gen.backends.torch.runner import LOGIT_ROWS
from text_gen.layers.cache import CacheLayout
from text_gen.sampling.types import SampleRequest, SamplingParams, Tokenization

# Every pass of the sampler.
DEMANDING = SamplingParams(
    (0.5, 2.0), 1.1, 0.1, 0.1, ((0, 1.0),), 1, 0.9, 40, 0.9, 0.01, 0.9, top_n=5, bad_words=((1,),), raw_logprobs=True
)


def largest_step(limits: BatchLimits) -> list[int]:
    """The token count of each row: a decode in most slots, and as few chunks of prompts as hold the rest."""
    rest = max(limits.max_num_batched_tokens - limits.max_num_seqs, 1)
    chunks = min(-(-rest // limits.max_model_len), limits.max_num_seqs)
    return [1] * (limits.max_num_seqs - chunks) + [min(-(-rest // chunks) + 1, limits.max_model_len)] * chunks


def dummy_step(counts: Sequence[int], size: int, layout: CacheLayout, adapter_slot: int = 0) -> StepInput:
    """A prompt in each slot, all in block 0. Each is sampled under a mask, and the batch's first tokens are scored."""
    sizes = np.array(counts, np.uint32)
    positions = np.concatenate([np.arange(count, dtype=np.uint32) for count in counts])
    tokens = (np.arange(len(positions), dtype=np.uint32) * 7 + 5) % size
    batch = replace(
        Batch.of_prompt(tokens, layout.block_size),
        slots=np.arange(len(sizes), dtype=np.uint32),
        starts=np.zeros_like(sizes),
        counts=sizes,
        positions=positions,
        block_tables=np.zeros((len(sizes), len(layout.groups), -(-max(counts) // layout.block_size)), np.uint32),
        adapter_slots=np.full(len(sizes) if adapter_slot else 0, adapter_slot, np.uint32),
    )
    requests = [SampleRequest(slot, tokens[:count], count) for slot, count in enumerate(counts)]
    lasts = (sizes.cumsum() - 1).tolist()
    # With drafts, a step may sample at each of its tokens.
    drafts = max(min(len(tokens), LOGIT_ROWS) - len(requests), 0)
    requests, lasts = [requests[0]._replace(draft=0)] * drafts + requests, lasts[:1] * drafts + lasts
    masks = dict.fromkeys(range(len(requests)), b"\xff" * (size // 8 + 1))
    score_requests = [ScoreRequest(0, tokens[:LOGIT_ROWS], DEMANDING.top_n)]
    return StepInput(batch, score_requests, requests, lasts, Tokenization(size, [0]), lambda: masks, is_driver=True)


def dummy_draft_pass(step: StepInput) -> DraftPass:
    """Over all of a dummy step, and with a proposal for its last row."""
    every, last = step.batch.logits_indices, step.sample_requests[-1]
    batch = replace(step.batch, logits_indices=every[-1:])
    return DraftPass(batch, every, [last], [len(last.tokens)], step.tokenization, step.is_driver)
