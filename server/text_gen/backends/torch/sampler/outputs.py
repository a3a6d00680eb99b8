"""The sampler's output as it leaves the device: each row's token, fault and logprob, and then its likeliest tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.sampling.types import Fault, SamplerOutput

_FAULTS: tuple[Fault | None, ...] = (None, "nothing_allowed", "not_finite", "not_finite")


class Packed(NamedTuple):
    # All int32, with floats as their bits.
    values: torch.Tensor
    top_n: Sequence[int]

    @property
    def has_failed(self) -> torch.Tensor:
        return self.values[:, 0] != 0

    @property
    def sampled(self) -> torch.Tensor:
        """Each row's fault, token and logprob."""
        return torch.cat([self.values[:, :2], self.values[:, 1 + self.values.shape[1] // 2, None]], dim=1)


def is_finite(logits: torch.Tensor) -> torch.Tensor:
    least, most = logits.aminmax(dim=1)
    return (least > -torch.inf) & (most < torch.inf)


def pack(
    logits: torch.Tensor, tokens: torch.Tensor, was_finite: torch.Tensor, best: torch.Tensor, top_n: Sequence[int]
) -> Packed:
    """`logits` are at most 0. `best` is what the best one was before it was moved there."""
    logprobs = logits - logits.exp().sum(1, keepdim=True).log()
    faults = (best == -torch.inf) + 2 * ~was_finite
    ids = tokens[:, None]
    if most := min(max(top_n), logits.shape[1]):
        # Magnitudes are in the order of their bits. With the id below them, of equal logits the lowest comes first.
        ranks = logits.abs().view(torch.int32).long() << 32 | torch.arange(logits.shape[1], device=logits.device)
        ids = torch.cat([ids, ranks.topk(most, largest=False).indices], dim=1)
    values = torch.cat([faults[:, None].int(), ids.int(), logprobs.gather(1, ids).view(torch.int32)], dim=1)
    return Packed(values, top_n)


def unpack(values: NDArray[np.int32], top_n: Sequence[int]) -> list[SamplerOutput]:
    rows = values.reshape(len(top_n), -1)
    middle = 1 + rows.shape[1] // 2
    columns = rows[:, 0].tolist(), rows[:, 1:middle].tolist(), rows.view(np.float32)[:, middle:].tolist()
    outputs: list[SamplerOutput] = []
    for fault, ids, logprobs, count in zip(*columns, top_n, strict=True):
        top = [pair for pair in zip(ids[1:], logprobs[1:], strict=True) if pair[1] > -math.inf][:count] if count else []
        outputs.append((0, 0.0, [], _FAULTS[fault]) if fault else (ids[0], logprobs[0], top, None))
    return outputs
