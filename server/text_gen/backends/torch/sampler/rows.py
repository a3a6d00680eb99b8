"""One row of logits for the sampler. A row of the batch that has drafts makes one for each, and one more."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from text_gen.sampling.types import SampleRequest, SamplingParams

# Changes logits in place, once its staging buffer is sent.
Change = Callable[[torch.Tensor], None]


class Row(NamedTuple):
    request: SampleRequest
    params: SamplingParams
    # Its index among the step's sample requests.
    number: int
    # How many of the request's tokens are known to hold. The rest are drafts, so no state of a slot may keep them.
    settled: int


def unchanged(logits: torch.Tensor) -> None:
    pass
