"""The sampler in plain torch, a row at a time."""

from collections.abc import Sequence

import torch

from text_gen.sampling.adjust import adjust
from text_gen.sampling.filters import apply_filters
from text_gen.sampling.noise import race
from text_gen.sampling.types import Draw, Ids, Outcome, Settings, Tokenization


class EagerSampler:
    def __init__(self) -> None:
        self._settings: dict[int, Settings] = {}

    def admit(self, slot: int, settings: Settings) -> None:
        self._settings[slot] = settings

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw], tokenization: Tokenization) -> list[Outcome]:
        rows = zip(logits.float(), draws, strict=True)
        return [_sample(row, self._settings[draw.slot], draw, tokenization) for row, draw in rows]

    def score(self, logits: torch.Tensor, tokens: Ids, top_n: int) -> list[Outcome]:
        return [
            _describe(row, int(token), top_n) if row.isfinite().all() else (0, 0.0, [], "not_finite")
            for row, token in zip(logits.float(), tokens, strict=True)
        ]


def _sample(logits: torch.Tensor, settings: Settings, draw: Draw, tokenization: Tokenization) -> Outcome:
    if not logits.isfinite().all():
        return 0, 0.0, [], "not_finite"
    raw = logits.clone() if settings.raw_logprobs else None
    logits = adjust(logits, settings, draw, tokenization)
    if logits.max() == -torch.inf:
        return 0, 0.0, [], "nothing_allowed"
    # The best logit moves to zero before the division, so that no temperature is too small.
    logits = logits - logits.max()
    if settings.temperature == 0:
        token = int(logits.argmax())
    else:
        logits = apply_filters(logits / settings.temperature, settings)
        token = race(logits.exp(), settings.seed, len(draw.tokens))
    return _describe(logits if raw is None else raw, token, settings.top_n)


def _describe(logits: torch.Tensor, token: int, top_n: int) -> Outcome:
    logprobs = logits.log_softmax(0)
    top = []
    if top_n:
        ids = logits.sort(descending=True, stable=True).indices[:top_n]
        top = [pair for pair in zip(ids.tolist(), logprobs[ids].tolist(), strict=True) if pair[1] > -torch.inf]
    return token, float(logprobs[token]), top, None
