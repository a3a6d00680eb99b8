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
def terms(x: tl.tensor) -> tl.tuple:
    """`x` as an operand of `product`. Two terms have 17 bits, and so all of a float16."""
    if x.dtype == tl.bfloat16:
        parts: tl.tuple = (x,)
    else:
        first, rest = peel(x.to(tl.float32))
        parts = (first, narrow(rest, tl.bfloat16))
    return parts


@triton.jit
def product(a: tl.tuple, b: tl.tuple, total: tl.tensor = None) -> tl.tensor:
    """The small products come first, and that of the two second terms is left out."""
    if len(a) > 1:
        total = dot(a[1], b[0], total)
    if len(b) > 1:
        total = dot(a[0], b[1], total)
    return dot(a[0], b[0], total)


@triton.jit
def store_terms(matrix: tl.tensor, x: tl.tensor, is_row: tl.tensor) -> None:
    """Some rows of a float32 square, with each row's two terms side by side."""
    first, second = terms(x)
    tile = tl.arange(0, x.shape[0])
    own = matrix + (tile[:, None] * (2 * x.shape[0]) + tile[None, :])
    tl.store(own, first, is_row[:, None])
    tl.store(own + x.shape[0], second, is_row[:, None])


@triton.jit
def load_terms(matrix: tl.tensor, is_row: tl.tensor) -> tl.tuple:
    """What `store_terms` wrote, with zeros in the other rows."""
    tile = tl.arange(0, is_row.shape[0])
    own = matrix + (tile[:, None] * (2 * is_row.shape[0]) + tile[None, :])
    return tl.load(own, is_row[:, None], 0.0), tl.load(own + is_row.shape[0], is_row[:, None], 0.0)
