"""A tile of quantized weights, for the experts' grouped product."""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.widening import bits_of, widen_integers
from text_gen.layers import forms

# Rows are padded to whole blocks of this many weights, and a group is one block or several.
BLOCK = tl.constexpr(forms.GROUP)


@triton.jit
def widened_tile(
    levels: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """The weights of `rows` from input `first` on, as float32 `(inputs, outputs)`, with zeros outside the matrix.

    Rotated weights stay so, and meet the activations of `Quantized.rotate`.
    """
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BITS: tl.constexpr = bits_of(ENCODING)
    ROW_BYTES: tl.constexpr = GROUPS * GROUP * BITS // 8
    groups = (first + tl.arange(0, TILE_INPUTS // BLOCK) * BLOCK) // GROUP
    factors = tl.load(
        scales + rows[:, None] * GROUPS + groups[None, :], is_row[:, None] & (groups < GROUPS)[None, :], 0.0
    )
    indices = first // BLOCK * (BLOCK * BITS // 16) + tl.arange(0, TILE_INPUTS * BITS // 16)
    is_stored = is_row[:, None] & (indices < ROW_BYTES // 2)[None, :]
    words = levels.to(tl.pointer_type(tl.int16)) + rows[:, None] * (ROW_BYTES // 2) + indices[None, :]
    return tl.trans(widen_integers(tl.load(words, is_stored, 0), factors, tl.float32, ENCODING))
