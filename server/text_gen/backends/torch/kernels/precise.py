"""Products on the tensor cores that keep most bits of a float32, by cutting it into terms of bfloat16."""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import dot, narrow


@triton.jit
def peel(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The nearest bfloat16, and what is left."""
    first = narrow(x, tl.bfloat16)
    return first, x - first.to(tl.float32)


@triton.jit
def terms(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """`x` as an operand of `product`, in a model of type `dtype`. Two terms have 17 bits."""
    if dtype != tl.bfloat16:
        parts = (x.to(tl.float32),)
    elif x.dtype == tl.bfloat16:
        parts = (x,)
    else:
        first, rest = peel(x)
        parts = (first, narrow(rest, tl.bfloat16))
    return parts


@triton.jit
def product(a: tl.tuple, b: tl.tuple, total: tl.tensor = None) -> tl.tensor:
    """Of two results of `terms`. The small products come first, and that of the two second terms is left out."""
    if a[0].dtype == tl.float32:
        total = tl.dot(a[0], b[0], total, input_precision="tf32x3")
    else:
        if len(a) > 1:
            total = dot(a[1], b[0], total)
        if len(b) > 1:
            total = dot(a[0], b[1], total)
        total = dot(a[0], b[0], total)
    return total
