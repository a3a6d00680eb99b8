"""Widens a tile of weights in any `Groupwise` form. Each term that a form lacks is left out of its compiled kernel."""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import narrow
from text_gen.backends.torch.kernels.levels import levels_of, unit_of
from text_gen.backends.torch.kernels.narrow_widening import recipe_for, widen_in_16_bits
from text_gen.backends.torch.kernels.tiles import load_terms, load_words, spread
from text_gen.layers.groupwise import Groupwise


@triton.constexpr_function
def low_bits(form: Groupwise) -> int:
    return 1 << form.bits.bit_length() - 1


@triton.constexpr_function
def can_read_terms_ahead(form: Groupwise, multiple: int) -> bool:
    """Whether so many inputs have 32 bits of each term, which is the least that an asynchronous copy moves."""
    blocks, scale_bytes = max(multiple // form.block, 1), 4 if form.scale_dtype == "float32" else 2
    multipliers = multiple // form.group * (1 + form.offsets) * form.multiplier_bits // 8 if form.group else 4
    return not form.scattered_blocks and min(blocks * (1 if form.zero_points else scale_bytes), multipliers) >= 4


@triton.jit
def _by_block(
    terms: tl.tensor,
    block_indices: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
    PADDING: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """In float32, with a column for each group, or else each block. If blocks are scattered, for each input."""
    if FORM.scattered_blocks is None:
        values = load_terms(terms, rows, tile, inputs, FORM.block, PADDING, TILE_INPUTS, EVEN).to(tl.float32)
        if FORM.group is not None:
            values = spread(values, TILE_INPUTS // FORM.group)
    else:
        columns = tile * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
        blocks = tl.load(block_indices + columns, columns < inputs, 0)
        values = tl.load((terms + rows * FORM.scattered_blocks)[:, None] + blocks[None, :]).to(tl.float32)
    return values


@triton.jit
def widen_tile(
    stored: tl.tuple,
    rows: tl.tensor,
    tile: tl.tensor,
    inputs: tl.tensor,
    dtype: tl.constexpr,
    FORM: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    MULTIPLE: tl.constexpr,
) -> tl.tensor:
    """`(rows, TILE_INPUTS)` of `dtype`, which `finish` completes. `product_tile` describes the arguments."""
    codes, high_bits, scales, offsets, zero_points, multipliers, _, indices = stored
    LOW: tl.constexpr = low_bits(FORM)
    # The larger it is, the more the compiler knows of how the rows are aligned.
    PADDING: tl.constexpr = max(FORM.block, MULTIPLE)
    EVEN: tl.constexpr = MULTIPLE == TILE_INPUTS
    words = load_words(codes, rows, tile, inputs, LOW, PADDING, TILE_INPUTS, EVEN)
    factors = _by_block(scales, indices, rows, tile, inputs, FORM, PADDING, TILE_INPUTS, EVEN)
    zeros = None
    if FORM.zero_points:
        zeros = _by_block(zero_points, indices, rows, tile, inputs, FORM, PADDING, TILE_INPUTS, EVEN)
    if recipe_for(FORM, dtype.name) is not None:
        weights = widen_in_16_bits(words, factors, zeros, dtype, FORM)
    else:
        if FORM.bits > LOW:
            high_words = load_words(high_bits, rows, tile, inputs, FORM.bits - LOW, PADDING, TILE_INPUTS, EVEN)
            weights = levels_of(words, high_words, FORM)
        else:
            weights = levels_of(words, None, FORM)
        if FORM.zero_points:
            weights -= spread(zeros * unit_of(FORM), TILE_INPUTS)
        factors *= 1 / unit_of(FORM)
        if FORM.group is not None:
            pairs = load_terms(multipliers, rows, tile, inputs, FORM.group, PADDING, TILE_INPUTS, EVEN)
            pairs = spread(pairs, factors.shape[1])
            MASK: tl.constexpr = (1 << FORM.multiplier_bits) - 1
            factors *= (pairs & MASK if FORM.offsets else pairs).to(tl.int8).to(tl.float32)
        weights *= spread(factors, TILE_INPUTS)
        if FORM.offsets:
            less = _by_block(offsets, indices, rows, tile, inputs, FORM, PADDING, TILE_INPUTS, EVEN)
            if FORM.group is not None:
                less *= (pairs >> FORM.multiplier_bits & MASK).to(tl.float32)
            weights -= spread(less, TILE_INPUTS)
        weights = narrow(weights, dtype)
    return weights


@triton.jit
def finish(values: tl.tensor, stored: tl.tuple, rows: tl.tensor, dtype: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Gives what `widen_tile` made in `dtype`, or its products, their true size in float32.

    A row's scale comes only now, since it may be far too small for a float16.
    """
    RECIPE: tl.constexpr = recipe_for(FORM, dtype.name)
    if RECIPE is not None:
        values *= RECIPE.restore
    if FORM.row_scales:
        values *= tl.load(stored[6] + rows)[:, None]
    return values
