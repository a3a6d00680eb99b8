"""The rotation that spreads large values over their group, for quantized weights and an 8-bit cache."""

import triton
import triton.language as tl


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
