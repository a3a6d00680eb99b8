"""Widens a tile of quantized weights in registers, two at a time, straight into the tensor cores' layout.

A small integer in the low bits of a 16-bit float is a subnormal number, which is proportional to it. So a mask and a
multiply-add convert two weights, where conversion instructions would be slower than the memory.
"""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.common import INTERPRETED, narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.rounding import LEVELS
from text_gen.backends.torch.word_order import RUN

_RUN = tl.constexpr(RUN)
# Added to the table of levels, so that none is negative.
_TABLE_OFFSET = tl.constexpr(-LEVELS[0])
_TABLE = bytes(level - LEVELS[0] for level in LEVELS)
_LOW_LEVELS, _HIGH_LEVELS = (tl.constexpr(int.from_bytes(half, "little")) for half in (_TABLE[:8], _TABLE[8:]))


@triton.constexpr_function
def bits_of(encoding: str) -> int:
    return int(encoding[-1])


@triton.constexpr_function
def _integer_assembly(encoding: str, is_bfloat16: bool) -> str:
    """PTX from two words and their scales to a pair of weights for each field of a word."""
    bits = int(encoding[-1])
    fields = 16 // bits
    words, scales, offset = f"${fields}", f"${fields + 1}", 1 << bits - 1
    lines = [".reg .b32 a, b, c, d, e, low, high;"]
    if encoding == "table4":
        # A zero that the compiler cannot see keeps the table in registers. It would copy a constant for each use.
        lines += ["mov.u32 a, %lanemask_lt; shr.u32 a, a, 31;"]
        lines += [
            f"add.u32 low, a, {_LOW_LEVELS.value & 0xFFFFFFFF}; add.u32 high, a, {_HIGH_LEVELS.value & 0xFFFFFFFF};"
        ]
        low, high = f"low, {_LOW_LEVELS.value >> 32}", f"high, {_HIGH_LEVELS.value >> 32}"
        # `prmt` looks up 8 bytes. For a code from 8 on it gives the sign of a byte, which is 0 in this table.
        lines += [f"xor.b32 c, {words}, 0x88888888; shr.b32 d, {words}, 16; shr.b32 e, c, 16;"]
        lines += [f"prmt.b32 a, {low}, {words}; prmt.b32 c, {high}, c; add.u32 a, a, c;"]
        lines += [f"prmt.b32 b, {low}, d; prmt.b32 e, {high}, e; add.u32 b, b, e;"]
        lines += [f"prmt.b32 ${field}, a, b, {0x8480 + 0x101 * field};" for field in range(fields)]
        offset = _TABLE_OFFSET.value
    else:
        # Flipping the sign bit adds the offset.
        masks = f"{((1 << bits) - 1) * 0x10001}, {offset * 0x10001}"
        lines += [f"mov.b32 d, {words};"]
        lines += [f"shr.b32 a, d, {bits * own}; lop3.b32 ${own}, a, {masks}, 0x6A;" for own in range(fields)]
    lines += ["mov.b32 c, 0x80008000;"]
    if is_bfloat16:
        lines += [f"mov.b32 b, {(0x8000 | offset) * 0x10001}; fma.rn.bf16x2 b, b, {scales}, c;"]
        lines += [f"fma.rn.bf16x2 ${field}, ${field}, {scales}, b;" for field in range(fields)]
    else:
        # A float16 has too little range for one step. 2**15 brings a subnormal to 2**-9 of its integer.
        less = 0x8000 | 15 + offset.bit_length() - 1 - 9 << 10
        lines += [f"mov.b32 a, 0x78007800; mov.b32 b, {less * 0x10001};"]
        lines += [f"fma.rn.f16x2 d, ${own}, a, b; fma.rn.f16x2 ${own}, d, {scales}, c;" for own in range(fields)]
    return "{" + " ".join(lines) + "}"


@triton.constexpr_function
def _fp8_assembly(is_bfloat16: bool) -> str:
    """A byte is sign-extended and shifted until its fields are in place. A power of two then corrects the exponent."""
    kind, shift, mask, factor = ("bf16x2", 4, 0x87F0, 0x7B80) if is_bfloat16 else ("f16x2", 7, 0xBF80, 0x5C00)
    lines = [f".reg .b32 a, b, c, d; mov.b32 b, {factor * 0x10001}; mov.b32 c, 0x80008000; mov.b32 d, $2;"]
    for field, selector in enumerate((0xA280, 0xB391)):
        lines += [f"prmt.b32 a, d, 0, {selector}; shl.b32 a, a, {shift}; and.b32 a, a, {mask * 0x10001};"]
        lines += [f"fma.rn.{kind} ${field}, a, b, c;"]
    return "{" + " ".join(lines) + "}"


