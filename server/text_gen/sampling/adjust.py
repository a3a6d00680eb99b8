"""What a request does to the logits before temperature: watermark, penalties, biases and bans."""

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.sampling.types import Ids, SampleRequest, SamplingParams, Tokenization

_WATERMARK_KEY = 15_485_863


def green_list(previous: int, gamma: float, size: int) -> NDArray[np.int64]:
    """The ids that a watermark favours. Its detectors use the CPU's generator, so no other device can make them."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous)
    return torch.randperm(size, generator=generator).numpy()[: int(size * gamma)]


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
