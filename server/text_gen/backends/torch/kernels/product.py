"""The inner loop of a matrix product, with weights that are floats, FP8 or group-wise quantized."""

import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.common import dot
from text_gen.backends.torch.kernels.fp8 import FP8_INPUTS, widen_fp8
from text_gen.backends.torch.kernels.groupwise import can_read_terms_ahead, finish, low_bits, widen_tile
from text_gen.backends.torch.kernels.launch import prefetch, release_next_if
from text_gen.backends.torch.kernels.tiles import load_columns
from text_gen.backends.torch.matrices import UniformMatrix
from text_gen.layers.forms import Floats, Fp8
from text_gen.layers.groupwise import Groupwise

KernelForm = Floats | Fp8 | Groupwise
# The bytes of a line of the L2 cache.
_LINE = tl.constexpr(128)


def operands(weight: UniformMatrix) -> tuple[tuple[Tensor | None, ...], KernelForm]:
    """`product_tile`'s `stored` and `FORM`."""
    if isinstance(weight, Tensor):
        return (weight, *[None] * 7), Floats()
    if isinstance(weight, Float8):
        return (weight.codes, None, weight.scales, *[None] * 5), weight.form
    terms = weight.scales, weight.offsets, weight.zero_points, weight.multipliers, weight.row_scales
    return (weight.codes, weight.high_bits, *terms, weight.block_indices), weight.form


@triton.constexpr_function
def encoding_of(form: KernelForm) -> str:
    return "float" if isinstance(form, Floats) else "fp8" if isinstance(form, Fp8) else "groupwise"


@triton.jit
def prefetch_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    inputs: tl.tensor,
    most_bytes: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """The first bytes of each row's inputs from `start` to `stop`, and the scales there."""
    ENCODING: tl.constexpr = encoding_of(FORM)
    BITS: tl.constexpr = low_bits(FORM) if ENCODING == "groupwise" else weights.dtype.element_ty.primitive_bitwidth
    if ENCODING == "groupwise":
        if FORM.scattered_blocks is None:
            prefetch(scales + weight_rows * tl.cdiv(inputs, FORM.block) + start // FORM.block)
    elif ENCODING == "fp8":
        blocks = weight_rows // FORM.block_outputs
        prefetch(scales + (blocks * tl.cdiv(inputs, FP8_INPUTS) + start // FP8_INPUTS if FORM.grouped else blocks))
    # This ignores the padding of a row, which at worst asks for the wrong lines.
    rows = weights.to(tl.pointer_type(tl.int8)) + weight_rows * (inputs * BITS // 8) + start * BITS // 8
    size = tl.minimum((stop - start) * BITS // 8, most_bytes)
    for done in range(0, size, 2 * _LINE):
        prefetch(rows[:, None] + tl.minimum(done + tl.arange(0, 2) * _LINE, size - 1)[None, :])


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
    stored: tl.tuple,
    weight_rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    inputs: tl.tensor,
    FORM: tl.constexpr,
    MULTIPLE: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    STAGES: tl.constexpr = None,
    release_at: tl.tensor = None,
) -> tl.tensor:
    """Float32 `(weight_rows, x_rows)`, summed over the tiles of inputs from `first` up to `last`.

    `x_rows` point to rows of `inputs` values, and `weight_rows` must all exist. `stored` and `FORM` are from
    `operands`, and `MULTIPLE` is the greatest common divisor of `inputs` and `TILE_INPUTS`. The weights come first,
    since only that operand can stay in registers.

    With the kernel's `STAGES`, scales are read as far ahead as weights. The next kernel may start from tile
    `release_at` on.
    """
    dtype: tl.constexpr = x_rows.dtype.element_ty
    EVEN: tl.constexpr = MULTIPLE == TILE_INPUTS
    total = tl.zeros([weight_rows.shape[0], x_rows.shape[0]], tl.float32)
    if encoding_of(FORM) == "float":
        rows = stored[0] + weight_rows * inputs
        for tile in range(first, last):
            x = _load_x(x_rows, is_row, tile, inputs, TILE_INPUTS, EVEN)
            total = dot(load_columns(rows, tile * TILE_INPUTS, inputs, TILE_INPUTS, EVEN), x, total)
            _release(tile, release_at)
    elif encoding_of(FORM) == "fp8":
        GROUP: tl.constexpr = FP8_INPUTS if FORM.grouped else 0
        # The scales multiply sums, so no weight is rounded, and a step must stay within a group.
        STEP: tl.constexpr = GROUP if GROUP > 0 and GROUP < TILE_INPUTS else TILE_INPUTS
        words, groups = tl.cdiv(inputs, 16) * 8, tl.cdiv(inputs, GROUP) if GROUP else 1
        rows = stored[0].to(tl.pointer_type(tl.int16)) + weight_rows * words
        scale_rows = stored[2] + weight_rows // FORM.block_outputs * groups
        for step in range(
            first * (TILE_INPUTS // STEP), tl.minimum(last * (TILE_INPUTS // STEP), tl.cdiv(inputs, STEP))
        ):
            x = _load_x(x_rows, is_row, step, inputs, STEP, EVEN)
            widened = widen_fp8(load_columns(rows, step * (STEP // 2), words, STEP // 2, EVEN), dtype)
            if GROUP:
                factors = tl.load(scale_rows + step * STEP // GROUP)
                total += dot(widened, x, tl.zeros_like(total)) * factors[:, None]
            else:
                total = dot(widened, x, total)
            _release(step * STEP // TILE_INPUTS, release_at)
        if not GROUP:
            total *= tl.load(scale_rows)[:, None]
    else:
        AHEAD: tl.constexpr = STAGES if can_read_terms_ahead(FORM, MULTIPLE) else None
        for tile in tl.range(first, last, num_stages=AHEAD):
            x = _load_x(x_rows, is_row, tile, inputs, TILE_INPUTS, EVEN)
            total = dot(widen_tile(stored, weight_rows, tile, inputs, dtype, FORM, TILE_INPUTS, MULTIPLE), x, total)
            _release(tile, release_at)
        total = finish(total, stored, weight_rows, dtype, FORM)
    return total
