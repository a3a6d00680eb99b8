"""The product with FP8 weights, which are widened in registers and never written out."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.common import INTERPRETED, dot, narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.layers.forms import FP8_BLOCK

BLOCK = tl.constexpr(FP8_BLOCK)


def _widening(kind: str, shift: int, mask: int, factor: int) -> tl.constexpr:
    """PTX that turns four bytes into two pairs of 16-bit floats. The GPU's own conversions cannot keep up with memory.

    A byte is sign-extended and shifted until its exponent and mantissa are in place. A power of two then corrects the
    bias of the exponent, which is exact for subnormal values too.
    """
    steps = (
        f"prmt.b32 a, $2, 0, {bytes}; shl.b32 a, a, {shift}; and.b32 a, a, {mask * 0x10001:#x};"
        f" fma.rn.{kind}x2 ${result}, a, factor, zero;"
        for result, bytes in enumerate(("0xA280", "0xB391"))
    )
    constants = f"mov.b32 factor, {factor * 0x10001:#x}; mov.b32 zero, 0x80008000;"
    return tl.constexpr(f"{{ .reg .b32 a, factor, zero; {constants} {' '.join(steps)} }}")


_TO_BFLOAT16, _TO_FLOAT16 = _widening("bf16", 4, 0x87F0, 0x7B80), _widening("f16", 7, 0xBF80, 0x5C00)


@triton.jit
def _widen(pairs: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The values of the low bytes and of the high bytes."""
    if INTERPRETED or dtype == tl.float32:
        even = ((pairs << 8 >> 1) & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256
        odd = ((pairs >> 1) & -0x4080).to(tl.float16, bitcast=True).to(tl.float32) * 256
        even, odd = even.to(dtype), odd.to(dtype)
    elif dtype == tl.bfloat16:
        even, odd = tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,=r,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 2)
    else:
        even, odd = tl.inline_asm_elementwise(_TO_FLOAT16, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
    return even, odd


@triton.jit
def dot_widened(
    codes: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    x: tl.tensor,
    total: tl.tensor,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Adds to `total`, which is `(len(rows), len(x))`, the unscaled product of the weights' `rows` and a tile of `x`.

    The tile begins at input `first`, and only if `RAGGED` may it end after `inputs`, which must be even. Weights are
    read two at a time, since only so do they reach the tensor cores' registers in few instructions.
    """
    HALF: tl.constexpr = x.shape[1] // 2
    steps = tl.multiple_of(first // 2, HALF) + tl.arange(0, HALF)
    half_row = inputs // 2 if RAGGED else inputs // (2 * HALF) * HALF
    pointers = codes.to(tl.pointer_type(tl.int16)) + rows[:, None] * half_row + steps[None, :]
    even, odd = _widen(tl.load(pointers, (steps < half_row)[None, :], 0) if RAGGED else tl.load(pointers), x.dtype)
    even_x, odd_x = tl.split(tl.reshape(x, [x.shape[0], HALF, 2]))
    return dot(odd, tl.trans(odd_x), dot(even, tl.trans(even_x), total))


@Chained
@triton.jit(do_not_specialize=["count"])
def _fp8_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUPED: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    release_next()
    await_previous()
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own, steps = tl.minimum(columns, outputs - 1), tl.arange(0, BLOCK)
    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for done in range(0, inputs, BLOCK):
        is_read = (rows < count)[:, None] & (steps < inputs - done)[None, :]
        tile = tl.load(x + rows[:, None] * inputs + done + steps[None, :], is_read, 0.0)
        if GROUPED:
            factors = tl.load(scales + own // BLOCK_OUTPUTS * tl.cdiv(inputs, BLOCK) + done // BLOCK)
            total += dot_widened(codes, own, done, inputs, tile, tl.zeros_like(total), RAGGED) * factors[:, None]
        else:
            total = dot_widened(codes, own, done, inputs, tile, total, RAGGED)
    if not GROUPED:
        total *= tl.load(scales + own)[:, None]
    if bias is not None:
        total += tl.load(bias + own).to(tl.float32)[:, None]
    written = (columns < outputs)[:, None] & (rows < count)[None, :]
    tl.store(out + rows[None, :] * outputs + columns[:, None], narrow(total, out.dtype.element_ty), written)


def fp8_matmul(specs: Specs, x: torch.Tensor, weight: Float8, bias: torch.Tensor | None) -> torch.Tensor:
    (outputs, inputs), form = weight.codes.shape, weight.form
    if inputs % 2 or not (inputs and outputs and len(x)):
        return weight.multiply(x, bias)
    out, tile_rows = x.new_empty(len(x), outputs), 16 if len(x) <= 16 or x.itemsize == 4 else 64
    _fp8_matmul(
        (tiles(len(x), tile_rows), tiles(outputs, 64)),
        (x.contiguous(), weight.codes, weight.scales, bias, out, len(x)),
        (outputs, inputs, form.block_outputs, form.grouped, inputs % FP8_BLOCK > 0, tile_rows, 64),
    )
    return out
