"""Sampling and scoring: one pass over the logits that summarizes them, the filters if any, and a pick for each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from text_gen.backends.torch import tuning
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.common import power_of_two, tiles
from text_gen.backends.torch.kernels.filters import RUN, _filter
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.summaries import (
    ADJUSTED_ROW,
    BEST,
    FLOOR,
    INFINITY,
    IS_FILTERED,
    IS_RAW,
    LOG2_E,
    PLANES,
    RAW_BEST,
    RAW_SUM,
    SCORE,
    SETTINGS,
    SUM,
    TEMPERATURE,
    TOP_P,
    WINNER,
    load_logits,
    scale_of,
    summarize_groups,
)
from text_gen.backends.torch.sampler.settings import Settings


class Tiles(NamedTuple):
    # The logits that a program holds at once.
    summarized: int
    filtered: int
    # The distances that each pass of a filter's search tries.
    pivots: int


# The choice must not depend on the batch, since it decides the order of a filter's sums.
_CANDIDATES = Tiles(2048, 4096, 8), Tiles(1024, 8192, 4)
_TUNED_ROWS = 64
_GROUP = 128
# Together, all the registers that a program can have.
_FILTER_WARPS, _FILTER_REGISTERS = 16, 128


@Chained
@triton.jit(do_not_specialize=["known"])
def _summarize(
    logits: tl.tensor,
    adjusted: tl.tensor | None,
    settings: tl.tensor | None,
    summary: tl.tensor,
    known: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without `settings`, only the model's own logits."""
    row, groups = tl.program_id(1).to(tl.int64), tl.program_id(0) * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    summaries, is_group = summary + row * PLANES * GROUPS + groups, groups * GROUP < SIZE
    release_next()
    await_previous()
    raw = tl.load(logits + row * SIZE + ids, ids < SIZE, 0.0).to(tl.float32)
    if settings is not None:
        settings += row * SETTINGS
        adjusted_row, is_filtered = tl.load(settings + ADJUSTED_ROW).to(tl.int32), tl.load(settings + IS_FILTERED) != 0
        needs_sum = (tl.load(settings + IS_RAW) == 0) | (tl.load(settings + TOP_P) > 0)
        needs_noise = (tl.load(settings + TEMPERATURE) != 0) & ~is_filtered
    values = tl.where(ids < SIZE, raw, -INFINITY)
    best = tl.max(values, 1)
    # Zero times an infinity or a NaN is NaN.
    total = tl.sum(tl.exp2((values - tl.where(is_group, best, 0.0)[:, None]) * LOG2_E) + raw * 0.0, 1)
    tl.store(summaries + RAW_BEST * GROUPS, best, is_group)
    tl.store(summaries + RAW_SUM * GROUPS, total, is_group)
    if settings is not None:
        if adjusted_row >= 0:
            raw = tl.load(adjusted + adjusted_row.to(tl.int64) * SIZE + ids, ids < SIZE)
        values = tl.where(ids < known, raw, -INFINITY)
        summarize_groups(values, ids, summaries, is_group, settings, needs_sum, needs_noise, GROUPS)


