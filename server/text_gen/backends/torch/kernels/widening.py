"""Widens a tile of quantized weights in registers, two at a time, straight into the tensor cores' layout.

A small integer in the low bits of a 16-bit float is a subnormal number, which is proportional to it. So a mask and a
multiply-add convert two weights, where conversion instructions would be slower than the memory.
"""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import INTERPRETED, narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.quantized import RUN, Quantized
from text_gen.backends.torch.rounding import LEVELS

_RUN = tl.constexpr(RUN)
# Added to the table of levels, so that none is negative.
_TABLE_OFFSET = tl.constexpr(-LEVELS[0])
_TABLE = bytes(level - LEVELS[0] for level in LEVELS)
_LOW_LEVELS, _HIGH_LEVELS = (tl.constexpr(int.from_bytes(half, "little")) for half in (_TABLE[:8], _TABLE[8:]))


@triton.constexpr_function
def _assembly(bits: int, rotated: bool, is_bfloat16: bool, one: bool) -> str:
    """PTX from two words and their scales to a pair of weights for each field of a word."""
    fields = 16 // bits
    words, scales, offset = f"${fields}", f"${fields + 1}", 1 << bits - 1
    lines = [".reg .b32 a, b, c, d, e;"]
    if bits == 4 and rotated:
        # `prmt` looks up 8 bytes. For a code from 8 on it gives the sign of a byte, which is 0 in this table.
        low, high = (f"{half.value & 0xFFFFFFFF}, {half.value >> 32}" for half in (_LOW_LEVELS, _HIGH_LEVELS))
        if one:
            lines += [".reg .b32 z, l, h; mov.u32 z, %lanemask_lt; shr.u32 z, z, 31;"]
            lines += [
                f"add.u32 l, z, {_LOW_LEVELS.value & 0xFFFFFFFF}; add.u32 h, z, {_HIGH_LEVELS.value & 0xFFFFFFFF};"
            ]
            low, high = f"l, {_LOW_LEVELS.value >> 32}", f"h, {_HIGH_LEVELS.value >> 32}"
        lines += [f"xor.b32 c, {words}, 0x88888888; shr.b32 d, {words}, 16; shr.b32 e, c, 16;"]
        lines += [f"prmt.b32 a, {low}, {words}; prmt.b32 c, {high}, c; add.u32 a, a, c;"]
        lines += [f"prmt.b32 b, {low}, d; prmt.b32 e, {high}, e; add.u32 b, b, e;"]
        lines += [f"prmt.b32 ${field}, a, b, {0x8480 + 0x101 * field};" for field in range(fields)]
        offset = _TABLE_OFFSET.value
    else:
        # Flipping the sign bit adds the offset.
        masks = f"{((1 << bits) - 1) * 0x10001}, {offset * 0x10001}"
        lines += [f"shr.b32 a, {words}, {bits * own}; lop3.b32 ${own}, a, {masks}, 0x6A;" for own in range(fields)]
    # The largest power of two brings a subnormal to 2**-6 (or 2**-9) of its integer, and the scale makes up for that.
    kind, mantissa, bias, shortfall = ("bf16x2", 7, 127, 6) if is_bfloat16 else ("f16x2", 10, 15, 9)
    largest, less = 2 * bias << mantissa, 0x8000 | bias + offset.bit_length() - 1 - shortfall << mantissa
    if is_bfloat16:
        lines += [f"mov.b32 b, {(0x8000 | offset) * 0x10001}; mov.b32 c, 0x80008000; fma.rn.{kind} b, b, {scales}, c;"]
        lines += [f"fma.rn.{kind} ${field}, ${field}, {scales}, b;" for field in range(fields)]
        return "{" + " ".join(lines) + "}"
    lines += [f"mov.b32 a, {largest * 0x10001}; mov.b32 b, {less * 0x10001}; mov.b32 c, 0x80008000;"]
    for field in range(fields):
        lines += [f"fma.rn.{kind} d, ${field}, a, b; fma.rn.{kind} ${field}, d, {scales}, c;"]
    return "{" + " ".join(lines) + "}"


