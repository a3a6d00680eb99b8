"""The reference for both samplers: plain torch, a row at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from text_gen.backends.torch.sampler import noise
from text_gen.backends.torch.sampler.adjuster import green_list
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization


class ReferenceSampler:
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
        key = torch.from_numpy(noise.keys(np.array([params.seed], np.uint64), np.array([len(request.tokens)])))
        token = int((logits.exp() / noise.exponential_noise(key, len(logits))[0]).argmax())
    return _describe(logits if raw is None else raw, token, params.top_n)


def _describe(logits: torch.Tensor, token: int, top_n: int) -> SamplerOutput:
    logprobs = logits.log_softmax(0)
    top = []
    if top_n:
        ids = logits.sort(descending=True, stable=True).indices[:top_n]
        top = [pair for pair in zip(ids.tolist(), logprobs[ids].tolist(), strict=True) if pair[1] > -torch.inf]
    return token, float(logprobs[token]), top, None


def adjust(
    logits: torch.Tensor, params: SamplingParams, request: SampleRequest, tokenization: Tokenization
) -> torch.Tensor:
    size, device = len(logits), logits.device
    tokens = torch.from_numpy(request.tokens.astype(np.int64)).to(device)
    if params.watermark and len(tokens):
        gamma, delta = params.watermark
        logits[torch.from_numpy(green_list(int(request.tokens[-1]), gamma, size)).to(device)] += delta
    seen, penalty = logits[tokens], params.repetition_penalty
    logits[tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
    counts = torch.bincount(tokens[request.prompt_length :], minlength=size)
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    for token, bias in params.logit_bias:
        logits[token : token + 1] += bias
    # An extreme setting must not make an infinity, whose distance from the best logit would be NaN.
    logits = logits.nan_to_num()

    output = request.tokens[request.prompt_length :]
    barred = [word[-1] for word in params.bad_words if word and _ends_with(output, word[:-1])]
    if len(output) < params.min_new_tokens:
        barred += [*tokenization.end_ids, *params.stop_token_ids]
    if barred:
        logits[[token for token in barred if token < size]] = -torch.inf
    if params.allowed_token_ids:
        is_barred = np.isin(np.arange(size), params.allowed_token_ids, invert=True)
        logits[torch.from_numpy(is_barred).to(device)] = -torch.inf
    logits[tokenization.known :] = -torch.inf
    if request.allowed is not None:
        allowed = np.unpackbits(
            np.frombuffer(request.allowed.ljust(size, b"\0"), np.uint8), count=size, bitorder="little"
        )
        logits[torch.from_numpy(allowed == 0).to(device)] = -torch.inf
    return logits


def _ends_with(tokens: Ids, ending: tuple[int, ...]) -> bool:
    return not ending or tuple(tokens[-len(ending) :].tolist()) == ending


def apply_filters(logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    if 0 < params.top_k < len(logits):
        logits = _keep(logits, logits >= logits.topk(params.top_k).values[-1])
    if params.top_p < 1:
        logits = _keep_mass(logits, logits, params.top_p)
    if params.min_p > 0:
        logits = _keep(logits, (logits - logits.max()).exp() >= min(params.min_p, 1))
    if params.typical_p < 1:
        logprobs = logits.log_softmax(0)
        entropy = -(logprobs * logprobs.exp()).nansum()
        logits = _keep_mass(logits, -(logprobs + entropy).abs(), params.typical_p)
    return logits


def _keep_mass(logits: torch.Tensor, keys: torch.Tensor, mass: float) -> torch.Tensor:
    """Keeps the tokens of the highest keys, until their probabilities add up to `mass`."""
    ranked, order = keys.sort(descending=True)
    short_of_mass = (logits.softmax(0)[order].cumsum(0) < mass).sum()
    return _keep(logits, keys >= ranked[short_of_mass.clamp(max=len(keys) - 1)])


def _keep(logits: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    return logits.masked_fill(~kept, -torch.inf)
