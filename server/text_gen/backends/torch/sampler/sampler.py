"""Keeps each slot's parameters, and queues a step's sampling."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from text_gen.backends.torch.device import Device, Download
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler import noise
from text_gen.backends.torch.sampler.adjuster import Adjuster
from text_gen.backends.torch.sampler.draw import draw, score
from text_gen.backends.torch.sampler.outputs import Packed, unpack
from text_gen.backends.torch.sampler.rows import Rows
from text_gen.backends.torch.sampler.settings import Setting, set_keys, settings_of
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization

# Takes logits, the step's masks, and the last token by slot if `needs_last_sampled`. Returns tokens and outputs.
Sample = Callable[[torch.Tensor, Mapping[int, bytes], Download | None], tuple[torch.Tensor, Packed]]


class BatchedSampler:
    """A row that fails still gets an id of the vocabulary, since the next step may be queued to read it.

    It never writes to the logits that it is given.
    """

    def __init__(self, device: Device, kernels: Kernels, slots: int, size: int) -> None:
        self._device, self._kernels, self._size = device, kernels, size
        # By slot. The runner keeps it up to date whenever it leaves a token `UNSEEN`.
        self.last_sampled = device.zeros(8 * slots, torch.int64)
        self._adjuster = Adjuster(device, kernels, size, self.last_sampled)
        # These are by slot too.
        self._settings = np.zeros((slots, len(Setting)), np.float32)
        self._seeds, self._top_n = np.zeros(slots, np.uint64), np.zeros(slots, np.int64)

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._settings[slot] = settings_of(params, self._size)
        self._seeds[slot], self._top_n[slot] = params.seed, params.top_n
        self._adjuster.admit(slot, params)

    def rows(self, requests: Sequence[SampleRequest], settled: Sequence[int] | None = None) -> Rows:
        """For all the requests of a step. Without `settled`, tokens hold up to their row's first draft."""
        return Rows.of(requests, settled)

    def needs_last_sampled(self, requests: Sequence[SampleRequest]) -> bool:
        return self._adjuster.needs_last_sampled(requests)

    def stage(self, staging: StagingBuffer, rows: Rows, tokenization: Tokenization) -> Sample:
        table, top_n = self._settings.take(rows.slots, 0), self._top_n[rows.slots].tolist()
        if np.count_nonzero(table[:, Setting.TEMPERATURE]):
            set_keys(table, noise.keys(self._seeds[rows.slots], rows.lengths))
        adjust = self._adjuster.stage(staging, rows, table, tokenization.end_ids)
        known, most = min(tokenization.known, self._size), min(max(top_n), self._size)

        def sample(
            logits: torch.Tensor, masks: Mapping[int, bytes], last_sampled: Download | None
        ) -> tuple[torch.Tensor, Packed]:
            logits = _aligned(logits)
            adjusted, settings = adjust(logits, masks, last_sampled)
            tokens, values = self._kernels[draw](logits, adjusted, settings, known, most)
            return tokens, Packed(values, top_n)

        return sample

    def score_rows(self, logits: torch.Tensor, tokens: torch.Tensor, top_n: int) -> Packed:
        """The model's own logprob of the given token in each row."""
        return Packed(self._kernels[score](_aligned(logits), tokens, min(top_n, self._size)), [top_n] * len(logits))


class SynchronousSampler(BatchedSampler):
    """As a `Sampler`, for a caller that wants the output at once."""

    def sample(
        self, logits: torch.Tensor, requests: Sequence[SampleRequest], tokenization: Tokenization
    ) -> list[SamplerOutput]:
        staging = StagingBuffer()
        sample = self.stage(staging, self.rows(requests), tokenization)
        staging.send(self._device)
        masks = {number: own.allowed for number, own in enumerate(requests) if own.allowed is not None}
        return self._read(sample(logits, masks, None)[1])

    def score(self, logits: torch.Tensor, tokens: Ids, top_n: int) -> list[SamplerOutput]:
        return self._read(self.score_rows(logits, torch.tensor(tokens.tolist(), device=logits.device), top_n))

    def _read(self, packed: Packed) -> list[SamplerOutput]:
        return unpack(self._device.download(packed.values)(), packed.top_n)


def _aligned(logits: torch.Tensor) -> torch.Tensor:
    """A view that starts anywhere else would make Triton compile again, in the middle of a step."""
    is_aligned = logits.is_contiguous() and logits.storage_offset() % 8 == 0
    return logits if is_aligned else logits.clone(memory_format=torch.contiguous_format)
