"""The sampler in plain torch, a row at a time."""

from collections.abc import Sequence

import torch

from text_gen.sampling.adjust import adjust
from text_gen.sampling.filters import apply_filters
from text_gen.sampling.noise import gumbel_max
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization


class EagerSampler:
    def __init__(self) -> None:
        self._params: dict[int, SamplingParams] = {}

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._params[slot] = params

    def sample(
        self, logits: torch.Tensor, requests: Sequence[SampleRequest], tokenization: Tokenization
    ) -> list[SamplerOutput]:
        rows = zip(logits.float(), requests, strict=True)
        return [_sample(row, self._params[request.slot], request, tokenization) for row, request in rows]

    def score(self, logits: torch.Tensor, tokens: Ids, top_n: int) -> list[SamplerOutput]:
        return [
            _describe(row, int(token), top_n) if row.isfinite().all() else (0, 0.0, [], "not_finite")
            for row, token in zip(logits.float(), tokens, strict=True)
        ]


def _sample(
    logits: torch.Tensor, params: SamplingParams, request: SampleRequest, tokenization: Tokenization
) -> SamplerOutput:
    if not logits.isfinite().all():
        return 0, 0.0, [], "not_finite"
    raw = logits.clone() if params.raw_logprobs else None
    logits = adjust(logits, params, request, tokenization)
    if logits.max() == -torch.inf:
        return 0, 0.0, [], "nothing_allowed"
    # The best logit moves to zero before the division, so that no temperature is too small.
    logits = logits - logits.max()
    if params.temperature == 0:
        token = int(logits.argmax())
    else:
        logits = apply_filters(logits / params.temperature, params)
        token = gumbel_max(logits.exp(), params.seed, len(request.tokens))
    return _describe(logits if raw is None else raw, token, params.top_n)


def _describe(logits: torch.Tensor, token: int, top_n: int) -> SamplerOutput:
    logprobs = logits.log_softmax(0)
    top = []
    if top_n:
        ids = logits.sort(descending=True, stable=True).indices[:top_n]
        top = [pair for pair in zip(ids.tolist(), logprobs[ids].tolist(), strict=True) if pair[1] > -torch.inf]
    return token, float(logprobs[token]), top, None
