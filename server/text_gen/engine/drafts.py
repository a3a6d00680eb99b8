"""Speculative decoding: which of a row's draft tokens are accepted.

Sampling noise depends only on seed, position and token id. So a draft is accepted exactly when it is the token that is
sampled at its position, and the output is that of plain decoding at any temperature, with no rejection sampling.
"""

from collections.abc import Sequence

from text_gen.backends.base import FAILED
from text_gen.sampling.types import SampleRequest


def count_yielded(requests: Sequence[SampleRequest], tokens: Sequence[int], row: range) -> int:
    """How many of the `tokens` that were sampled for the `requests` of one `row` hold.

    Those are the accepted drafts and the token after them. A fault there is left for the next step to meet again,
    since the request may end at one of the drafts.
    """
    last = next(index for index in row if tokens[index] != requests[index].draft)
    accepted = last - row.start
    return accepted if accepted and tokens[last] == FAILED else accepted + 1
