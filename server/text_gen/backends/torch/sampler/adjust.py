"""What requests do to the logits before temperature: watermark, biases, bans and masks."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import UNSEEN
from text_gen.backends.torch.device import Device, Download
from text_gen.backends.torch.sampler.bans import Bans
from text_gen.backends.torch.sampler.rows import Change, Row, unchanged
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import Tokenization

_WATERMARK_KEY = 15_485_863


def stage_biases_and_bans(staging: StagingBuffer, rows: Sequence[Row], size: int, tokenization: Tokenization) -> Change:
    biased, biases, banned = [], [], []
    for number, (request, params, _, _) in enumerate(rows):
        for token, bias in params.logit_bias:
            if token < size:
                biased.append(number * size + token)
                biases.append(bias)
        if len(request.tokens) - request.prompt_length < params.min_new_tokens:
            stops = (*tokenization.end_ids, *params.stop_token_ids)
            banned += [number * size + token for token in stops if token < size]
    indices = staging.add(biased, np.int64)
    amounts = staging.add(biases, np.float32)
    ends = staging.add(banned, np.int64)

    def apply(logits: torch.Tensor) -> None:
        if biased:
            logits.view(-1).index_add_(0, indices(), amounts())
        # An extreme setting must not make an infinity, whose distance from the best logit would be NaN.
        logits.nan_to_num_()
        if banned:
            logits.view(-1).index_fill_(0, ends(), -torch.inf)
        if tokenization.known < size:
            logits[:, tokenization.known :].fill_(-torch.inf)

    return apply


def green_list(previous: int, gamma: float, size: int) -> NDArray[np.int64]:
    """The ids that a watermark favours. Its detectors use the CPU's generator, so no other device can make them."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous)
    return torch.randperm(size, generator=generator).numpy()[: int(size * gamma)]


def send_late(
    device: Device,
    rows: Sequence[Row],
    size: int,
    masks: Mapping[int, bytes],
    bans: Mapping[int, Bans],
    last_sampled: Download | None,
) -> tuple[Change, Change]:
    """What applies watermarks, and what applies masks and `bans`. The host makes all from the last step's token.

    So they have a staging buffer of their own, which is packed while the forward pass runs.
    """
    staging, width = StagingBuffer(), -(-size // 8)
    greens, deltas, allowed = {}, [], {}

    def seen(slot: int, token: int) -> int:
        return int(last_sampled()[slot] if last_sampled and token == UNSEEN else token)

    for index, (request, params, number, settled) in enumerate(rows):
        # An encoder-decoder's first token follows none.
        if params.watermark and len(request.tokens):
            is_green = np.zeros(size, bool)
            is_green[green_list(seen(request.slot, request.tokens[-1]), params.watermark[0], size)] = True
            greens[index] = np.packbits(is_green, bitorder="little")
            deltas.append([params.watermark[1]])
        if (mask := masks.get(number)) is not None:
            allowed[index] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
        if request.slot in bans:
            allowed[index] = bans[request.slot].allowed(request, settled, seen) & allowed.get(index, np.uint8(0xFF))
    amounts = staging.add(deltas, np.float32)
    changes = (
        _stage_bitsets(staging, greens, lambda logits, is_green: logits + amounts() * is_green),
        _stage_bitsets(staging, allowed, lambda logits, is_allowed: logits.masked_fill_(~is_allowed, -torch.inf)),
    )
    staging.send(device)
    return changes


def _stage_bitsets(
    staging: StagingBuffer,
    bitsets: dict[int, NDArray[np.uint8]],
    change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> Change:
    if not bitsets:
        return unchanged
    own, packed = staging.add(list(bitsets), np.int64), staging.add(np.stack(list(bitsets.values())), np.uint8)
    bits = staging.add(1 << np.arange(8), np.uint8)

    def apply(logits: torch.Tensor) -> None:
        is_set = (packed()[:, :, None] & bits()).flatten(1)[:, : logits.shape[1]] != 0
        logits.index_copy_(0, own(), change(logits.index_select(0, own()), is_set))

    return apply
