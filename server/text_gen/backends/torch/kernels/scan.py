"""Mamba 2 and the gated delta rule, a token at a time. A program keeps some columns of one head's state in registers.

`operations/scan.py` has the same arithmetic in torch, with its explanation.
"""

import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.kernels.common import power_of_two, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.operations.scan import ScanWeights
from text_gen.backends.torch.spans import Spans
from text_gen.layers.scan import Scan

# One line of the cache from each row of the state.
_TILE_COLUMNS = 32


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Rounding 1 + small loses most of a small step, and the series does not.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def log_decays_and_gains(
    steps: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    own = steps + tokens * (2 * HEADS if DELTA_RULE else HEADS) + head
    step = _softplus(tl.load(own).to(tl.float32) + tl.load(step_bias + head))
    step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
    gains = step
    if DELTA_RULE:
        gains = 1 / (1 + tl.exp(-tl.load(own + HEADS).to(tl.float32)))
    return -step * tl.exp(tl.load(log_decay + head)), gains


@triton.jit
def inverse_length(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, axis) + 1e-6)


@Chained
@triton.jit(do_not_specialize=["advances"])
def _scan_tokens(
    qkv: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    skip: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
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
    TILE_COLUMNS: tl.constexpr,
) -> None:
    span, head = tl.program_id(2), tl.program_id(1)
    # Vectors are loaded with one axis, or the compiler would move the state into their layout.
    dimensions, columns = tl.arange(0, TILE_KEYS), tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    release_next()
    await_previous()
    start, count, is_old = tl.load(starts + span), tl.load(counts + span).to(tl.int32), tl.load(is_new + span) == 0
    stored = states + tl.load(blocks + span) * state_stride + head * KEY_DIM * VALUE_DIM
    stored += dimensions[:, None] * VALUE_DIM + columns[None, :]
    is_key, is_column = dimensions < KEY_DIM, columns < VALUE_DIM
    # A span with no accepted draft leaves its state alone.
    inside = tl.where(count > 0, is_key[:, None] & is_column[None, :], False)
    state = tl.load(stored, tl.where(is_old, inside, False), 0.0)
    own_query = (FIRST_IN_GROUP + head) // HEADS_PER_GROUP * KEY_DIM + dimensions
    for offset in range(count):
        token = start + offset
        row = qkv + token * (2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM)
        query = tl.load(row + own_query, is_key, 0.0).to(tl.float32)
        key = tl.load(row + GROUPS * KEY_DIM + own_query, is_key, 0.0).to(tl.float32)
        values = tl.load(row + 2 * GROUPS * KEY_DIM + head * VALUE_DIM + columns, is_column, 0.0).to(tl.float32)
        decay, gain = log_decays_and_gains(
            steps, log_decay, step_bias, least_step, most_step, token, head, HEADS, DELTA_RULE
        )
        state *= tl.exp(decay)
        update = values
        if DELTA_RULE:
            query *= inverse_length(query, 0) * KEY_DIM**-0.5
            key *= inverse_length(key, 0)
            update -= tl.sum(key[:, None] * state, 0)
        state += key[:, None] * (gain * update)[None, :]
        read = tl.sum(query[:, None] * state, 0)
        if skip is not None:
            read += tl.load(skip + head) * values
        tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, read, is_column)
    tl.store(stored, state, tl.where(advances != 0, inside, False))


def step_arguments(weights: ScanWeights) -> tuple[object, ...]:
    return weights.log_decay, weights.step_bias, float(weights.scan.least_step), float(weights.scan.most_step)


def head_constants(scan: Scan) -> tuple[int, ...]:
    heads = scan.num_heads, len(scan.groups), scan.heads_per_group, scan.first_head % scan.heads_per_group
    return *heads, scan.key_dim, scan.value_dim, scan.is_delta_rule, max(power_of_two(scan.key_dim), 16)


def scan_tokens(weights: ScanWeights, spans: Spans, states: Tensor, out: Tensor, qkv: Tensor, steps: Tensor) -> None:
    scan = weights.scan
    _scan_tokens(
        (tiles(scan.value_dim, _TILE_COLUMNS), scan.num_heads, len(spans)),
        (qkv, steps, out, weights.skip, *step_arguments(weights), states, *spans.arguments),
        (states.stride(0), *head_constants(scan), _TILE_COLUMNS),
        stages=1,
    )
