"""Repetition, frequency and presence penalties."""

from collections.abc import Sequence

import numpy as np
import torch

from text_gen.backends.torch.device import Device
from text_gen.backends.torch.inputs import resolve_unseen
from text_gen.backends.torch.sampler.rows import Change, Row, unchanged
from text_gen.backends.torch.staging import StagingBuffer


class Penalties:
    """Keeps, for each slot that has penalties, twice how often each token is in its output, plus 1 if in its prompt.

    A token is counted when the next is sampled. By then it is settled, so a rejected draft is never counted.
    """

    def __init__(self, size: int, last_sampled: torch.Tensor, device: Device) -> None:
        self._uses = device.zeros(4 * len(last_sampled) * size, torch.int32).view(-1, size)
        self._size, self._last_sampled = size, last_sampled
        # By slot: how many of its tokens are counted.
        self._counted: dict[int, int] = {}

    def forget(self, slot: int) -> None:
        self._counted.pop(slot, None)

    def stage(self, staging: StagingBuffer, rows: Sequence[Row]) -> Change:
        params = [row.params for row in rows]
        amounts = np.array([(own.repetition_penalty, own.frequency_penalty, own.presence_penalty) for own in params])
        (numbers,) = (amounts != (1, 0, 0)).any(1).nonzero()
        if not len(numbers):
            return unchanged
        rows = [rows[number] for number in numbers]
        count = self._stage_counts(staging, rows)
        own, slots = staging.add(numbers, np.int64), staging.add([row.request.slot for row in rows], np.int64)
        columns = staging.add(amounts[numbers], np.float32)
        drafts = [
            number * self._size + token
            for number, row in enumerate(rows)
            for token in row.request.tokens[row.settled :].tolist()
        ]
        drafted = staging.add(drafts, np.int64)

        def apply(logits: torch.Tensor) -> None:
            count(self._uses)
            repetition, frequency, presence = columns().chunk(3, dim=1)
            uses, values = self._uses.index_select(0, slots()), logits.index_select(0, own())
            if drafts:
                uses.view(-1).index_add_(0, drafted(), uses.new_full([len(drafts)], 2))
            values = torch.where(uses > 0, torch.where(values < 0, values * repetition, values / repetition), values)
            logits.index_copy_(0, own(), values - (frequency * (uses >> 1) + presence * (uses > 1)))

        return apply

    def _stage_counts(self, staging: StagingBuffer, rows: Sequence[Row]) -> Change:
        """What brings the counts up to each row's settled tokens, of which only the last can be `UNSEEN`."""
        new_slots, additions = [], []
        for (slot, tokens, prompt_length, *_), _, _, settled in rows:
            if slot not in self._counted:
                new_slots.append(slot)
                additions.append((slot, np.unique(tokens[:prompt_length]), 1))
            additions.append((slot, tokens[self._counted.get(slot, prompt_length) : settled], 2))
            self._counted[slot] = settled
        owners, parts, weights = zip(*additions, strict=True)
        lengths, cleared = list(map(len, parts)), staging.add(new_slots, np.int64)
        slots = staging.add(np.repeat(owners, lengths), np.int64)
        ids = staging.add(np.concatenate(parts).view(np.int32), np.int64)
        amounts = staging.add(np.repeat(weights, lengths), np.int32)

        def count(uses: torch.Tensor) -> None:
            if new_slots:
                uses.index_fill_(0, cleared(), 0)
            indices = slots() * self._size + resolve_unseen(ids(), slots(), self._last_sampled)
            uses.view(-1).index_add_(0, indices, amounts())

        return count
