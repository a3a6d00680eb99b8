"""The host's side of watermarks, penalties, biases, bans and masks: which rows of a step have any, and their inputs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import UNSEEN
from text_gen.backends.torch.device import Device, Download
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.adjust import Adjustment, Adjustments, add_biases, adjust
from text_gen.backends.torch.sampler.bans import Bans
from text_gen.backends.torch.sampler.penalties import Penalties
from text_gen.backends.torch.sampler.rows import Indices, Rows
from text_gen.backends.torch.sampler.settings import Setting, Settings, Table
from text_gen.backends.torch.staging import Column, StagingBuffer
from text_gen.sampling.types import SampleRequest, SamplingParams

# Takes what `Sample` does. Returns the logits of the rows that have any adjustment, and the settings of all.
Adjust = Callable[[torch.Tensor, Mapping[int, bytes], Download | None], tuple[torch.Tensor | None, Settings]]

_WATERMARK_KEY = 15_485_863
# Tokens, each once, and what is added to their logits.
_Biases = tuple[Indices, NDArray[np.float32]]


class Adjuster:
    def __init__(self, device: Device, kernels: Kernels, size: int, last_sampled: torch.Tensor) -> None:
        self._device, self._kernels, self._size, slots = device, kernels, size, len(last_sampled)
        self._penalties = Penalties(size, last_sampled, device, kernels)
        self._no_bitsets = device.zeros(-(-size // 8), torch.uint8)[None]
        # These are by slot.
        self._table = np.zeros((slots, len(Adjustment)), np.float32)
        self._always_adjusts = np.zeros(slots, bool)
        self._min_new_tokens = np.zeros(slots, np.int64)
        self._params: dict[int, SamplingParams] = {}
        # And these only for the slots that have any.
        self._watermarks: dict[int, float] = {}
        self._bans: dict[int, Bans] = {}
        self._biases: dict[int, dict[tuple[int, ...], _Biases]] = {}

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._penalties.forget(slot)
        for by_slot in (self._watermarks, self._bans, self._biases):
            by_slot.pop(slot, None)
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        is_penalized = penalties != (1, 0, 0)
        delta = params.watermark[1] if params.watermark else 0
        self._table[slot] = 0, slot if is_penalized else -1, *penalties, -1, delta, -1
        self._params[slot], self._min_new_tokens[slot] = params, params.min_new_tokens
        if params.watermark:
            self._watermarks[slot] = params.watermark[0]
        if params.allowed_token_ids or params.bad_words:
            self._bans[slot] = Bans(params, self._size)
        if params.logit_bias or params.min_new_tokens:
            self._biases[slot] = {}
        self._always_adjusts[slot] = bool(is_penalized or params.watermark or params.logit_bias or slot in self._bans)

    def needs_last_sampled(self, requests: Sequence[SampleRequest]) -> bool:
        slots = {*self._watermarks, *(slot for slot, bans in self._bans.items() if bans.follows_output)}
        return bool(slots) and any(request.slot in slots for request in requests)

    def stage(self, staging: StagingBuffer, rows: Rows, settings: Table, end_ids: Sequence[int]) -> Adjust:
        """Also stages `settings`, with the place of each row among the adjusted ones."""
        least = self._min_new_tokens[rows.slots]
        if np.count_nonzero(is_young := least > 0):
            is_young &= rows.lengths - np.array([request.prompt_length for request in rows.requests]) < least
        (numbers,) = (self._always_adjusts[rows.slots] | is_young).nonzero()
        table, count, biasing = self._table[:0], None, None
        if len(numbers):
            table = self._table[rows.slots[numbers]]
            table[:, Adjustment.ROW], settings[numbers, Setting.ADJUSTED_ROW] = numbers, np.arange(len(numbers))
            if (is_penalized := table[:, Adjustment.SLOT] >= 0).any():
                count = self._penalties.stage(staging, rows, numbers[is_penalized])
                table = _with_drafts(table, rows, numbers, is_penalized)
            biasing = self._stage_biases(staging, rows.slots[numbers], is_young[numbers], tuple(end_ids))
        early_table, early_settings = staging.add(table, np.float32), staging.add(settings, np.float32)

        def apply(
            logits: torch.Tensor, masks: Mapping[int, bytes], last_sampled: Download | None
        ) -> tuple[torch.Tensor | None, Settings]:
            late = self._send_late(rows, table, settings, masks, last_sampled)
            on_device = late[1] if late else Settings(early_settings(), settings)
            if not late and not len(table):
                return None, on_device
            if count:
                count()
            adjustments = late[0] if late else Adjustments(early_table(), table, self._no_bitsets)
            adjusted = self._kernels[adjust](logits, adjustments, self._penalties.uses)
            if biasing:
                self._kernels[add_biases](adjusted, biasing[0](), biasing[1]())
            return adjusted, on_device

        return apply

    def _stage_biases(
        self, staging: StagingBuffer, slots: Indices, is_young: NDArray[np.bool_], end_ids: tuple[int, ...]
    ) -> tuple[Column, Column] | None:
        """Indices into the adjusted logits, and what to add there. A young row may not end yet."""
        places, parts = [], []
        for place, slot in enumerate(slots.tolist() if self._biases else ()):
            if (by_bans := self._biases.get(slot)) is not None:
                params = self._params[slot]
                banned = end_ids + params.stop_token_ids if is_young[place] else ()
                if banned not in by_bans:
                    by_bans[banned] = _merge_biases(params.logit_bias, banned, self._size)
                places.append(place)
                parts.append(by_bans[banned])
        lengths = [len(ids) for ids, _ in parts]
        if not any(lengths):
            return None
        ids, amounts = map(np.concatenate, zip(*parts, strict=True))
        return staging.add(np.repeat(places, lengths) * self._size + ids, np.int64), staging.add(amounts, np.float32)

    def _send_late(
        self, rows: Rows, table: Table, settings: Table, masks: Mapping[int, bytes], last_sampled: Download | None
    ) -> tuple[Adjustments, Settings] | None:
        """The bitsets, if any row has one, with tables that name them and that have the rows with only a mask.

        They follow from the last step's token. So they get a copy of their own, packed while the forward pass runs.
        """
        if not (masks or self._watermarks or self._bans):
            return None
        numbers = np.fromiter(masks, np.int64, len(masks)) - rows.first
        numbers = numbers[(numbers >= 0) & (numbers < len(rows))]
        numbers, settings = numbers[settings[numbers, Setting.ADJUSTED_ROW] < 0], settings.copy()
        settings[numbers, Setting.ADJUSTED_ROW] = len(table) + np.arange(len(numbers))
        more = np.full((len(numbers), table.shape[1]), -1, np.float32)
        more[:, : len(Adjustment)], more[:, Adjustment.ROW] = self._table[rows.slots[numbers]], numbers
        table = np.concatenate([table, more])
        bitsets = self._list_bitsets(table, rows, masks, last_sampled)
        if not bitsets:
            return None
        staging = StagingBuffer()
        sent = staging.add(table, np.float32), staging.add_rows(bitsets), staging.add(settings, np.float32)
        staging.send(self._device)
        return Adjustments(sent[0](), table, sent[1]()), Settings(sent[2](), settings)

    def _list_bitsets(
        self, table: Table, rows: Rows, masks: Mapping[int, bytes], last_sampled: Download | None
    ) -> list[NDArray[np.uint8]]:
        """Also writes into `table` which are whose."""
        width = self._no_bitsets.shape[1]
        bitsets: list[NDArray[np.uint8]] = []

        def seen(slot: int, token: int) -> int:
            return int(last_sampled()[slot] if last_sampled and token == UNSEEN else token)

        for place, number in enumerate(table[:, Adjustment.ROW].astype(np.int64).tolist()):
            request = rows.requests[number]
            # An encoder-decoder's first token follows none.
            if request.slot in self._watermarks and len(request.tokens):
                previous = seen(request.slot, request.tokens[-1])
                table[place, Adjustment.GREEN_LIST] = len(bitsets)
                bitsets.append(_green_bitset(previous, self._watermarks[request.slot], self._size))
            mask = masks.get(rows.first + number)
            allowed = None if mask is None else np.frombuffer(mask.ljust(width, b"\0"), np.uint8, width)
            if bans := self._bans.get(request.slot):
                own = bans.allowed(request, int(rows.settled[number]), seen)
                allowed = own if allowed is None else own & allowed
            if allowed is not None:
                table[place, Adjustment.MASK] = len(bitsets)
                bitsets.append(allowed)
        return bitsets


def green_list(previous: int, gamma: float, size: int) -> NDArray[np.int64]:
    """The ids that a watermark favours. Its detectors use the CPU's generator, so no other device can make them."""
    generator = torch.Generator().manual_seed(_WATERMARK_KEY * previous)
    return torch.randperm(size, generator=generator).numpy()[: int(size * gamma)]


