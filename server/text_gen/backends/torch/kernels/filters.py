"""Top-k, top-p, min-p and typical-p with no sort, in one program for each row that has any.

Each keeps the tokens up to some distance from the best logit, or for typical-p from the mean. The row's summary bounds
that distance, and in a trained model leaves only a few groups within it. A search over those finds the exact distance.
All sums have a fixed order, so results repeat.
"""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.summaries import (
    ADJUSTED_ROW,
    BEST,
    FLOOR,
    INFINITY,
    IS_FILTERED,
    IS_RAW,
    LARGEST,
    MIN_P,
    PLANES,
    SETTINGS,
    SHORTLIST,
    SUM,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TYPICAL_P,
    load_logits,
    scale_of,
    summarize_groups,
)

# The neighbouring logits that one thread loads at once.
RUN = tl.constexpr(8)
_LARGEST_BITS = tl.constexpr(0x7F7FFFFF)


@Chained
@triton.jit(do_not_specialize=["known"])
def _filter(
    logits: tl.tensor,
    adjusted: tl.tensor,
    settings: tl.tensor,
    summary: tl.tensor,
    known: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
    RESOLUTION: tl.constexpr,
) -> None:
    """Rewrites the row's summary to be that of the tokens that it keeps, with their noise."""
    row = tl.program_id(0).to(tl.int64)
    settings += row * SETTINGS
    summary += row * PLANES * GROUPS
    release_next()
    await_previous()
    if tl.load(settings + IS_FILTERED) == 0:
        return
    top_k, top_p, min_p = tl.load(settings + TOP_K), tl.load(settings + TOP_P), tl.load(settings + MIN_P)
    typical_p, scale = tl.load(settings + TYPICAL_P), scale_of(tl.load(settings + TEMPERATURE))
    adjusted_row = tl.load(settings + ADJUSTED_ROW).to(tl.int32)

    groups = tl.arange(0, GROUPS)
    bests = tl.load(summary + BEST * GROUPS + groups, groups * GROUP < SIZE, -INFINITY)
    sums = tl.load(summary + SUM * GROUPS + groups, groups * GROUP < SIZE, 0.0)
    best = tl.max(bests)
    gaps = best - bests
    # What the filters keep is at most `reach` below the best logit.
    reach = tl.full([], LARGEST, tl.float32)
    min_p_reach, total = reach, tl.zeros_like(reach)
    if min_p > 0:
        min_p_reach = tl.minimum(tl.abs(tl.log2(min_p) / scale), LARGEST)
    if top_k > 0:
        reach = _bound(gaps, tl.zeros_like(sums), tl.zeros_like(scale), top_k, GROUP)
    elif top_p > 0:
        total = tl.sum(sums * tl.exp2(-gaps * scale))
        reach = tl.minimum(_bound(gaps, sums, scale, top_p * total, GROUP), min_p_reach)
    else:
        reach = min_p_reach

    is_listed = gaps <= reach
    count = tl.sum(is_listed.to(tl.int32))
    shortlist = summary + SHORTLIST * GROUPS
    tl.store(shortlist + tl.cumsum(is_listed.to(tl.int32), 0) - 1, groups.to(tl.float32, bitcast=True), is_listed)
    tl.store(summary + BEST * GROUPS + groups, -INFINITY, ~is_listed)
    tl.debug_barrier()
    source = (logits + row * SIZE, adjusted, adjusted_row, known, shortlist, count, best)

    resolution = tl.where(adjusted_row < 0, RESOLUTION, 0.0)
    if top_k > 0:
        reach = _search(source, reach, None, None, top_k, resolution, SIZE, GROUP, TILE, PIVOTS)
    if top_p > 0:
        if top_k > 0:
            total, _ = _moments(source, reach, scale, SIZE, GROUP, TILE)
        reach = _search(source, reach, scale, None, top_p * total, resolution, SIZE, GROUP, TILE, PIVOTS)
    reach = tl.minimum(reach, min_p_reach)
    mean, radius = tl.zeros_like(reach), tl.full([], INFINITY, tl.float32)
    if typical_p > 0:
        # A token is typical when its surprise is near the entropy, that is, when its logit is near the mean.
        total, mean = _moments(source, reach, scale, SIZE, GROUP, TILE)
        radius = _search(source, reach, scale, mean, typical_p * total, None, SIZE, GROUP, TILE, PIVOTS)

    floors = tl.full([TILE // GROUP, GROUP], INFINITY, tl.float32)
    for first in range(0, count, TILE // GROUP):
        places = first + tl.arange(0, TILE // GROUP)
        own = _listed(shortlist, places, count, SIZE, GROUP)
        ids = own[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = load_logits(logits + row * SIZE, adjusted, adjusted_row, ids, known, SIZE)
        is_kept = (best - values <= reach) & (_deviations(best - values, scale, mean) <= radius)
        floors = tl.minimum(floors, tl.where(is_kept, values, INFINITY))
        kept, needs_sum = tl.where(is_kept, values, -INFINITY), tl.load(settings + IS_RAW) == 0
        summarize_groups(kept, ids, summary + own, places < count, settings, needs_sum, True, GROUPS)
    tl.store(summary + FLOOR * GROUPS, tl.min(floors))


@triton.jit
def _bound(gaps: tl.tensor, sums: tl.tensor, scale: tl.tensor, target: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """A distance from the best logit within which the tokens' odds surely reach `target`. A `scale` of 0 counts them.

    A group whose best token is within it has that token's odds there, and also all that its others cannot hide beyond.
    """
    odds = tl.exp2(-tl.minimum(gaps, LARGEST) * scale)
    # Bisects the binary logarithm of the distance, from -6 to 10.
    middle, step, bound = tl.full([], 2.0, tl.float32), tl.full([], 4.0, tl.float32), tl.full([], LARGEST, tl.float32)
    for _ in range(9):
        distance = tl.exp2(middle)
        sure = tl.maximum(odds, odds * sums - (GROUP - 1) * tl.exp2(-distance * scale))
        is_enough = tl.sum(tl.where(gaps <= distance, sure, 0.0)) >= target
        bound = tl.where(is_enough, distance, bound)
        middle, step = tl.where(is_enough, middle - step, middle + step), step / 2
    return bound


@triton.jit
def _search(
    source: tl.tuple,
    reach: tl.tensor,
    scale: tl.tensor | None,
    mean: tl.tensor | None,
    target: tl.tensor,
    resolution: tl.tensor | None,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> tl.tensor:
    """A distance that takes in the fewest tokens whose weights reach `target`, and any that tie with the last.

    Distances are from the best logit, or else from `mean`. Weights are odds, or 1 without a `scale`. Different logits
    are apart by at least `resolution` times their size.
    """
    count, best = source[5], source[6]
    # Distances are in the order of their bits. The answer stays between these two.
    low, high = tl.full([], 0, tl.int32), reach.to(tl.int32, bitcast=True)
    if mean is not None:
        # Tokens this far from the mean have no odds to speak of.
        high = tl.full([], 64.0, tl.float32).to(tl.int32, bitcast=True)
    while low < high:
        start, stop = low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
        pivots = start + (stop - start) * (tl.arange(1, PIVOTS + 1).to(tl.float32) / (PIVOTS + 1))
        pivots = tl.minimum(tl.maximum(pivots.to(tl.int32, bitcast=True), low), high - 1)
        within = tl.zeros([TILE // RUN, PIVOTS], tl.float32)
        # How far the nearest token is inside each end. One that is outside wraps around to a huge number.
        over_low = tl.full([TILE // RUN, 1], _LARGEST_BITS, tl.uint32)
        under_high = over_low
        for first in range(0, count, TILE // GROUP):
            distances = _distances(source, first, SIZE, GROUP, TILE)
            weights = 1.0 if scale is None else tl.exp2(-distances * scale)
            if mean is not None:
                distances = tl.where(distances <= reach, _deviations(distances, scale, mean), INFINITY)
            # As a product this takes two instructions for each pivot, and as a choice three.
            is_within = tl.where(distances <= pivots.to(tl.float32, bitcast=True)[None, :, None], 1.0, 0.0)
            within += tl.sum(is_within * weights, 2)
            bits = distances.to(tl.int32, bitcast=True)
            over_low = tl.minimum(over_low, tl.min((bits - low).to(tl.uint32, bitcast=True), 2))
            under_high = tl.minimum(under_high, tl.min((high - bits).to(tl.uint32, bitcast=True), 2))
        is_enough = tl.sum(within, 0) >= target
        # With both ends moved in to tokens, the search ends as soon as only one distance is left between them.
        span = (high - low).to(tl.uint32)
        low += tl.minimum(tl.min(tl.min(over_low, 0), 0), span).to(tl.int32)
        high -= tl.minimum(tl.min(tl.min(under_high, 0), 0), span).to(tl.int32)
        low = tl.maximum(low, tl.max(tl.where(is_enough, 0, pivots + 1)))
        high = tl.minimum(high, tl.min(tl.where(is_enough, pivots, high)))
        if resolution is not None:
            # In 16 bits that is often known a pass sooner.
            start, stop = low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
            low = tl.where(stop - start < resolution * tl.abs(best - start), high, low)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _moments(
    source: tl.tuple, reach: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The total odds of the tokens within `reach`, and their mean distance times `scale`."""
    totals = tl.zeros([TILE // RUN, 1], tl.float32)
    moments = totals
    for first in range(0, source[5], TILE // GROUP):
        distances = _distances(source, first, SIZE, GROUP, TILE)
        odds = tl.where(distances <= reach, tl.exp2(-distances * scale), 0.0)
        totals += tl.sum(odds, 2)
        moments += tl.sum(odds * tl.minimum(distances * scale, LARGEST), 2)
    total = tl.sum(tl.sum(totals, 0), 0)
    return total, tl.sum(tl.sum(moments, 0), 0) / total


@triton.jit
def _distances(
    source: tl.tuple, first: tl.tensor, SIZE: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """From the best logit, for a tile of the shortlist. The last two axes are within a thread."""
    raw, adjusted, adjusted_row, known, shortlist, count, best = source
    groups = _listed(shortlist, first + tl.arange(0, TILE // GROUP), count, SIZE, GROUP)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    distances = tl.abs(best - load_logits(raw, adjusted, adjusted_row, ids, known, SIZE))
    return tl.reshape(distances, [TILE // RUN, 1, RUN])


@triton.jit
def _listed(
    shortlist: tl.tensor, places: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Past the end of the list, a group that is past the end of the vocabulary."""
    groups = tl.load(shortlist + places, places < count).to(tl.int32, bitcast=True)
    return tl.where(places < count, groups, SIZE // GROUP + 1)


@triton.jit
def _deviations(distances: tl.tensor, scale: tl.tensor, mean: tl.tensor) -> tl.tensor:
    """Fused by hand, so that it rounds alike wherever it is used."""
    return tl.abs(tl.fma(distances, scale, -mean))
