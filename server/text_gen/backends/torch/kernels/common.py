"""Arithmetic that compiles for a GPU and also runs in Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # The interpreter would multiply the bits of a bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    # The default would keep 10 bits of a float32. Other types go to the tensor cores either way.
    return tl.dot(a, b, total, input_precision="ieee" if a.dtype == tl.float32 else "tf32")


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To the nearest value of `dtype`, and to the even one of two."""
    if INTERPRETED:  # noqa: SIM102
        # The interpreter would cut a bfloat16 off, and such errors all add up the same way.
        if dtype == tl.bfloat16 and x.dtype == tl.float32:
            bits = x.to(tl.uint32, bitcast=True)
            x = tl.where(x == x, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True), x)
    return x.to(dtype)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * x) + 1)


def power_of_two(least: int) -> int:
    """Triton's own helpers for this take microseconds on the host."""
    return 1 << max(least - 1, 0).bit_length()


def tiles(total: int, tile: int) -> int:
    return -(-total // tile)