@lru_cache(2048)
def _green_bitset(previous: int, gamma: float, size: int) -> NDArray[np.uint8]:
    """Each takes a shuffle of the whole vocabulary, and a few thousand tokens make up most of any text."""
    is_green = np.zeros(size, bool)
    is_green[green_list(previous, gamma, size)] = True
    return np.packbits(is_green, bitorder="little")


def _with_drafts(table: Table, rows: Rows, numbers: Indices, is_penalized: NDArray[np.bool_]) -> Table:
    """Penalties count a row's drafts too, but only for that row."""
    counts = (rows.lengths - rows.settled)[numbers] * is_penalized
    if not counts.any():
        return table
    drafts = np.full((len(table), counts.max()), -1, np.float32)
    for place in counts.nonzero()[0]:
        drafts[place, : counts[place]] = rows.requests[numbers[place]].tokens[-counts[place] :]
    return np.concatenate([table, drafts], axis=1)


def _merge_biases(biases: Sequence[tuple[int, float]], banned: Sequence[int], size: int) -> _Biases:
    sums: dict[int, float] = defaultdict(float)
    for token, bias in biases:
        sums[token] += bias
    largest = float(np.finfo(np.float32).max)
    merged = {token: min(max(bias, -largest), largest) for token, bias in sums.items()} | dict.fromkeys(banned, -np.inf)
    ids = [token for token in merged if token < size]
    return np.array(ids, np.int64), np.array([merged[token] for token in ids], np.float32)
