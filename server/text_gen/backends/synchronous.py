"""A step for the back ends that have its answers when `launch` returns."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from text_gen.backends.base import Answers, Batch, Extent, Launched, Work
from text_gen.sampling.types import Ids, Outcome, Sampler, Settings

# Logits take rows times vocabulary, so they are made this many rows at a time.
_LOGIT_ROWS = 96


class Synchronous(ABC):
    is_asynchronous = False
    sampler: Sampler[Any]

    @abstractmethod
    def forward(self, batch: Batch) -> Any:
        """The hidden states of the wanted tokens, as an array that can be indexed by row."""

    @abstractmethod
    def logits(self, hidden: Any) -> Any:
        """For some rows of what `forward` returned, in the form that the sampler takes."""

    @abstractmethod
    def broadcast(self, tokens: Ids) -> None:
        """Overwrites `tokens` with those of rank 0."""

    def prepare(self, extent: Extent) -> None:  # noqa: B027
        """Nothing here depends on the extent."""

    def agree_on(self, blocks: int) -> int:
        # The router uses the smallest count.
        return blocks

    def admit(self, slot: int, settings: Settings) -> None:
        self.sampler.admit(slot, settings)

    def launch(self, work: Work) -> Launched:
        hidden = self.forward(work.batch)
        answers, tokens = Answers(self._score(hidden, work), []), np.zeros(len(work.draws), np.uint32)
        for start in range(0, len(tokens), _LOGIT_ROWS):
            own = slice(start, start + _LOGIT_ROWS)
            logits = self.logits(hidden[work.drawn_after[own]])
            if work.leads:
                draws = work.draws[own]
                if masks := work.masks():
                    draws = [draw._replace(allowed=masks.get(draw.slot)) for draw in draws]
                answers.draws.extend(self.sampler.sample(logits, draws, work.tokenization))
                tokens[own] = [token for token, *_ in answers.draws[own]]
            self.broadcast(tokens[own])
        return Launched(tokens.tolist(), lambda: answers)

    def _score(self, hidden: Any, work: Work) -> list[Outcome]:
        scores = []
        for first, following, top_n in work.scorings:
            for start in range(0, len(following), _LOGIT_ROWS):
                own = following[start : start + _LOGIT_ROWS]
                logits = self.logits(hidden[first + start : first + start + len(own)])
                if work.leads:
                    scores += self.sampler.score(logits, own, top_n)
        return scores
