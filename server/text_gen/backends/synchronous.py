"""A step for the back ends that have its output when `launch` returns."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from text_gen.backends.base import FAILED, Batch, BatchLimits, DraftRunner, Launched, StepInput, StepOutput
from text_gen.backends.lora import AdapterWeights
from text_gen.sampling.types import Ids, Sampler, SamplerOutput, SamplingParams

# Logits take rows times vocabulary, so they are made this many rows at a time.
_LOGIT_ROWS = 96


class Synchronous(ABC):
    is_asynchronous = False
    draft_runner: DraftRunner | None = None
    sampler: Sampler[Any]

    @abstractmethod
    def forward(self, batch: Batch) -> Any:
        """The hidden states at the batch's `logits_indices`, as an array that can be indexed by row."""

    @abstractmethod
    def logits(self, hidden: Any) -> Any:
        """For some rows of what `forward` returned, in the form that the sampler takes."""

    @abstractmethod
    def broadcast(self, tokens: Ids) -> None:
        """Overwrites `tokens` with those of rank 0."""

    def prepare(self, limits: BatchLimits) -> None:  # noqa: B027
        """Nothing here depends on the limits."""

    def agree_on(self, blocks: int) -> int:
        # The router uses the smallest count.
        return blocks

    def admit(self, slot: int, params: SamplingParams) -> None:
        self.sampler.admit(slot, params)

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        raise NotImplementedError("only native families have adapter slots")

    def launch(self, step: StepInput) -> Launched:
        hidden = self.forward(step.batch)
        output, tokens = StepOutput(self._score(hidden, step), []), np.zeros(len(step.sample_requests), np.uint32)
        for start in range(0, len(tokens), _LOGIT_ROWS):
            own = slice(start, start + _LOGIT_ROWS)
            logits = self.logits(hidden[step.sample_indices[own]])
            if step.is_driver:
                requests = step.sample_requests[own]
                if masks := step.masks():
                    requests = [one._replace(allowed=masks.get(index)) for index, one in enumerate(requests, start)]
                output.samples.extend(self.sampler.sample(logits, requests, step.tokenization))
                tokens[own] = [FAILED if fault else token for token, _, _, fault in output.samples[own]]
            self.broadcast(tokens[own])
        return Launched(tokens.tolist(), lambda: output)

    def _score(self, hidden: Any, step: StepInput) -> list[SamplerOutput]:
        scores = []
        for first, following, top_n in step.score_requests:
            for start in range(0, len(following), _LOGIT_ROWS):
                own = following[start : start + _LOGIT_ROWS]
                logits = self.logits(hidden[first + start : first + start + len(own)])
                if step.is_driver:
                    scores += self.sampler.score(logits, own, top_n)
        return scores
