"""A causal depthwise convolution that continues from a state, and advances it."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.activation import activate
from text_gen.backends.torch.kernels.common import narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.spans import Spans
from text_gen.layers.weights import Activation

_TILE_CHANNELS = 512
# The tokens of a prompt that a program takes, and how many of them it loads at once.
_RUN, _AT_ONCE = 32, 8


@triton.jit
def _input(
    x: tl.tensor, state_end: tl.tensor, offset: tl.tensor, inside: tl.tensor, is_old: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """An offset below zero reaches into the state, which for a new span is zeros."""
    own = tl.load(x + offset * CHANNELS, tl.where(offset >= 0, inside, False), 0.0).to(tl.float32)
    return own + tl.load(state_end + offset * CHANNELS, tl.where(is_old & (offset < 0), inside, False), 0.0)


@Chained
@triton.jit(do_not_specialize=["advances"])
def _convolve(
    x: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    blocks: tl.tensor,
    is_new: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    advances: tl.tensor,
    state_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    ACTIVATION: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """A span is cut into a run of tokens for each program, which keeps the inputs before its token in registers."""
    span, channels = tl.program_id(2), tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    release_next()
    await_previous()
    start, count, is_old = tl.load(starts + span), tl.load(counts + span), tl.load(is_new + span) == 0
    # Only the first run reaches into the state.
    length = tl.maximum(tl.cdiv(count, tl.num_programs(1) * AT_ONCE) * AT_ONCE, HISTORY)
    first, inside = tl.program_id(1) * length, channels < CHANNELS
    if first >= count:
        return
    x, out = x + start * CHANNELS + channels, out + start * CHANNELS + channels
    state_end = states + tl.load(blocks + span) * state_stride + HISTORY * CHANNELS + channels
    weights: tl.tuple = ()
    window: tl.tuple = ()
    for tap in tl.static_range(HISTORY + 1):
        weights += (tl.load(taps + channels * (HISTORY + 1) + tap, inside, 0.0).to(tl.float32),)
    offset = tl.zeros([TILE_CHANNELS], tl.float32) if bias is None else tl.load(bias + channels, inside).to(tl.float32)
    for tap in tl.static_range(HISTORY):
        window += (_input(x, state_end, first + tap - HISTORY, inside, is_old, CHANNELS),)
    if (first == 0) & (advances != 0):
        kept: tl.tuple = ()
        for tap in tl.static_range(HISTORY):
            kept += (_input(x, state_end, count + tap - HISTORY, inside, is_old, CHANNELS),)
        # All threads have read the old state after this.
        tl.debug_barrier()
        for tap in tl.static_range(HISTORY):
            tl.store(state_end + (tap - HISTORY) * CHANNELS, kept[tap], inside)

    end = tl.minimum(first + length, count)
    for token in range(first, end, AT_ONCE):
        inputs = window
        for step in tl.static_range(AT_ONCE):
            inputs += (
                tl.load(x + (token + step) * CHANNELS, tl.where(token + step < end, inside, False)).to(tl.float32),
            )
        for step in tl.static_range(AT_ONCE):
            total = offset
            for tap in tl.static_range(HISTORY + 1):
                total += weights[tap] * inputs[step + tap]
            total = narrow(activate(total, ACTIVATION), out.dtype.element_ty)
            tl.store(out + (token + step) * CHANNELS, total, tl.where(token + step < end, inside, False))
        window = inputs[AT_ONCE:]


def convolve(
    taps: torch.Tensor,
    bias: torch.Tensor | None,
    activation: Activation,
    spans: Spans,
    states: torch.Tensor,
    out: torch.Tensor,
    x: torch.Tensor,
) -> None:
    channels, history, longest = taps.shape[0], taps.shape[1] - 1, spans.longest
    # One long span among many short ones must not multiply the programs that have nothing to do.
    runs = min(tiles(longest, _RUN), 16 * tiles(x.shape[0], _RUN * len(spans)))
    _convolve(
        (tiles(channels, _TILE_CHANNELS), runs, len(spans)),
        (x, out, taps, bias, states, *spans.arguments),
        (states.stride(0), channels, history, activation, 1 if longest == 1 else _AT_ONCE, _TILE_CHANNELS),
        stages=1,
    )
