"""A causal depthwise convolution that continues from a state, and advances it."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.backends.torch.spans import Spans
from text_gen.layers.weights import Activation


@triton.jit
def _inputs(
    x: tl.tensor,
    state_end: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    inside: tl.tensor,
    is_old: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Offsets below zero reach into the state if `is_old` is 1, and give zeros if it is 0."""
    own = tl.load(x + offsets * CHANNELS, inside & (offsets >= 0) & (offsets < count), 0.0).to(tl.float32)
    return own + tl.load(state_end + offsets * CHANNELS, inside & (offsets * is_old < 0), 0.0)


@triton.jit(do_not_specialize=["advances"])
def _convolve(
    x: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    blocks: tl.tensor,
    is_new: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    advances: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    span, channels = tl.program_id(0), tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    inside, tile = channels < CHANNELS, tl.arange(0, TILE_TOKENS)[:, None].to(tl.int64)
    start, count, is_old = tl.load(starts + span), tl.load(counts + span).to(tl.int32), 1 - tl.load(is_new + span)
    x, out = x + start * CHANNELS + channels, out + start * CHANNELS + channels
    state_end = states + tl.load(blocks + span) * state_stride + HISTORY * CHANNELS + channels
    for first in range(tl.program_id(2) * TILE_TOKENS, count, tl.num_programs(2) * TILE_TOKENS):
        total = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            weights = tl.load(taps + channels * (HISTORY + 1) + tap, inside, 0.0).to(tl.float32)
            total += weights * _inputs(x, state_end, tile + first + tap - HISTORY, count, inside, is_old, CHANNELS)
        if bias is not None:
            total += tl.load(bias + channels, inside, 0.0).to(tl.float32)
        if ACTIVATION == "silu":
            total = total / (1 + tl.exp(-total))
        else:
            tl.static_assert(ACTIVATION == "identity")
        tl.store(out + (tile + first) * CHANNELS, narrow(total, out.dtype.element_ty), inside & (tile + first < count))
    # Only the first tile of tokens reads the state, so its program alone may write it, once all its threads have read.
    if (tl.program_id(2) == 0) & (advances != 0):
        kept = _inputs(x, state_end, tile + count - HISTORY, count, inside, is_old, CHANNELS)
        tl.debug_barrier()
        tl.store(state_end + (tile - HISTORY) * CHANNELS, kept, inside & (tile < HISTORY))


def convolve(
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    activation: Activation,
    spans: Spans,
    states: torch.Tensor,
    out: torch.Tensor,
    x: torch.Tensor,
) -> None:
    channels, history = taps.shape[0], taps.shape[1] - 1
    tile_tokens, tile_channels = max(power_of_two(history), 4), 256
    _convolve[len(spans), tiles(channels, tile_channels), min(tiles(spans.longest, tile_tokens), 32)](
        *(x, out, taps, bias, states, states.stride(0)),
        *(spans.blocks, spans.is_new, spans.starts, spans.counts, int(spans.advances)),
        *(channels, history, activation, tile_tokens, tile_channels),
    )
