"""The inner loop of a matrix product, with weights that are floats or quantized."""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import dot
from text_gen.backends.torch.kernels.widening import restored, widen


@triton.jit
def _load(
    pointers: tl.tensor, indices: tl.tensor, count: tl.tensor, EVEN: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """`indices` of each row, and zeros from `count` on."""
    if EVEN:
        values = tl.load(pointers[:, None] + indices[None, :], eviction_policy=POLICY)
    else:
        values = tl.load(pointers[:, None] + indices[None, :], (indices < count)[None, :], 0, eviction_policy=POLICY)
    return values


@triton.jit
def product_tile(
    x_rows: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    ROTATED: tl.constexpr,
    GROUP: tl.constexpr,
    EVEN: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    MODE: tl.constexpr = 0,
    ONE: tl.constexpr = True,
) -> tl.tensor:
    """Float32 `(weight_rows, x_rows)`, summed over the tiles of inputs from `first` up to `last`.

    `x_rows` point to rows of `inputs` values, and `weight_rows` must all exist. `scales` is None for floats. `EVEN`
    says that `TILE_INPUTS` divides `inputs`. The weights come first, since only that operand can stay in registers.
    """
    total = tl.zeros([weight_rows.shape[0], x_rows.shape[0]], tl.float32)
    if scales is None:
        rows = weights + weight_rows * inputs
    else:
        WORDS: tl.constexpr = TILE_INPUTS * BITS // 16
        GROUPS: tl.constexpr = (TILE_INPUTS + GROUP - 1) // GROUP
        groups = tl.cdiv(inputs, GROUP)
        words = groups * (GROUP * BITS // 16)
        rows = weights.to(tl.pointer_type(tl.int16)) + weight_rows * words
        scale_rows = scales + weight_rows * groups
        if MODE == 1:
            ahead = _load(scale_rows, first * TILE_INPUTS // GROUP + tl.arange(0, GROUPS), groups, False, "")
        if MODE == 2:
            scale_rows = scales.to(tl.pointer_type(tl.int32)) + weight_rows * (groups // 2)
    for tile in range(first, last):
        steps = tile * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        is_read = is_row[:, None] if EVEN else is_row[:, None] & (steps < inputs)[None, :]
        right = tl.load(x_rows[:, None] + steps[None, :], is_read, 0.0)
        if scales is None:
            left = _load(rows, steps, inputs, EVEN, "evict_first" if MODE == 1 else "")
        else:
            if MODE == 0:
                factors = _load(scale_rows, tile * TILE_INPUTS // GROUP + tl.arange(0, GROUPS), groups, EVEN, "")
            elif MODE == 1:
                factors = ahead
                ahead = _load(scale_rows, (tile + 1) * TILE_INPUTS // GROUP + tl.arange(0, GROUPS), groups, False, "")
            elif MODE == 2:
                pairs = _load(
                    scale_rows,
                    tile * TILE_INPUTS // GROUP // 2 + tl.arange(0, (GROUPS + 1) // 2),
                    groups // 2,
                    EVEN,
                    "",
                )
                if GROUPS == 1:
                    factors = ((pairs >> tile * TILE_INPUTS // GROUP % 2 * 16) << 16).to(tl.float32, bitcast=True)
                else:
                    factors = tl.interleave(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
            stored = _load(rows, tile * WORDS + tl.arange(0, WORDS), words, EVEN, "")
            left = widen(stored, factors, right.dtype, BITS, ROTATED, ONE)
        total = dot(left, tl.trans(right), total)
    return total if scales is None else restored(total, x_rows.dtype.element_ty)
