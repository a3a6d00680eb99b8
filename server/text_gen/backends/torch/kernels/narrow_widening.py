"""Widens the commonest quantized weights two at a time, with 16-bit arithmetic alone.

A small integer in the low bits of a 16-bit float is a subnormal number, which is proportional to it. So a mask and one
to three multiply-adds widen two weights. Only the last multiply-add rounds by more than a trace.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import INTERPRETED, narrow
from text_gen.backends.torch.kernels.tiles import in_order, spread
from text_gen.layers.groupwise import Groupwise


@dataclass(frozen=True)
class Recipe:
    """A weight is `(number * factor + addend - zero_point * unit) * (scale * boost) * restore`."""

    # The bits of `number` are these, and below them the code, or its level in a table plus `zero`.
    magic: int
    zero: int
    factor: float
    unit: float
    boost: float
    restore: float = 1.0
    # A scale that the type cannot hold is the sum of two values that it can.
    splits_scales: bool = False
    # The zero's product with the scale is exact, so `number * (scale * boost) + scale * addend` does it all.
    is_fused: bool = False

    @property
    def addend(self) -> float:
        """It takes away the zero and the magic."""
        return -self.zero * self.unit - (1024 if self.magic else 0)


@triton.constexpr_function
def recipe_for(form: Groupwise, dtype: str) -> Recipe | None:
    """None if the form must be widened in float32. `dtype` is Triton's name."""
    table, zero = form.table, form.zero
    if dtype == "fp32" or form.bits not in (4, 8) or form.offsets or form.group or form.scattered_blocks:
        return None
    if table:
        zero = 1 << int(max(-min(table), 1) - 1).bit_length()
        # `code_assembly` needs the top bit of each byte to be clear.
        if any(level != int(level) or level + zero >= 128 for level in table):
            return None
    # A bfloat16 holds the integers up to 256.
    if not 0 <= zero + form.zero_points * ((1 << form.bits) - 1) <= 256:
        return None
    if dtype == "fp16":
        splits = form.scale_dtype == "float32"
        if form.scale_dtype == "float16" or form.row_scales:
            # Such scales may be too large for a boost. 0x6400 is 1024, whose lowest bit is worth 1.
            return Recipe(0x6400, zero, 1.0, 1.0, 1.0, splits_scales=splits)
        # The boost keeps small scales from losing bits as subnormal numbers.
        return Recipe(0, zero, 2.0**15, 2.0**-9, 512.0, splits_scales=splits)
    if form.scale_dtype == "bfloat16" and not form.zero_points and zero & zero - 1 == 0:
        return Recipe(0, zero, 1.0, 2.0**-32, 2.0**101, 2.0**32, is_fused=True)
    return Recipe(0, zero, 2.0**127, 2.0**-6, 64.0, splits_scales=form.scale_dtype != "bfloat16")


@triton.constexpr_function
def _table_half(form: Groupwise, zero: int, half: int) -> int:
    assert form.table
    return int.from_bytes(bytes(int(level) + zero for level in form.table[8 * half : 8 * half + 8]), "little")


@triton.constexpr_function
def code_assembly(form: Groupwise, recipe: Recipe) -> str:
    """PTX from two words to a pair of the recipe's numbers for each field of a word."""
    fields, magic = 16 // form.bits, recipe.magic * 0x10001
    lines = [f".reg .b32 a, b, c, d, e, words, low, high; mov.b32 words, ${fields};"]
    if form.table:
        first, second = _table_half(form, recipe.zero, 0), _table_half(form, recipe.zero, 1)
        # A zero that the compiler cannot see keeps the table in registers. It would copy a constant for each use.
        lines += ["mov.u32 a, %lanemask_lt; shr.u32 a, a, 31;"]
        lines += [f"add.u32 low, a, {first & 0xFFFFFFFF}; add.u32 high, a, {second & 0xFFFFFFFF};"]
        low, high = f"low, {first >> 32}", f"high, {second >> 32}"
        # `prmt` looks up 8 bytes. For a code from 8 on it gives the sign of a byte, which is 0 in this table.
        lines += ["xor.b32 c, words, 0x88888888; shr.b32 d, words, 16; shr.b32 e, c, 16;"]
        lines += [f"prmt.b32 a, {low}, words; prmt.b32 c, {high}, c; add.u32 a, a, c;"]
        lines += [f"prmt.b32 b, {low}, d; prmt.b32 e, {high}, e; add.u32 b, b, e;"]
        lines += [f"prmt.b32 ${own}, a, b, {0x8480 + 0x101 * own};" for own in range(fields)]
        lines += [f"or.b32 ${own}, ${own}, {magic};" for own in range(fields) if magic]
    else:
        masks = f"{((1 << form.bits) - 1) * 0x10001}, {magic}"
        lines += [f"shr.b32 a, words, {form.bits * own}; lop3.b32 ${own}, a, {masks}, 0xEA;" for own in range(fields)]
    return "{" + " ".join(lines) + "}"