@triton.jit
def _field(words: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr, ROTATED: tl.constexpr) -> tl.tensor:
    codes = words.to(tl.int32) >> FIELD * BITS & (1 << BITS) - 1
    if BITS == 4 and ROTATED:
        table = tl.where(codes < 8, tl.full([], _LOW_LEVELS, tl.int64), tl.full([], _HIGH_LEVELS, tl.int64))
        levels = ((table >> ((codes & 7) * 8).to(tl.int64)).to(tl.int32) & 255) - _TABLE_OFFSET
    else:
        levels = (codes ^ 1 << BITS - 1) - (1 << BITS - 1)
    return levels.to(tl.float32)


@triton.jit
def widen(
    words: tl.tensor,
    scales: tl.tensor,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
    ROTATED: tl.constexpr,
    ONE: tl.constexpr = True,
) -> tl.tensor:
    """`words` are 16 bits each of `Quantized.levels`, for whole groups of some rows. Returns `(rows, inputs)`."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    GROUPS: tl.constexpr = scales.shape[1]
    IN_PAIRS: tl.constexpr = not INTERPRETED and dtype != tl.float32
    scales = scales.to(tl.float32)
    if IN_PAIRS:
        scales = (scales * (2.0**101 if dtype == tl.bfloat16 else 512)).to(dtype)
    scales = tl.reshape(tl.broadcast_to(scales[:, :, None], [ROWS, GROUPS, WORDS // GROUPS]), [ROWS, WORDS])
    if IN_PAIRS:
        CODE: tl.constexpr = _assembly(BITS, ROTATED, dtype == tl.bfloat16, ONE)
        if BITS == 4:
            a, b, c, d = tl.inline_asm_elementwise(
                CODE,
                "=r,=r,=r,=r,r,r",
                [words, scales],
                (scales.dtype, scales.dtype, scales.dtype, scales.dtype),
                True,
                2,
            )
        else:
            a, b = tl.inline_asm_elementwise(CODE, "=r,=r,r,r", [words, scales], (scales.dtype, scales.dtype), True, 2)
    else:
        a = narrow(_field(words, 0, BITS, ROTATED) * scales, dtype)
        b = narrow(_field(words, 1, BITS, ROTATED) * scales, dtype)
        if BITS == 4:
            c = narrow(_field(words, 2, BITS, ROTATED) * scales, dtype)
            d = narrow(_field(words, 3, BITS, ROTATED) * scales, dtype)
    fields = tl.join(tl.join(a, c), tl.join(b, d)) if BITS == 4 else tl.join(a, b)
    runs = tl.reshape(fields, [ROWS, WORDS // _RUN, _RUN, 16 // BITS])
    return tl.reshape(tl.permute(runs, [0, 1, 3, 2]), [ROWS, WORDS * 16 // BITS])


@triton.jit
def restored(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Gives the results of `widen`, or their products, their true size."""
    if not INTERPRETED and dtype == tl.bfloat16:
        values *= 2.0**32
    return values


@Chained
@triton.jit
def _widen_matrix(
    levels: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    ROTATED: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    groups, first, is_row = tl.cdiv(inputs, GROUP), tl.program_id(1) * TILE_INPUTS, rows < outputs
    width = groups * (GROUP * BITS // 16)
    own_groups = tl.program_id(1) * (TILE_INPUTS // GROUP) + tl.arange(0, TILE_INPUTS // GROUP)[None, :]
    own_words = tl.program_id(1) * (TILE_INPUTS * BITS // 16) + tl.arange(0, TILE_INPUTS * BITS // 16)[None, :]
    release_next()
    await_previous()
    words = tl.load(levels.to(tl.pointer_type(tl.int16)) + rows * width + own_words, is_row & (own_words < width), 0)
    factors = tl.load(scales + rows * groups + own_groups, is_row & (own_groups < groups), 0.0)
    dtype: tl.constexpr = out.dtype.element_ty
    weights = restored(widen(words, factors, dtype, BITS, ROTATED, True).to(tl.float32), dtype)
    columns = first + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + rows * inputs + columns, weights.to(dtype), is_row & (columns < inputs))


def widen_matrix(weight: Quantized, inputs: int, dtype: torch.dtype) -> torch.Tensor:
    """`Quantized.held`, to be multiplied with rows of that many `inputs`."""
    outputs, tile = len(weight), (8, 512)
    out = torch.empty(outputs, inputs, dtype=dtype, device=weight.levels.device)
    grid = tiles(outputs, tile[0]), tiles(inputs, tile[1])
    _widen_matrix(grid, (weight.levels, weight.scales, out), (outputs, inputs, *weight.layout, *tile))
    return out
