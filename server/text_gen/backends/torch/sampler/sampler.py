"""The order of the passes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from text_gen.backends.torch.device import Device, Download
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.adjust import send_late, stage_biases_and_bans
from text_gen.backends.torch.sampler.bans import Bans
from text_gen.backends.torch.sampler.filters import stage_random_sampling
from text_gen.backends.torch.sampler.outputs import Packed, is_finite, pack, unpack
from text_gen.backends.torch.sampler.penalties import Penalties
from text_gen.backends.torch.sampler.rows import Row
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization

# Takes logits, the step's masks, and the last token by slot if `needs_last_sampled`. Returns tokens and outputs.
Sample = Callable[[torch.Tensor, Mapping[int, bytes], Download | None], tuple[torch.Tensor, Packed]]


class BatchedSampler:
    """A row that fails still gets an id of the vocabulary, since the next step may be queued to read it."""

    def __init__(self, device: Device, kernels: Kernels, slots: int, size: int) -> None:
        self._device, self._kernels, self._size = device, kernels, size
        # By slot. The runner keeps it up to date whenever it leaves a token `UNSEEN`.
        self.last_sampled = device.zeros(8 * slots, torch.int64)
        self._penalties = Penalties(size, self.last_sampled, device)
        self._params: dict[int, SamplingParams] = {}
        # Only for the slots that have any.
        self._bans: dict[int, Bans] = {}

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._params[slot] = params
        self._penalties.forget(slot)
        self._bans.pop(slot, None)
        if params.allowed_token_ids or params.bad_words:
            self._bans[slot] = Bans(params, self._size)

    def rows(self, requests: Sequence[SampleRequest]) -> list[Row]:
        """For all the requests of a step."""
        rows: list[Row] = []
        for number, request in enumerate(requests):
            follows_draft = number and requests[number - 1].draft is not None
            settled = rows[-1].settled if follows_draft else len(request.tokens)
            rows.append(Row(request, self._params[request.slot], number, settled))
        return rows

    def needs_last_sampled(self, requests: Sequence[SampleRequest]) -> bool:
        return any(
            self._params[slot].watermark or (slot in self._bans and self._bans[slot].follows_output)
            for slot, *_ in requests
        )

    def stage(self, staging: StagingBuffer, rows: Sequence[Row], tokenization: Tokenization) -> Sample:
        penalize = self._penalties.stage(staging, rows)
        bias_and_ban = stage_biases_and_bans(staging, rows, self._size, tokenization)
        sample_randomly = stage_random_sampling(staging, rows, self._size, self._kernels)
        raw_rows = [number for number, row in enumerate(rows) if row.params.raw_logprobs]
        raw_numbers = staging.add(raw_rows, np.int64) if raw_rows else None

        def sample(
            logits: torch.Tensor, masks: Mapping[int, bytes], last_sampled: Download | None
        ) -> tuple[torch.Tensor, Packed]:
            logits = logits.float()
            was_finite = is_finite(logits)
            raw = logits.index_select(0, raw_numbers()) if raw_numbers else None
            watermark, mask = send_late(self._device, rows, self._size, masks, self._bans, last_sampled)
            for change in (watermark, penalize, bias_and_ban, mask):
                change(logits)
            # The best logit moves to zero before any division, so that no temperature is too small.
            best, tokens = logits.max(1)
            logits -= best.nan_to_num()[:, None]
            sample_randomly(logits, tokens)
            if raw_numbers and raw is not None:
                logits.index_copy_(0, raw_numbers(), raw.sub_(raw.amax(1, keepdim=True)))
            return tokens, pack(logits, tokens, was_finite, best, [row.params.top_n for row in rows])

        return sample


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
        return self._read(score(logits, torch.tensor(tokens.tolist(), device=logits.device), top_n))

    def _read(self, packed: Packed) -> list[SamplerOutput]:
        return unpack(self._device.download(packed.values)(), packed.top_n)


def score(logits: torch.Tensor, tokens: torch.Tensor, top_n: int) -> Packed:
    best = logits.amax(1).float()
    return pack(logits - best[:, None], tokens, is_finite(logits), best, [top_n] * len(logits))
