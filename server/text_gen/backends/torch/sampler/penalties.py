"""The counts of tokens that repetition, frequency and presence penalties go by."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.torch.device import Device
from text_gen.backends.torch.registry import Kernels, has_triton_kernel
from text_gen.backends.torch.sampler.rows import Indices, Rows
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import Ids


class Penalties:
    """Keeps, for each slot that has penalties, twice how often each token is in its output, plus 1 if in its prompt.

    A token is counted when the next is sampled. By then it is settled, so a rejected draft is never counted.
    """

    def __init__(self, size: int, last_sampled: torch.Tensor, device: Device, kernels: Kernels) -> None:
        self.uses = device.zeros(4 * len(last_sampled) * size, torch.int32).view(-1, size)
        self._last_sampled, self._kernels = last_sampled, kernels
        # By slot: how many of its tokens are counted, or -1 before its first sample.
        self._counted = np.full(len(last_sampled), -1)

    def forget(self, slot: int) -> None:
        self._counted[slot] = -1

    def stage(self, staging: StagingBuffer, rows: Rows, numbers: Indices) -> Callable[[], None]:
        """What brings the counts up to those rows' settled tokens, of which only the last can be `UNSEEN`."""
        # A slot with drafts has several rows, one after another.
        slots = rows.slots[numbers]
        numbers = numbers[np.concatenate([[True], slots[1:] != slots[:-1]])]
        slots, settled, requests = rows.slots[numbers], rows.settled[numbers], rows.requests
        counted, self._counted[slots] = self._counted[slots], settled
        # Most rows are one token further than in the last step.
        is_next = (counted >= 0) & (settled == counted + 1)
        pairs = zip(numbers[is_next].tolist(), counted[is_next].tolist(), strict=True)
        parts = [_entries(slots[is_next], np.array([requests[row].tokens.item(at) for row, at in pairs], np.uint32), 2)]
        new_slots = []
        for place in (~is_next).nonzero()[0].tolist():
            slot, tokens, prompt_length, _, _ = requests[numbers[place]]
            if counted[place] < 0:
                counted[place] = prompt_length
                parts.append(_entries(slot, np.unique(tokens[:prompt_length]), 1))
                new_slots.append(slot)
            parts.append(_entries(slot, tokens[counted[place] : settled[place]], 2))
        table = np.concatenate(parts, axis=1)
        entries, cleared = staging.add(table, np.int32), staging.add(new_slots, np.int64) if new_slots else None

        def count() -> None:
            if cleared:
                self.uses.index_fill_(0, cleared(), 0)
            if table.size:
                self._kernels[count_tokens](self.uses, entries(), self._last_sampled)

        return count


def _entries(slots: Indices | int, ids: Ids, amount: int) -> NDArray[np.int32]:
    """For `count_tokens`."""
    entries = np.empty((3, len(ids)), np.int32)
    entries[0], entries[1], entries[2] = slots, ids.view(np.int32), amount
    return entries


def _test_count_tokens(tests: SelfTests, kernel: Callable[..., None], size: int) -> None:
    where = tests.device.where
    entries = torch.tensor([[1, 1, 0, 1], [size - 1, -1, 0, size - 1], [1, 2, 2, 2]], dtype=torch.int32, device=where)
    actual, expected = (torch.ones(2, size, dtype=torch.int32, device=where) for _ in range(2))
    kernel(actual, entries, torch.arange(2, device=where))
    count_tokens(expected, entries, torch.arange(2, device=where))
    require_close(actual[..., None].float(), expected[..., None].float())


@has_triton_kernel("adjust", _test_count_tokens, lambda shapes: [(shapes.vocab_size,)])
def count_tokens(uses: torch.Tensor, entries: torch.Tensor, last_sampled: torch.Tensor) -> None:
    """`entries` has slots, ids, and what to add to their counts. A negative id is its slot's last sampled token."""
    slots, ids = entries[:2].long()
    ids = torch.where(ids < 0, last_sampled.index_select(0, slots), ids)
    uses.view(-1).index_add_(0, slots * uses.shape[1] + ids, entries[2])
