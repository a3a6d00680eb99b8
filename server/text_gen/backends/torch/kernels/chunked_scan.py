"""Mamba 2 and the gated delta rule for prompts, as matrix products over chunks of tokens.

One kernel prepares all chunks at once, as far as they do not depend on the state. Another carries the state through
them. Queries and keys are never scaled, so that they stay exact in their type: their lengths go into other operands.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch import tuning
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.common import dot, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous
from text_gen.backends.torch.kernels.precise import load_terms, product, store_terms, terms
from text_gen.backends.torch.kernels.scan import (
    head_constants,
    inverse_length,
    log_decays_and_gains,
    scan_tokens,
    step_arguments,
)
from text_gen.backends.torch.operations.scan import ScanWeights
from text_gen.backends.torch.spans import Spans
from text_gen.layers.scan import Scan

# The `factors` of a head have these rows, with a value for each token.
_SO_FAR, _READ, _RECALL, _TO_END, _FACTORS = map(tl.constexpr, range(5))
_TIMED_TOKENS = 2048


@triton.jit
def _invert(below: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The inverse of 1 plus what is `below` the diagonal, for diagonal blocks of twice the size in each round."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -below, 0.0))
    size = 2
    while size < CHUNK:
        corners, blocks = tl.where((apart >= size) & (apart < 2 * size), below, 0.0), terms(inverse)
        inverse -= product(terms(product(blocks, terms(corners))), blocks)
        size *= 2
    return inverse


@Chained
@triton.jit(do_not_specialize=["tokens", "spans"])
def _prepare_chunks(
    qkv: tl.tensor,
    steps: tl.tensor,
    factors: tl.tensor,
    scores: tl.tensor,
    solvers: tl.tensor,
    tokens: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    FIRST_IN_GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """For each head and token, `scores` and `solvers` get a row over the tokens of its chunk.

    The scores say how much of each update it reads, and the solvers how its own update follows from the values.
    """
    ROW: tl.constexpr = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM
    await_previous()
    head, first, span, count = tl.program_id(1), tl.program_id(0) * CHUNK, 0, tl.load(counts).to(tl.int32)
    # The spans' chunks follow one another.
    while (first >= count) & (span < spans - 1):
        first, span = first - tl.cdiv(count, CHUNK) * CHUNK, span + 1
        count = tl.load(counts + span).to(tl.int32)
    if first >= count:
        return
    start, tile, dimensions = tl.load(starts + span) + first, tl.arange(0, CHUNK), tl.arange(0, TILE_KEYS)[None, :]
    offsets, is_live = tl.minimum(tile, count - first - 1), tile < count - first
    log_decays, gains = log_decays_and_gains(
        steps, log_decay, step_bias, least_step, most_step, start + offsets, head, HEADS, DELTA_RULE
    )
    # A difference of two running sums in float32 would lose its small terms. Nothing is left after a decay of -200.
    sums = tl.cumsum(tl.where(is_live, tl.where(log_decays < -200, -200.0, log_decays), 0.0).to(tl.float64), 0)
    high = sums.to(tl.float32)
    low = (sums - high.to(tl.float64)).to(tl.float32)
    so_far, to_end = tl.exp(high), tl.exp((tl.min(sums) - sums).to(tl.float32))
    logs = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.where(tile[:, None] >= tile[None, :], tl.exp(logs), 0.0)

    rows = qkv + start * ROW + (FIRST_IN_GROUP + head) // HEADS_PER_GROUP * KEY_DIM
    queries = tl.load(rows + (offsets[:, None] * ROW + dimensions), dimensions < KEY_DIM, 0.0)
    keys = tl.load(rows + GROUPS * KEY_DIM + (offsets[:, None] * ROW + dimensions), dimensions < KEY_DIM, 0.0)
    own, place = factors + head.to(tl.int64) * _FACTORS * tokens + start + tile, head.to(tl.int64) * tokens + start
    matches = dot(queries, tl.trans(keys), None) * between
    tl.store(own + _SO_FAR * tokens, so_far, is_live)
    if DELTA_RULE:
        key_scales, query_scales = inverse_length(keys, 1), inverse_length(queries, 1) * KEY_DIM**-0.5
        tl.store(own + _READ * tokens, so_far * query_scales, is_live)
        tl.store(own + _RECALL * tokens, so_far * key_scales, is_live)
        tl.store(own + _TO_END * tokens, to_end, is_live)
        store_terms(scores + place * 2 * CHUNK, query_scales[:, None] * matches, is_live)
        overlaps = dot(keys, tl.trans(keys), None) * between
        inverse = _invert((gains * key_scales)[:, None] * overlaps * key_scales[None, :], CHUNK)
        store_terms(solvers + place * 2 * CHUNK, key_scales[:, None] * inverse * gains[None, :], is_live)
    else:
        tl.store(own + _READ * tokens, so_far, is_live)
        tl.store(own + _TO_END * tokens, to_end * gains, is_live)
        store_terms(scores + place * 2 * CHUNK, matches * gains[None, :], is_live)


@Chained
@triton.jit(do_not_specialize=["tokens", "advances"])
def _scan_chunks(
    qkv: tl.tensor,
    factors: tl.tensor,
    scores: tl.tensor,
    solvers: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    blocks: tl.tensor,
    is_new: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    advances: tl.tensor,
    state_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    FIRST_IN_GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    ROW: tl.constexpr = 2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM
    span, head, dimensions, tile = tl.program_id(2), tl.program_id(1), tl.arange(0, TILE_KEYS), tl.arange(0, CHUNK)
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    is_key, is_column = dimensions < KEY_DIM, columns < VALUE_DIM
    await_previous()
    start, count, is_old = tl.load(starts + span), tl.load(counts + span).to(tl.int32), tl.load(is_new + span) == 0
    stored = states + tl.load(blocks + span) * state_stride + head * KEY_DIM * VALUE_DIM
    in_state, is_in_state = dimensions[:, None] * VALUE_DIM + columns, is_key[:, None] & is_column
    state = tl.load(stored + in_state, tl.where(is_old, is_in_state, False), 0.0)
    own_queries = tile[:, None] * ROW + (FIRST_IN_GROUP + head) // HEADS_PER_GROUP * KEY_DIM + dimensions[None, :]
    own_values = tile[:, None] * ROW + 2 * GROUPS * KEY_DIM + head * VALUE_DIM + columns
    factors += head.to(tl.int64) * _FACTORS * tokens + start

    for first in tl.range(0, count, CHUNK, num_stages=STAGES):
        # Past the end the keys are zeros, which add nothing to the state.
        is_live, rows = first + tile < count, qkv + (start + first) * ROW
        queries = tl.load(rows + own_queries, is_live[:, None] & is_key[None, :], 0.0)
        keys = tl.load(rows + GROUPS * KEY_DIM + own_queries, is_live[:, None] & is_key[None, :], 0.0)
        values = tl.load(rows + own_values, is_live[:, None] & is_column, 0.0)
        own, place = (
            factors + tl.minimum(first + tile, count - 1),
            (head.to(tl.int64) * tokens + start + first) * 2 * CHUNK,
        )
        before, updates = terms(state), values
        read = tl.load(own + _READ * tokens)[:, None] * product(terms(queries), before)
        if DELTA_RULE:
            recalled = tl.load(own + _RECALL * tokens)[:, None] * product(terms(keys), before)
            solver = load_terms(solvers + place, is_live)
            updates = product(solver, terms(values.to(tl.float32) - recalled))
        read = product(load_terms(scores + place, is_live), terms(updates), read)
        if skip is not None:
            read += tl.load(skip + head) * values.to(tl.float32)
        written = out + ((start + first) * HEADS + head) * VALUE_DIM
        tl.store(written + (tile[:, None] * (HEADS * VALUE_DIM) + columns), read, is_live[:, None] & is_column)
        state *= tl.load(factors + _SO_FAR * tokens + tl.minimum(first + CHUNK, count) - 1)
        lasting = tl.load(own + _TO_END * tokens)[:, None] * updates.to(tl.float32)
        state = product(terms(tl.trans(keys)), terms(lasting), state)
    tl.store(stored + in_state, state, tl.where(advances != 0, is_in_state, False))


class Tiles(NamedTuple):
    chunk: int
    columns: int
    stages: int = 2


def _candidates(specs: Specs, scan: Scan) -> list[Tiles]:
    """Those that spill no registers. Only Hopper's tensor cores take both operands from shared memory."""
    larger = [Tiles(64, 32)] * (scan.key_dim <= 128) + [Tiles(64, 16)] if specs.capability[0] == 9 else []
    return [*larger, Tiles(32, 16)]


