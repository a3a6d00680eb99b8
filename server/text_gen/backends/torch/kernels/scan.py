"""Mamba 2 and the gated delta rule. A program keeps some columns of one head's state in registers through a span.

`operations/scan.py` has the same arithmetic in torch, with its explanation.
"""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import power_of_two, tiles
from text_gen.backends.torch.operations.scan import ScanWeights
from text_gen.backends.torch.spans import Spans


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """On the tensor cores, yet with nearly all the bits of float32, since an error stays in the state."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Rounding 1 + small loses most of a small step, and the series does not.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def _invert(below: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """The inverse of 1 plus what is `below` the diagonal, for diagonal blocks of twice the size in each round."""
    rows, columns = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows > columns) & (rows // 2 == columns // 2), -below, 0.0))
    size = 2
    while size < TOKENS:
        corners = tl.where((rows > columns) & ((rows ^ columns) // size == 1), below, 0.0)
        inverse -= _product(_product(inverse, corners), inverse)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["advances"])
def _scan(
    qkv: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    blocks: tl.tensor,
    is_new: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    advances: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    FIRST_IN_GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    span, head = tl.program_id(0), tl.program_id(1)
    dimensions, columns = tl.arange(0, TILE_KEYS), tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    start, count = tl.load(starts + span), tl.load(counts + span).to(tl.int32)
    stored = states + tl.load(blocks + span) * state_stride
    stored += (head * KEY_DIM + dimensions[:, None]) * VALUE_DIM + columns
    # A span with no accepted draft leaves its state alone.
    key_rows, is_column = KEY_DIM * tl.minimum(count, 1), columns < VALUE_DIM
    state = tl.load(stored, is_column & (dimensions[:, None] < key_rows * (1 - tl.load(is_new + span))), 0.0)
    rate, bias = -tl.exp(tl.load(log_decay + head)), tl.load(step_bias + head)
    own_query = (FIRST_IN_GROUP + head) // HEADS_PER_GROUP * KEY_DIM + dimensions[None, :]
    tile = tl.arange(0, TOKENS)

    for first in range(0, count, TOKENS):
        # Tokens past the end neither decay the state nor add to it.
        tokens, is_live = (start + first + tile)[:, None], (first + tile < count)[:, None]
        row = qkv + tokens * (2 * GROUPS * KEY_DIM + HEADS * VALUE_DIM)
        is_key, is_value = is_live & (dimensions[None, :] < KEY_DIM), is_live & is_column
        queries = tl.load(row + own_query, is_key, 0.0).to(tl.float32)
        keys = tl.load(row + GROUPS * KEY_DIM + own_query, is_key, 0.0).to(tl.float32)
        values = tl.load(row + 2 * GROUPS * KEY_DIM + head * VALUE_DIM + columns, is_value, 0.0).to(tl.float32)
        own_step = steps + tokens * (2 * HEADS if DELTA_RULE else HEADS) + head
        step = _softplus(tl.load(own_step, is_live, 0.0).to(tl.float32) + bias)
        step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
        log_decays, gains = tl.where(is_live, step * rate, 0.0), step
        if DELTA_RULE:
            queries *= tl.rsqrt(tl.sum(queries * queries, 1, keep_dims=True) + 1e-6) * QUERY_SCALE
            keys *= tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) + 1e-6)
            gains = 1 / (1 + tl.exp(-tl.load(own_step + HEADS, is_live, 0.0).to(tl.float32)))

        if TOKENS == 1:
            state *= tl.exp(log_decays)
            updates = values
            if DELTA_RULE:
                updates -= tl.sum(tl.trans(keys) * state, 0, keep_dims=True)
            state += tl.trans(keys) * (gains * updates)
            read = tl.sum(tl.trans(queries) * state, 0, keep_dims=True)
        else:
            is_after, is_from = tile[:, None] > tile[None, :], tile[:, None] >= tile[None, :]
            later = tl.where(is_after, log_decays, 0.0)
            between, to_end = tl.where(is_from, tl.exp(tl.cumsum(later, 0)), 0.0), tl.exp(tl.sum(later, 0))
            so_far = tl.exp(tl.sum(tl.where(is_from, tl.trans(log_decays), 0.0), 1, keep_dims=True))
            if DELTA_RULE:
                inverse = _invert(gains * between * _product(keys, tl.trans(keys)), TOKENS)
                updates = _product(inverse, gains * (values - so_far * _product(keys, state)))
            else:
                updates = gains * values
            read = so_far * _product(queries, state) + _product(between * _product(queries, tl.trans(keys)), updates)
            state = tl.exp(tl.sum(log_decays)) * state + _product(tl.trans(keys), to_end[:, None] * updates)

        if skip is not None:
            read += tl.load(skip + head) * values
        tl.store(out + (tokens * HEADS + head) * VALUE_DIM + columns, read, is_value)
    tl.store(stored, state, is_column & (dimensions[:, None] < key_rows * advances))


def _launch(
    tokens: int,
    tile_columns: int,
    warps: int,
    weights: ScanWeights,
    spans: Spans,
    states: torch.Tensor,
    *rows: torch.Tensor,
) -> None:
    scan = weights.scan
    _scan[len(spans), scan.num_heads, tiles(scan.value_dim, tile_columns)](
        *(*rows, weights.log_decay, weights.step_bias, weights.skip, scan.least_step, scan.most_step),
        *(states, states.stride(0), spans.blocks, spans.is_new, spans.starts, spans.counts, int(spans.advances)),
        *(scan.num_heads, len(scan.groups), scan.heads_per_group, scan.first_head % scan.heads_per_group),
        *(scan.key_dim, scan.value_dim, scan.is_delta_rule, scan.key_dim**-0.5),
        *(tokens, max(power_of_two(scan.key_dim), 16), tile_columns),
        # The operands of the products fill the shared memory, and leave none for loads ahead.
        num_stages=1,
        num_warps=warps,
    )


def scan_tokens(
    weights: ScanWeights, spans: Spans, states: torch.Tensor, out: torch.Tensor, qkv: torch.Tensor, steps: torch.Tensor
) -> None:
    _launch(1, 32, 4, weights, spans, states, qkv, steps, out)


def scan_chunks(
    weights: ScanWeights, spans: Spans, states: torch.Tensor, out: torch.Tensor, qkv: torch.Tensor, steps: torch.Tensor
) -> None:
    # Longer chunks, fewer columns and fewer warps all compile to more spilled registers.
    _launch(16, 32, 8, weights, spans, states, qkv, steps, out)
