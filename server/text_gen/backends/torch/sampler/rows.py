"""The rows of logits for the sampler. A row of the batch that has drafts makes one for each, and one more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from text_gen.sampling.types import SampleRequest

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    """In columns, so that a plain row costs the host no Python of its own."""

    requests: Sequence[SampleRequest]
    slots: Indices
    # Of each request's tokens.
    lengths: Indices
    # How many of those are known to hold. The rest are drafts, so no state of a slot may keep them.
    settled: Indices
    # The index of the first among the step's sample requests.
    first: int = 0

    @staticmethod
    def of(requests: Sequence[SampleRequest], settled: Sequence[int] | None = None) -> "Rows":
        slots, tokens, _, _, drafts = zip(*requests, strict=True) if requests else [()] * 5
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        if settled is not None:
            return Rows(requests, np.array(slots, np.int64), lengths, np.array(settled, np.int64))
        firsts = np.arange(len(lengths))
        if drafts.count(None) < len(drafts):
            follows_draft = [False] + [draft is not None for draft in drafts[:-1]]
            firsts = np.maximum.accumulate(np.where(follows_draft, 0, firsts))
        return Rows(requests, np.array(slots, np.int64), lengths, lengths[firsts])

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, own: slice) -> "Rows":
        return Rows(self.requests[own], self.slots[own], self.lengths[own], self.settled[own], self.first + own.start)
