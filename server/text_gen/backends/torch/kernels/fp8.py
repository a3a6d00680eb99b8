"""Widens FP8 weights in registers, two at a time. Conversion instructions for them only exist from sm_89 on."""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import INTERPRETED
from text_gen.backends.torch.kernels.tiles import in_order
from text_gen.layers.forms import FP8_BLOCK

FP8_INPUTS = tl.constexpr(FP8_BLOCK)


@triton.constexpr_function
def _assembly(is_bfloat16: bool) -> str:
    """A byte is sign-extended and shifted until its fields are in place. A power of two then corrects the exponent."""
    kind, shift, mask, factor = ("bf16x2", 4, 0x87F0, 0x7B80) if is_bfloat16 else ("f16x2", 7, 0xBF80, 0x5C00)
    lines = [f".reg .b32 a, b, c, d; mov.b32 b, {factor * 0x10001}; mov.b32 c, 0x80008000; mov.b32 d, $2;"]
    for field, selector in enumerate((0xA280, 0xB391)):
        lines += [f"prmt.b32 a, d, 0, {selector}; shl.b32 a, a, {shift}; and.b32 a, a, {mask * 0x10001};"]
        lines += [f"fma.rn.{kind} ${field}, a, b, c;"]
    return "{" + " ".join(lines) + "}"


@triton.jit
def _field(words: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """In float32, and without assembly."""
    codes = words.to(tl.int32) >> FIELD * 8 & 255
    return ((codes + (codes & 128)) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def widen_fp8(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`words` are 16 bits each of `Float8.codes`. Returns `(rows, inputs)`, which are exact and have no scale yet."""
    if INTERPRETED or dtype == tl.float32:
        a, b = _field(words, 0).to(dtype), _field(words, 1).to(dtype)
    elif dtype == tl.bfloat16:
        a, b = tl.inline_asm_elementwise(_assembly(True), "=r,=r,r", [words], (tl.bfloat16, tl.bfloat16), True, 2)
    else:
        a, b = tl.inline_asm_elementwise(_assembly(False), "=r,=r,r", [words], (tl.float16, tl.float16), True, 2)
    return in_order(a, b)
