"""The sampler's summary of a row of logits: a few numbers for each group of neighbouring tokens.

One pass over the logits makes it. After that, a kernel reads only the groups that can still matter.
"""

import math

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import INTERPRETED
from text_gen.backends.torch.sampler.settings import Setting

LARGEST = tl.constexpr(3.4028234663852886e38)
INFINITY = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))

TEMPERATURE, TOP_K, TOP_P, MIN_P, TYPICAL_P, IS_FILTERED, IS_RAW, ADJUSTED_ROW, KEY_LOW, KEY_HIGH = (
    tl.constexpr(column.value) for column in Setting
)
SETTINGS = tl.constexpr(len(Setting))

# A summary has one float32 for each group in each of these planes. Ids are stored as their bits.
# The best of the model's own logits, and their odds against it. That sum is NaN if any of them is not finite.
RAW_BEST, RAW_SUM = tl.constexpr(0), tl.constexpr(1)
# The same for the tokens that may be sampled, at the row's temperature.
BEST, SUM = tl.constexpr(2), tl.constexpr(3)
# The token that the group would sample, and its score with noise against the group's best logit.
WINNER, SCORE = tl.constexpr(4), tl.constexpr(5)
# The groups that the filters look at. And in the first entry alone, the least logit that they keep.
SHORTLIST, FLOOR = tl.constexpr(6), tl.constexpr(7)
PLANES = tl.constexpr(8)


@triton.jit
def scale_of(temperature: tl.tensor) -> tl.tensor:
    """The factor from logits to binary logarithms of odds. It is never 0 or infinite, which would make NaN."""
    return tl.minimum(tl.maximum(LOG2_E / tl.where(temperature == 0, 1.0, temperature), 1.2e-38), LARGEST)


@triton.jit
def load_logits(
    raw: tl.tensor, adjusted: tl.tensor, adjusted_row: tl.tensor, ids: tl.tensor, known: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """From that row of `adjusted`, or from `raw` if it is negative. From `known` on they are minus infinity."""
    if adjusted_row < 0:
        logits = tl.load(raw + ids, ids < SIZE).to(tl.float32)
    else:
        logits = tl.load(adjusted + adjusted_row.to(tl.int64) * SIZE + ids, ids < SIZE)
    return tl.where(ids < known, logits, -INFINITY)


@triton.jit
def summarize_groups(
    logits: tl.tensor,
    ids: tl.tensor,
    summaries: tl.tensor,
    is_group: tl.tensor,
    settings: tl.tensor,
    needs_sum: tl.tensor,
    needs_noise: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """`logits` and `ids` have a row for each group, and `summaries` points to each one's entry in the first plane."""
    best = tl.max(logits, 1)
    log_odds = (logits - tl.maximum(best, -LARGEST)[:, None]) * scale_of(tl.load(settings + TEMPERATURE))
    total, scores, score = tl.zeros_like(best), logits, best
    if needs_sum:
        total = tl.sum(tl.exp2(log_odds), 1)
    if needs_noise:
        scores = log_odds - _log2(_exponential_noise(ids, settings))
        score = tl.max(scores, 1)
    winner = tl.min(tl.where(scores == score[:, None], ids, 2**30), 1)
    tl.store(summaries + BEST * GROUPS, best, is_group)
    tl.store(summaries + SUM * GROUPS, total, is_group)
    tl.store(summaries + WINNER * GROUPS, winner.to(tl.float32, bitcast=True), is_group)
    tl.store(summaries + SCORE * GROUPS, score, is_group)


@triton.jit
def _exponential_noise(ids: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """That of `sampler.noise`, times a constant."""
    low = tl.load(settings + KEY_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(settings + KEY_HIGH).to(tl.uint32, bitcast=True)
    bits = _mix32(_mix32(ids.to(tl.uint32) ^ low) + high)
    u = tl.minimum((bits >> 1).to(tl.int32).to(tl.float32) * 2.0**-31 + 2.0**-32, 1 - 2.0**-24)
    # The smallest values decide the sample, and for those 1 - u has lost its digits. So they take the series.
    series = u * (LOG2_E + u * (LOG2_E / 2 + u * (LOG2_E / 3 + u * (LOG2_E / 4 + u * (LOG2_E / 5)))))
    return tl.where(u < 1 / 16, series, -_log2(1 - u))


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """In one instruction, to 22 bits. Triton's takes about twenty."""
    if INTERPRETED:
        result = tl.log2(x)
    else:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result
