"""Made-up steps, which warm the kernels up and show how much memory real ones take."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from text_gen.backends.base import Batch, Extent, Facts, Scoring, Work
from text_gen.backends.cuda.runner import LOGIT_ROWS
from text_gen.sampling.types import Draw, Settings, Tokenization

# Every pass of the sampler.
DEMANDING = Settings(
    (0.5, 2.0), 1.1, 0.1, 0.1, ((0, 1.0),), 1, 0.9, 40, 0.9, 0.01, 0.9, top_n=5, bad_words=((1,),), raw_logprobs=True
)


def largest_step(extent: Extent) -> list[int]:
    """The token count of each row: a decode in most slots, and as few chunks of prompts as hold the rest."""
    rest = max(extent.step_tokens - extent.slots, 1)
    chunks = min(-(-rest // extent.length), extent.slots)
    return [1] * (extent.slots - chunks) + [min(-(-rest // chunks) + 1, extent.length)] * chunks


def made_up_work(counts: Sequence[int], facts: Facts) -> Work:
    """A prompt in each slot, all in block 0. Each gets a mask and a draw, and the batch's first tokens are scored."""
    sizes, size = np.array(counts, np.uint32), facts.vocab_size
    positions = np.concatenate([np.arange(count, dtype=np.uint32) for count in counts])
    tokens = (np.arange(len(positions), dtype=np.uint32) * 7 + 5) % size
    batch = replace(
        Batch.of_prompt(tokens, facts.block_size),
        slots=np.arange(len(sizes), dtype=np.uint32),
        starts=np.zeros_like(sizes),
        counts=sizes,
        positions=positions,
        block_tables=np.zeros((len(sizes), -(-max(counts) // facts.block_size)), np.uint32),
    )
    draws = [Draw(slot, tokens[:count], count) for slot, count in enumerate(counts)]
    masks = dict.fromkeys(range(len(counts)), b"\xff" * (size // 8 + 1))
    scorings, lasts = [Scoring(0, tokens[:LOGIT_ROWS], DEMANDING.top_n)], (sizes.cumsum() - 1).tolist()
    return Work(batch, scorings, draws, lasts, Tokenization(size, [0]), lambda: masks, leads=True)
