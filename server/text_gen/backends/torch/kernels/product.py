"""The inner loop of a matrix product, with weights that are floats, integers or FP8."""

import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.common import dot
from text_gen.backends.torch.kernels.launch import prefetch, release_next_if
from text_gen.backends.torch.kernels.widening import bits_of, restored, widen_fp8, widen_integers
from text_gen.backends.torch.weights import HeldMatrix

# The bytes of a line of the L2 cache.
_LINE = tl.constexpr(128)


def operands(weight: HeldMatrix) -> tuple[tuple[Tensor, Tensor | None], tuple[str, int, int]]:
    """For `product_tile`: its `weights` and `scales`, and its `ENCODING`, `BLOCK_OUTPUTS` and `GROUP`."""
    if isinstance(weight, Tensor):
        return (weight, None), ("float", 1, 0)
    return (weight.codes if isinstance(weight, Float8) else weight.levels, weight.scales), weight.layout


@triton.jit
def prefetch_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    inputs: tl.tensor,
    most_bytes: tl.tensor,
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The first bytes of each row's inputs from `start` to `stop`, and the scales there."""
    BITS: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth if scales is None else bits_of(ENCODING)
    if scales is not None:
        prefetch(
            scales + (weight_rows // BLOCK_OUTPUTS * tl.cdiv(inputs, GROUP) + start // GROUP if GROUP else weight_rows)
        )
    # This ignores the padding of a row, which at worst asks for the wrong lines.
    rows = weights.to(tl.pointer_type(tl.int8)) + weight_rows * (inputs * BITS // 8) + start * BITS // 8
    size = tl.minimum((stop - start) * BITS // 8, most_bytes)
    for done in range(0, size, 2 * _LINE):
        prefetch(rows[:, None] + tl.minimum(done + tl.arange(0, 2) * _LINE, size - 1)[None, :])


@triton.jit
def _load(rows: tl.tensor, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    """`WIDTH` values of each row from `first` on. Unless `EVEN`, the rows may end before, at `count`."""
    indices = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + indices) if EVEN else tl.load(rows[:, None] + indices, indices < count, 0)


@triton.jit
def _load_x(
    x_rows: tl.tensor, is_row: tl.tensor, tile: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    indices = tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_read = is_row[:, None] if EVEN else is_row[:, None] & (indices < inputs)
    return tl.trans(tl.load(x_rows[:, None] + indices, is_read, 0.0))


@triton.jit
def _release(tile: tl.tensor, release_at: tl.tensor) -> None:
    if release_at is not None:
        release_next_if(tile >= release_at)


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
    ENCODING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    EVEN: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    STAGES: tl.constexpr = None,
    release_at: tl.tensor = None,
) -> tl.tensor:
    """Float32 `(weight_rows, x_rows)`, summed over the tiles of inputs from `first` up to `last`.

    `x_rows` point to rows of `inputs` values, and `weight_rows` must all exist. `EVEN` says that `TILE_INPUTS` divides
    `inputs`. The weights come first, since only that operand can stay in registers.

    With the kernel's `STAGES`, scales are read as far ahead as weights. The next kernel may start from tile
    `release_at` on.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    total = tl.zeros([weight_rows.shape[0], x_rows.shape[0]], tl.float32)
    if ENCODING == "float":
        rows = weights + weight_rows * inputs
        for tile in range(first, last):
            x = _load_x(x_rows, is_row, tile, inputs, TILE_INPUTS, EVEN)
            total = dot(_load(rows, tile * TILE_INPUTS, inputs, TILE_INPUTS, EVEN), x, total)
            _release(tile, release_at)
    elif ENCODING == "fp8":
        # The scales multiply sums, so no weight is rounded, and a step must stay within a group.
        STEP: tl.constexpr = GROUP if GROUP > 0 and GROUP < TILE_INPUTS else TILE_INPUTS
        words, groups = tl.cdiv(inputs, 16) * 8, tl.cdiv(inputs, GROUP) if GROUP else 1
        rows = weights.to(tl.pointer_type(tl.int16)) + weight_rows * words
        scale_rows = scales + weight_rows // BLOCK_OUTPUTS * groups
        for step in range(
            first * (TILE_INPUTS // STEP), tl.minimum(last * (TILE_INPUTS // STEP), tl.cdiv(inputs, STEP))
        ):
            x = _load_x(x_rows, is_row, step, inputs, STEP, EVEN)
            widened = widen_fp8(_load(rows, step * (STEP // 2), words, STEP // 2, EVEN), dtype)
            if GROUP:
                factors = tl.load(scale_rows + step * STEP // GROUP)
                total += dot(widened, x, tl.zeros_like(total)) * factors[:, None]
            else:
                total = dot(widened, x, total)
            _release(step * STEP // TILE_INPUTS, release_at)
        if not GROUP:
            total *= tl.load(scale_rows)[:, None]
    else:
        WORDS: tl.constexpr = TILE_INPUTS * bits_of(ENCODING) // 16
        GROUPS: tl.constexpr = (TILE_INPUTS + GROUP - 1) // GROUP
        # The first form tells the compiler how the scales are aligned.
        groups = inputs // (GROUPS * GROUP) * GROUPS if EVEN and GROUPS > 1 else tl.cdiv(inputs, GROUP)
        words = groups * (GROUP * bits_of(ENCODING) // 16)
        rows, scale_rows = weights.to(tl.pointer_type(tl.int16)) + weight_rows * words, scales + weight_rows * groups
        # A copy that runs ahead moves at least 32 bits.
        IN_PAIRS: tl.constexpr = STAGES is not None and EVEN and GROUPS > 1
        for tile in tl.range(first, last, num_stages=STAGES if IN_PAIRS else None):
            x = _load_x(x_rows, is_row, tile, inputs, TILE_INPUTS, EVEN)
            if IN_PAIRS:
                pair_rows = scales.to(tl.pointer_type(tl.int32)) + weight_rows * (groups // 2)
                pairs = _load(pair_rows, tile * (GROUPS // 2), groups // 2, GROUPS // 2, EVEN)
                factors = tl.interleave(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
            else:
                group = tile * GROUPS if GROUPS > 1 else tile * TILE_INPUTS // GROUP
                factors = _load(scale_rows, group, groups, GROUPS, EVEN)
            widened = widen_integers(_load(rows, tile * WORDS, words, WORDS, EVEN), factors, dtype, ENCODING)
            total = dot(widened, x, total)
            _release(tile, release_at)
        total = restored(total, dtype)
    return total