@triton.jit
def _field(words: tl.tensor, FIELD: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """In float32, and without assembly."""
    BITS: tl.constexpr = bits_of(ENCODING)
    codes = words.to(tl.int32) >> FIELD * BITS & (1 << BITS) - 1
    if ENCODING == "fp8":
        levels = ((codes + (codes & 128)) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif ENCODING == "table4":
        table = tl.where(codes < 8, tl.full([], _LOW_LEVELS, tl.int64), tl.full([], _HIGH_LEVELS, tl.int64))
        levels = ((table >> ((codes & 7) * 8).to(tl.int64)).to(tl.int32) & 255) - _TABLE_OFFSET
    else:
        levels = (codes ^ 1 << BITS - 1) - (1 << BITS - 1)
    return levels.to(tl.float32)


@triton.jit
def _in_order(fields: tl.tensor, ROWS: tl.constexpr, WORDS: tl.constexpr, FIELDS: tl.constexpr) -> tl.tensor:
    runs = tl.reshape(fields, [ROWS, WORDS // _RUN, _RUN, FIELDS])
    return tl.reshape(tl.permute(runs, [0, 1, 3, 2]), [ROWS, WORDS * FIELDS])


@triton.jit
def widen_fp8(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`words` are 16 bits each of `Float8.codes`. Returns `(rows, inputs)`, which are exact and have no scale yet."""
    if INTERPRETED or dtype == tl.float32:
        a, b = _field(words, 0, "fp8").to(dtype), _field(words, 1, "fp8").to(dtype)
    elif dtype == tl.bfloat16:
        a, b = tl.inline_asm_elementwise(_fp8_assembly(True), "=r,=r,r", [words], (tl.bfloat16, tl.bfloat16), True, 2)
    else:
        a, b = tl.inline_asm_elementwise(_fp8_assembly(False), "=r,=r,r", [words], (tl.float16, tl.float16), True, 2)
    return _in_order(tl.join(a, b), words.shape[0], words.shape[1], 2)


@triton.jit
def widen_integers(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """`words` are 16 bits each of `Quantized.levels`, for whole groups of some rows. Returns `(rows, inputs)`."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    GROUPS: tl.constexpr = scales.shape[1]
    BITS: tl.constexpr = bits_of(ENCODING)
    IN_PAIRS: tl.constexpr = not INTERPRETED and dtype != tl.float32
    scales = scales.to(tl.float32)
    if IN_PAIRS:
        # This makes up for the smallness of subnormal numbers, with the help of `restored`.
        scales = (scales * (2.0**101 if dtype == tl.bfloat16 else 512)).to(dtype)
    scales = tl.reshape(tl.broadcast_to(scales[:, :, None], [ROWS, GROUPS, WORDS // GROUPS]), [ROWS, WORDS])
    if IN_PAIRS:
        CODE: tl.constexpr = _integer_assembly(ENCODING, dtype == tl.bfloat16)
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
        a, b = narrow(_field(words, 0, ENCODING) * scales, dtype), narrow(_field(words, 1, ENCODING) * scales, dtype)
        if BITS == 4:
            c = narrow(_field(words, 2, ENCODING) * scales, dtype)
            d = narrow(_field(words, 3, ENCODING) * scales, dtype)
    fields = tl.join(tl.join(a, c), tl.join(b, d)) if BITS == 4 else tl.join(a, b)
    return _in_order(fields, ROWS, WORDS, 16 // BITS)


@triton.jit
def restored(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Gives the results of `widen_integers`, or their products, their true size."""
    if not INTERPRETED and dtype == tl.bfloat16:
        values *= 2.0**32
    return values


@Chained
@triton.jit
def _widen_matrix(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    row_bytes: tl.tensor,
    groups: tl.tensor,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = TILE_INPUTS * bits_of(ENCODING) // 16
    GROUPS: tl.constexpr = TILE_INPUTS // GROUP if GROUP else 1
    dtype: tl.constexpr = out.dtype.element_ty
    # Neighbouring programs write neighbouring memory.
    row_tile, tile = tl.program_id(0) // tl.cdiv(inputs, TILE_INPUTS), tl.program_id(0) % tl.cdiv(inputs, TILE_INPUTS)
    rows = row_tile.to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    is_row, width = rows < outputs, row_bytes // 16 * 8
    own_groups = (tile * GROUPS if GROUP else 0) + tl.arange(0, GROUPS)[None, :]
    own_words = tile * WORDS + tl.arange(0, WORDS)[None, :]
    release_next()
    await_previous()
    words = tl.load(codes.to(tl.pointer_type(tl.int16)) + rows * width + own_words, is_row & (own_words < width), 0)
    factors = tl.load(scales + rows // BLOCK_OUTPUTS * groups + own_groups, is_row & (own_groups < groups), 0.0)
    if ENCODING == "fp8":
        weights = tl.reshape(widen_fp8(words, dtype).to(tl.float32), [TILE_OUTPUTS, GROUPS, TILE_INPUTS // GROUPS])
        weights = tl.reshape(weights * factors[:, :, None], [TILE_OUTPUTS, TILE_INPUTS])
    else:
        weights = restored(widen_integers(words, factors, dtype, ENCODING).to(tl.float32), dtype)
    columns = tile * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + rows * inputs + columns, narrow(weights, dtype), is_row & (columns < inputs))


def widen_matrix(weight: Quantized | Float8, inputs: int, dtype: torch.dtype) -> torch.Tensor:
    """A matrix or a stack in floats, for rows of that many `inputs`. Rotated weights stay so."""
    codes, tile = weight.codes if isinstance(weight, Float8) else weight.levels, (8, 512)
    out, outputs = codes.new_empty(*codes.shape[:-1], inputs, dtype=dtype), codes.shape[:-1].numel()
    _widen_matrix(
        (tiles(outputs, tile[0]) * tiles(inputs, tile[1]),),
        (codes, weight.scales, out),
        (outputs, inputs, codes.shape[-1], weight.scales.shape[-1], *weight.layout, *tile),
    )
    return out
