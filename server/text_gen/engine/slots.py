"""What a shard knows of the running requests. The router can rebuild all of it."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from text_gen.backends.base import Batch, no_ids
from text_gen.engine.images import Images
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
        self.images = Images(count)
        self._adapter_slots = np.zeros(count, np.uint32)
        # How many requests each slot has had, which tells whether a token that comes late is still wanted.
        self._admissions = [0] * count
        self._unseen: deque[tuple[list[tuple[int, int, int]], Callable[[], Sequence[int]]]] = deque()

    def admit(self, admit: Admit) -> None:
        self.tokens[admit.slot, : len(admit.tokens)] = admit.tokens
        self.prompt_lengths[admit.slot] = admit.prompt_length
        self.admitted_lengths[admit.slot] = len(admit.tokens)
        self.top_n[admit.slot] = admit.params.top_n
        self.images.admit(admit.slot, admit.images)
        self._adapter_slots[admit.slot] = admit.adapter_slot
        self._admissions[admit.slot] += 1

    def edit_block_tables(self, edits: Ids) -> None:
        for slot, group, index, block in edits.tolist():
            self.block_tables[slot, group, index] = block

    def write_drafts(self, step: Step) -> None:
        """They take a row's last positions. An accepted one is then in its place, and nothing reads the others."""
        first, ends = 0, (step.starts + step.counts).tolist()
        for slot, end, count in zip(step.slots.tolist(), ends, step.draft_counts.tolist(), strict=True):
            self.tokens[slot, end - count : end] = step.drafts[first : first + count]
            first += count

    def expect(self, places: Sequence[tuple[int, int]], read: Callable[[], Sequence[int]]) -> None:
        """Notes the slot and position of each token that `read` waits for. A draft model needs all of a sequence."""
        self._unseen.append(([(slot, position, self._admissions[slot]) for slot, position in places], read))

    def fill_in(self, but_last: int = 0) -> None:
        """Puts the tokens that are expected in place of `UNSEEN`, but for those of the last steps."""
        while len(self._unseen) > but_last:
            places, read = self._unseen.popleft()
            for (slot, position, admission), token in zip(places, read(), strict=True):
                if admission == self._admissions[slot]:
                    self.tokens[slot, position] = token

    def batch(
        self, slots: Ids, starts: Ids, counts: Ids, logits_indices: ArrayLike, drafts: Ids | None = None, shift: int = 0
    ) -> Batch:
        """Each position gets the token that is `shift` positions after it."""
        by_token, positions = slots, starts
        if counts.sum() > len(slots):
            by_token, positions = slots.repeat(counts), runs(starts, counts)
        adapter_slots = self._adapter_slots[slots]
        return Batch(
            slots=slots,
            starts=starts,
            counts=counts,
            tokens=self.tokens[by_token, positions + shift],
            positions=positions,
            prompt_lengths=self.prompt_lengths[by_token],
            admitted_lengths=self.admitted_lengths[by_token],
            block_tables=self.block_tables,
            logits_indices=np.array(logits_indices, np.uint32),
            draft_counts=no_ids() if drafts is None else drafts,
            adapter_slots=adapter_slots if np.count_nonzero(adapter_slots) else no_ids(),
            rope_positions=self.images.rope_positions(slots, starts, counts, positions),
        )


def runs(starts: NDArray[np.integer], counts: Ids) -> Ids:
    """The `counts[i]` numbers from each `starts[i]` on, end to end."""
    firsts = np.cumsum(counts, dtype=np.int64) - counts
    return np.asarray(np.arange(int(counts.sum())) + (starts.astype(np.int64) - firsts).repeat(counts), np.uint32)
