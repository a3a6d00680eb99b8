"""What a shard knows of the running requests. The router can rebuild all of it."""

import numpy as np

from text_gen.backends.base import Batch
from text_gen.engine.messages import Admit, Step
from text_gen.sampling.types import Ids


class Slots:
    def __init__(self, count: int, max_length: int, block_size: int) -> None:
        # Zeroed pages cost nothing until they are written. The last position's sample needs a place too.
        self.tokens = np.zeros((count, max_length + 1), np.uint32)
        self.block_tables = np.zeros((count, -(-max_length // block_size)), np.uint32)
        self.prompt_lengths = np.zeros(count, np.uint32)
        self.admitted_lengths = np.zeros(count, np.uint32)
        self.top_n = [0] * count

    def admit(self, admit: Admit) -> None:
        self.tokens[admit.slot, : len(admit.tokens)] = admit.tokens
        self.prompt_lengths[admit.slot] = admit.prompt_length
        self.admitted_lengths[admit.slot] = len(admit.tokens)
        self.top_n[admit.slot] = admit.params.top_n

    def edit_block_tables(self, edits: Ids) -> None:
        for slot, index, block in edits.tolist():
            self.block_tables[slot, index] = block

    def batch(self, step: Step, logits_indices: list[int]) -> Batch:
        slots, positions = step.slots, step.starts
        if (total := int(step.counts.sum())) > len(slots):
            firsts = np.cumsum(step.counts, dtype=np.int64) - step.counts
            slots = slots.repeat(step.counts)
            positions = (np.arange(total) + (step.starts - firsts).repeat(step.counts)).astype(np.uint32)
        return Batch(
            slots=step.slots,
            starts=step.starts,
            counts=step.counts,
            tokens=self.tokens[slots, positions],
            positions=positions,
            prompt_lengths=self.prompt_lengths[slots],
            admitted_lengths=self.admitted_lengths[slots],
            block_tables=self.block_tables,
            logits_indices=np.array(logits_indices, np.uint32),
        )
