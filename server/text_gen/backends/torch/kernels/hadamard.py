"""Scales and rotates activations as `Quantized.rotate` does, in one kernel."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, prefetch, release_next
from text_gen.backends.torch.quantized import Quantized

_TILE = 1024


@triton.jit
def rotated(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The Walsh-Hadamard transform of each group of a float32 vector."""
    SIZE: tl.constexpr = values.shape[0]
    twice_second = 2.0 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(7):
        if 1 << stage < GROUP:
            pairs = tl.reshape(values, [SIZE // (2 << stage), 2, 1 << stage])
            values = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - twice_second * pairs, [SIZE])
    return values


@Chained
@triton.jit
def _rotate_inputs(
    x: tl.tensor,
    input_scales: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    REPEATS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    release_next()
    if matrices is None:  # noqa: SIM102
        if row == 0:
            prefetch(input_scales + tl.minimum(tl.program_id(1) * TILE + tl.arange(0, TILE // 8) * 8, INPUTS - 1))
    await_previous()
    if matrices is not None:
        input_scales += tl.load(matrices + row).to(tl.int64) * INPUTS
    values = tl.load(x + row // REPEATS * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32)
    values *= tl.load(input_scales + columns, columns < INPUTS, 0.0)
    values = narrow(rotated(values, GROUP), out.dtype.element_ty)
    tl.store(out + row * PADDED + columns, values, columns < PADDED)


def rotate_inputs(x: torch.Tensor, weight: Quantized, matrices: torch.Tensor | None = None) -> torch.Tensor:
    """For a stack, each row of `x` gives as many rows as it has `matrices`, one after another."""
    (count, inputs), group = x.shape, weight.group
    repeats, padded = 1 if matrices is None else matrices.numel() // count, tiles(inputs, group) * group
    out = x.new_empty(count * repeats, padded)
    _rotate_inputs(
        (count * repeats, tiles(padded, _TILE)),
        (x.contiguous(), weight.input_scales, matrices if matrices is None else matrices.contiguous(), out),
        (repeats, inputs, padded, group, _TILE),
    )
    return out
