"""The sampler's output as it leaves the device: each row's token, fault and logprob, and then its likeliest tokens."""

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
    logits: torch.Tensor, tokens: torch.Tensor, was_finite: torch.Tensor, best: torch.Tensor, top_n: int
) -> torch.Tensor:
    """`logits` are at most 0. `best` is what the best one was before it was moved there."""
    logprobs = logits - logits.exp().sum(1, keepdim=True).log()
    faults = (best == -torch.inf) + 2 * ~was_finite
    ids = tokens[:, None]
    if top_n:
        # Magnitudes are in the order of their bits. With the id below them, of equal logits the lowest comes first.
        ranks = logits.abs().view(torch.int32).long() << 32 | torch.arange(logits.shape[1], device=logits.device)
        ids = torch.cat([ids, ranks.topk(top_n, largest=False).indices], dim=1)
    return torch.cat([faults[:, None].int(), ids.int(), logprobs.gather(1, ids).view(torch.int32)], dim=1)


def unpack(values: NDArray[np.int32], top_n: Sequence[int]) -> list[SamplerOutput]:
    rows = values.reshape(len(top_n), -1)
    middle = 1 + rows.shape[1] // 2
    floats = rows.view(np.float32)
    pairs = zip(rows[:, 1].tolist(), floats[:, middle].tolist(), strict=True)
    outputs: list[SamplerOutput] = [(token, logprob, [], None) for token, logprob in pairs]
    if middle > 2:
        # Tokens that cannot be sampled come last, and are left out.
        counts = np.minimum(top_n, (floats[:, middle + 1 :] > -np.inf).sum(1))
        for row, count in zip(counts.nonzero()[0].tolist(), counts[counts > 0].tolist(), strict=True):
            ids, logprobs = rows[row, 2 : 2 + count].tolist(), floats[row, middle + 1 : middle + 1 + count].tolist()
            outputs[row][2].extend(zip(ids, logprobs, strict=True))
    for row in rows[:, 0].nonzero()[0].tolist():
        outputs[row] = 0, 0.0, [], _FAULTS[rows[row, 0]]
    return outputs