@Chained
@triton.jit(do_not_specialize=["known", "top_n"])
def _pick(
    logits: tl.tensor,
    adjusted: tl.tensor,
    settings: tl.tensor | None,
    summary: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    known: tl.tensor,
    top_n: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Writes a row's token and its packed output. Without `settings` it reads the token, and scores that."""
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    logits += row * SIZE
    summary += row * PLANES * GROUPS
    out += row * (3 + 2 * top_n)
    is_group = groups * GROUP < SIZE
    await_previous()
    # The logprobs are those of the logits that these describe.
    bests = tl.load(summary + RAW_BEST * GROUPS + groups, is_group, -INFINITY)
    sums = tl.load(summary + RAW_SUM * GROUPS + groups, is_group, 0.0)
    adjusted_row, limit = tl.full([], -1, tl.int32), tl.full([], SIZE, tl.int32)
    temperature, floor = tl.full([], 1.0, tl.float32), tl.full([], -INFINITY, tl.float32)
    if settings is None:
        token = tl.load(tokens + row).to(tl.int32)
        fault = 2 * tl.max((sums != sums).to(tl.int32))
    else:
        settings += row * SETTINGS
        own_temperature, is_raw = tl.load(settings + TEMPERATURE), tl.load(settings + IS_RAW) != 0
        own_bests = tl.load(summary + BEST * GROUPS + groups, is_group, -INFINITY)
        scores = tl.load(summary + SCORE * GROUPS + groups, is_group, 0.0)
        own_best = tl.max(own_bests)
        scores = tl.where(own_temperature == 0, own_bests, scores + (own_bests - own_best) * scale_of(own_temperature))
        winner = tl.load(summary + WINNER * GROUPS + _first(scores == tl.max(scores), groups, (SIZE - 1) // GROUP))
        fault = 2 * tl.max((sums != sums).to(tl.int32)) + (own_best == -INFINITY).to(tl.int32)
        token = tl.where(fault == 0, winner.to(tl.int32, bitcast=True), 0)
        tl.store(tokens + row, token)
        if not is_raw:
            bests, sums = own_bests, tl.load(summary + SUM * GROUPS + groups, is_group, 0.0)
            adjusted_row, limit = tl.load(settings + ADJUSTED_ROW).to(tl.int32), known
            temperature = tl.where(own_temperature == 0, 1.0, own_temperature)
            floor = tl.load(summary + FLOOR * GROUPS, tl.load(settings + IS_FILTERED) != 0, -INFINITY)
    logit = load_logits(logits, adjusted, adjusted_row, token, limit, SIZE)
    best = tl.max(bests)
    log_total = tl.log(tl.sum(sums * tl.exp2((bests - best) * scale_of(temperature))))
    logprobs = out + 2 + top_n
    tl.store(out, fault)
    tl.store(out + 1, token)
    tl.store(logprobs, (tl.div_rn(logit - best, temperature) - log_total).to(tl.int32, bitcast=True))

    # The next likeliest token is in the group with the best logit left. Of equal logits the lowest id comes first.
    last_logit = tl.full([], INFINITY, tl.float32)
    for rank in range(top_n):
        logit = tl.max(bests)
        group = _first(bests == logit, groups, (SIZE - 1) // GROUP)
        ids = group * GROUP + tl.arange(0, GROUP)
        values = load_logits(logits, adjusted, adjusted_row, ids, limit, SIZE)
        token = _first((values == logit) & (ids > tl.where(logit < last_logit, -1, token)), ids, SIZE - 1)
        is_left = (values < logit) | ((values == logit) & (ids > token))
        bests, last_logit = tl.where(groups == group, tl.max(tl.where(is_left, values, -INFINITY)), bests), logit
        logprob = tl.where(logit >= floor, tl.div_rn(logit - best, temperature) - log_total, -INFINITY)
        tl.store(out + 2 + rank, token)
        tl.store(logprobs + 1 + rank, logprob.to(tl.int32, bitcast=True))


@triton.jit
def _first(is_found: tl.tensor, indices: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """`LAST` if none is found, as in a row with NaN."""
    return tl.min(tl.where(is_found, indices, LAST))


def draw(
    specs: Specs, logits: torch.Tensor, adjusted: torch.Tensor | None, settings: Settings, known: int, top_n: int
) -> tuple[torch.Tensor, torch.Tensor]:
    logits, adjusted = _padded(logits), None if adjusted is None else _padded(adjusted)

    def run_on_copies(own: Tiles) -> None:
        copies = settings._replace(table=_repeated(settings.table))
        tokens = logits.new_empty(len(copies.table), dtype=torch.int64)
        _run(own, _repeated(logits), adjusted, copies, tokens, known, top_n)

    own = tuning.fastest(specs, ("draw", logits.shape[1], logits.dtype), _CANDIDATES, run_on_copies)
    tokens = logits.new_empty(logits.shape[0], dtype=torch.int64)
    return tokens, _run(own, logits, adjusted, settings, tokens, known, top_n)


def score(logits: torch.Tensor, tokens: torch.Tensor, top_n: int) -> torch.Tensor:
    """It is not tuned, since it takes little beside the product that makes its logits."""
    return _run(_CANDIDATES[0], _padded(logits), None, None, tokens, logits.shape[1], top_n)


def _padded(logits: torch.Tensor) -> torch.Tensor:
    """A thread can load a run of logits at once only if each row is aligned. The padding has no odds."""
    missing = -logits.shape[1] % RUN.value
    return torch.nn.functional.pad(logits, (0, missing), value=torch.finfo(logits.dtype).min) if missing else logits


def _repeated(rows: torch.Tensor) -> torch.Tensor:
    return rows.repeat(tiles(_TUNED_ROWS, len(rows)), 1)


def _run(
    own: Tiles,
    logits: torch.Tensor,
    adjusted: torch.Tensor | None,
    settings: Settings | None,
    tokens: torch.Tensor,
    known: int,
    top_n: int,
) -> torch.Tensor:
    rows, size = logits.shape
    groups, whole = power_of_two(tiles(size, _GROUP)), max(power_of_two(size), _GROUP)
    summary = logits.new_empty((rows, PLANES.value, groups), dtype=torch.float32)
    out = logits.new_empty((rows, 3 + 2 * top_n), dtype=torch.int32)
    # Without adjusted rows any float32 tensor will do, and one variant of each kernel serves all steps.
    inputs = logits, summary if adjusted is None else adjusted, settings.table if settings else None, summary
    shape, tile = (size, _GROUP, groups), min(own.summarized, whole)
    _summarize((tiles(size, tile), rows), (*inputs, known), (*shape, tile))
    if settings and settings.has_filters:
        # Two 16-bit logits that differ do so by more than this share of either.
        resolution = 0.49 * torch.finfo(logits.dtype).eps if logits.itemsize == 2 else 0.0
        constants = (*shape, min(own.filtered, whole), own.pivots, resolution)
        _filter((rows,), (*inputs, known), constants, _FILTER_WARPS, stages=1, registers=_FILTER_REGISTERS)
    _pick((rows,), (*inputs, tokens, out, known, top_n), shape, stages=1)
    return out