def _typical_prompt(
    states: Tensor, out: Tensor, qkv: Tensor, steps: Tensor
) -> tuple[Spans, Tensor, Tensor, Tensor, Tensor]:
    """It leaves the states alone."""
    zero, one, count = (qkv.new_full([1], value, dtype=torch.int64) for value in (0, 1, _TIMED_TOKENS))
    spans = Spans(zero, one, zero, count, np.zeros(1, np.int64), np.array([_TIMED_TOKENS]), advances=False)
    out, qkv, steps = (own.new_empty(_TIMED_TOKENS, own.shape[1]).normal_() for own in (out, qkv, steps))
    return spans, states, out, qkv, steps


def scan_chunks(
    specs: Specs, weights: ScanWeights, spans: Spans, states: Tensor, out: Tensor, qkv: Tensor, steps: Tensor
) -> None:
    if qkv.dtype != torch.bfloat16:
        # Queries and keys would need more terms, for which there are no registers.
        scan_tokens(weights, spans, states, out, qkv, steps)
        return
    samples: list[tuple[Spans, Tensor, Tensor, Tensor, Tensor]] = []

    def run(tile: Tiles) -> None:
        if not samples:
            samples.append(_typical_prompt(states, out, qkv, steps))
        _scan_in_tiles(tile, weights, *samples[0])

    key, candidates = ("scan", head_constants(weights.scan)), _candidates(specs, weights.scan)
    _scan_in_tiles(tuning.fastest(specs, key, candidates, run), weights, spans, states, out, qkv, steps)


def _scan_in_tiles(
    tile: Tiles, weights: ScanWeights, spans: Spans, states: Tensor, out: Tensor, qkv: Tensor, steps: Tensor
) -> None:
    scan, tokens = weights.scan, qkv.shape[0]
    factors = out.new_empty(scan.num_heads, _FACTORS.value, tokens)
    scores = qkv.new_empty(scan.num_heads, tokens, 2 * tile.chunk)
    prepared = factors, scores, torch.empty_like(scores) if scan.is_delta_rule else None, tokens
    _prepare_chunks(
        (tokens // tile.chunk + len(spans), scan.num_heads),
        (qkv, steps, *prepared, *step_arguments(weights), spans.starts, spans.counts, len(spans)),
        (*head_constants(scan), tile.chunk),
        stages=1,
        registers=255,
    )
    _scan_chunks(
        (tiles(scan.value_dim, tile.columns), scan.num_heads, len(spans)),
        (qkv, *prepared, out, weights.skip, states, *spans.arguments),
        (states.stride(0), *head_constants(scan), *tile),
        registers=255,
    )