@triton.jit
def _field(words: tl.tensor, FIELD: tl.constexpr, FORM: tl.constexpr, RECIPE: tl.constexpr) -> tl.tensor:
    """What the assembly gives, for the interpreter."""
    codes = words.to(tl.int32) >> FIELD * FORM.bits & (1 << FORM.bits) - 1
    if FORM.table is not None:
        low = tl.full([], _table_half(FORM, RECIPE.zero, 0), tl.int64)
        table = tl.where(codes < 8, low, tl.full([], _table_half(FORM, RECIPE.zero, 1), tl.int64))
        codes = (table >> ((codes & 7) * 8).to(tl.int64)).to(tl.int32) & 255
    return (codes | RECIPE.magic).to(tl.int16)


@triton.jit
def _numbers(words: tl.tensor, FORM: tl.constexpr, RECIPE: tl.constexpr) -> tl.tensor:
    CODE: tl.constexpr = code_assembly(FORM, RECIPE)
    if FORM.bits == 8:
        if INTERPRETED:
            a, b = _field(words, 0, FORM, RECIPE), _field(words, 1, FORM, RECIPE)
        else:
            a, b = tl.inline_asm_elementwise(CODE, "=r,=r,r", [words], (tl.int16, tl.int16), True, 2)
        numbers = in_order(a, b)
    else:
        if INTERPRETED:
            a, b = _field(words, 0, FORM, RECIPE), _field(words, 1, FORM, RECIPE)
            c, d = _field(words, 2, FORM, RECIPE), _field(words, 3, FORM, RECIPE)
        else:
            a, b, c, d = tl.inline_asm_elementwise(
                CODE, "=r,=r,=r,=r,r", [words], (tl.int16, tl.int16, tl.int16, tl.int16), True, 2
            )
        numbers = in_order(a, b, c, d)
    return numbers


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Two at a time, and rounded once. `b` and `c` may have fewer columns than `a`."""
    b, c = spread(b, a.shape[1]), spread(c, a.shape[1])
    if INTERPRETED:
        # The interpreter's own conversion gets subnormal numbers wrong.
        bits = a.to(tl.int16, bitcast=True).to(tl.int32) << 16
        wide = bits.to(tl.float32, bitcast=True) if a.dtype == tl.bfloat16 else a.to(tl.float32)
        result = narrow(wide * b.to(tl.float32) + c.to(tl.float32), a.dtype)
    elif a.dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        result = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@triton.jit
def widen_in_16_bits(
    words: tl.tensor, scales: tl.tensor, zero_points: tl.tensor, dtype: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """`(rows, inputs)`, before the recipe's `restore`. The terms are float32, with a column for each block."""
    RECIPE: tl.constexpr = recipe_for(FORM, dtype.name)
    numbers = _numbers(words, FORM, RECIPE).to(dtype, bitcast=True)
    boosted = scales * RECIPE.boost
    high, nothing = narrow(boosted, dtype), narrow(tl.zeros(numbers.shape, tl.float32), dtype)
    if RECIPE.is_fused:
        weights = _multiply_add(numbers, high, narrow(scales * RECIPE.addend, dtype))
    else:
        zeros = tl.full(scales.shape, RECIPE.addend, tl.float32)
        if zero_points is not None:
            zeros -= zero_points * RECIPE.unit
        factors = narrow(tl.full(numbers.shape, RECIPE.factor, tl.float32), dtype)
        levels = _multiply_add(numbers, factors, narrow(zeros, dtype))
        rest = nothing
        if RECIPE.splits_scales:
            rest = _multiply_add(levels, narrow(boosted - high.to(tl.float32), dtype), nothing)
        weights = _multiply_add(levels, high, rest)
    return weights
