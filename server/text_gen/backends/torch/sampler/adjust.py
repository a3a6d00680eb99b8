"""What requests do to the logits before temperature: watermark, penalties, biases and bans."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import UNSEEN
from text_gen.backends.torch.device import Device, Download
from text_gen.backends.torch.sampler.bans import Bans
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import SampleRequest, SamplingParams, Tokenization

_WATERMARK_KEY = 15_485_863

Row = tuple[SampleRequest, SamplingParams]
# Changes logits in place, once its staging buffer is sent.
Change = Callable[[torch.Tensor], None]


def unchanged(logits: torch.Tensor) -> None:
    pass


class Penalties:
    """Keeps, for each slot that has penalties, twice how often each token is in its output, plus 1 if in its prompt."""

    def __init__(self, slots: int, size: int, device: Device) -> None:
        self._uses = device.zeros(4 * slots * size, torch.int32).view(slots, size)
        self._counted: set[int] = set()

    def forget(self, slot: int) -> None:
        self._counted.discard(slot)

    def stage(self, staging: StagingBuffer, rows: Sequence[Row]) -> tuple[Change, Callable[[torch.Tensor], None]]:
        """What applies them, and what counts the tokens that are then sampled."""
        amounts = np.array([(own.repetition_penalty, own.frequency_penalty, own.presence_penalty) for _, own in rows])
        (numbers,) = (amounts != (1, 0, 0)).any(1).nonzero()
        if not len(numbers):
            return unchanged, unchanged
        requests = [rows[number][0] for number in numbers]
        start_counts = self._stage_histories(
            staging, [request for request in requests if request.slot not in self._counted]
        )
        own, slots = staging.add(numbers, np.int64), staging.add([request.slot for request in requests], np.int64)
        columns = staging.add(amounts[numbers], np.float32)

        def apply(logits: torch.Tensor) -> None:
            start_counts(self._uses)
            repetition, frequency, presence = columns().chunk(3, dim=1)
            uses, values = self._uses.index_select(0, slots()), logits.index_select(0, own())
            values = torch.where(uses > 0, torch.where(values < 0, values * repetition, values / repetition), values)
            logits.index_copy_(0, own(), values - (frequency * (uses >> 1) + presence * (uses > 1)))

        def count(tokens: torch.Tensor) -> None:
            indices = slots() * self._uses.shape[1] + tokens.index_select(0, own())
            self._uses.view(-1).index_add_(0, indices, torch.full_like(indices, 2, dtype=torch.int32))

        return apply, count

    def _stage_histories(self, staging: StagingBuffer, requests: Sequence[SampleRequest]) -> Change:
        """At a slot's first sample the host has all its tokens, since they came with its admission."""
        if not requests:
            return unchanged
        size, indices, counts = self._uses.shape[1], [], []
        for slot, tokens, prompt_length, _ in requests:
            ids, order = np.unique(tokens, return_inverse=True)
            uses = 2 * np.bincount(order[prompt_length:], minlength=len(ids))
            uses[order[:prompt_length]] += 1
            indices.append(slot * size + ids.astype(np.int64))
            counts.append(uses)
            self._counted.add(slot)
        slots = staging.add([request.slot for request in requests], np.int64)
        where, values = staging.add(np.concatenate(indices), np.int64), staging.add(np.concatenate(counts), np.int32)

        def start(uses: torch.Tensor) -> None:
            uses.index_fill_(0, slots(), 0).view(-1).index_copy_(0, where(), values())

        return start


def stage_biases_and_bans(staging: StagingBuffer, rows: Sequence[Row], size: int, tokenization: Tokenization) -> Change:
    biased, biases, banned = [], [], []
    for number, (request, params) in enumerate(rows):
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

    def last_token(request: SampleRequest) -> int:
        return int(
            last_sampled()[request.slot] if last_sampled and request.tokens[-1] == UNSEEN else request.tokens[-1]
        )

    for number, (request, params) in enumerate(rows):
        # An encoder-decoder's first token follows none.
        if params.watermark and len(request.tokens):
            is_green = np.zeros(size, bool)
            is_green[green_list(last_token(request), params.watermark[0], size)] = True
            greens[number] = np.packbits(is_green, bitorder="little")
            deltas.append([params.watermark[1]])
        if (mask := masks.get(request.slot)) is not None:
            allowed[number] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
        if request.slot in bans:
            allowed[number] = bans[request.slot].allowed(request, last_token) & allowed.get(number, np.uint8(0xFF))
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
