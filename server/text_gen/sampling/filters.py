"""Top-k, top-p, min-p and typical-p. Each keeps whatever ties with the last token that it needs."""

import torch

from text_gen.sampling.types import SamplingParams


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
