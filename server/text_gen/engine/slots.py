"""What a shard knows of the running requests. The router can rebuild all of it."""

import numpy as np

from text_gen.backends.base import Batch
from text_gen.engine.messages import Admit, Step
from text_gen.errors import Failure
from text_gen.layers.cache import CacheLayout
from text_gen.sampling.types import Ids


class Slots:
    def __init__(self, count: int, max_length: int, layout: CacheLayout) -> None:
        """With windows, `max_length` may be more than the cache holds."""
        try:
            # Zeroed pages cost nothing until they are written. The last position's sample needs a place too.
            self.tokens = np.zeros((count, max_length + 1), np.uint32)
            self.block_tables = np.zeros((count, len(layout.groups), -(-max_length // layout.block_size)), np.uint32)
        except MemoryError:
            why = f"there is no memory for the token ids of {count} requests of that length"
            remedy = "Lower --max-total-tokens or --max-batch-size"
            raise Failure(f"Requests of {max_length} tokens cannot be served", why, remedy) from None
        self.prompt_lengths = np.zeros(count, np.uint32)
        self.admitted_lengths = np.zeros(count, np.uint32)
        self.top_n = [0] * count

    def admit(self, admit: Admit) -> None:
        self.tokens[admit.slot, : len(admit.tokens)] = admit.tokens
        self.prompt_lengths[admit.slot] = admit.prompt_length
        self.admitted_lengths[admit.slot] = len(admit.tokens)
        self.top_n[admit.slot] = admit.params.top_n

    def edit_block_tables(self, edits: Ids) -> None:
        for slot, group, index, block in edits.tolist():
            self.block_tables[slot, group, index] = block

    def write_drafts(self, step: Step) -> None:
        """They take a row's last positions. An accepted one is then in its place, and nothing reads the others."""
        first, ends = 0, (step.starts + step.counts).tolist()
        for slot, end, count in zip(step.slots.tolist(), ends, step.draft_counts.tolist(), strict=True):
            self.tokens[slot, end - count : end] = step.drafts[first : first + count]
            first += count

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
            draft_counts=step.draft_counts,
        )
