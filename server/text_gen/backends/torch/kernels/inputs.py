"""Changes activations as `Packed.change_inputs` does, in one kernel: it sorts them, or scales and rotates them."""

import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.kernels.common import narrow, tiles
from text_gen.backends.torch.kernels.hadamard import rotated
from text_gen.backends.torch.kernels.launch import Chained, await_previous, prefetch, release_next
from text_gen.backends.torch.matrices import UniformMatrix
from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.quantized import Quantized

_TILE = 1024


@Chained
@triton.jit
def _change_inputs(
    x: tl.tensor,
    by_input: tl.tensor,
    experts: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    REPEATS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`by_input` has scales if there is a `GROUP` to rotate, and otherwise the order."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    release_next()
    if experts is None:  # noqa: SIM102
        if row == 0:
            prefetch(by_input + tl.minimum(tl.program_id(1) * TILE + tl.arange(0, TILE // 8) * 8, INPUTS - 1))
    await_previous()
    if experts is not None:
        matrix = tl.load(experts + row).to(tl.int64)
        if indices is not None:
            # The product skips the rows of experts that are in another part.
            matrix = tl.maximum(tl.load(indices + matrix), 0).to(tl.int64)
        by_input += matrix * INPUTS
    x, own = x + row // REPEATS * INPUTS, tl.load(by_input + columns, columns < INPUTS, 0)
    if GROUP is None:
        values = tl.load(x + own)
    else:
        values = tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32) * own
        values = narrow(rotated(values, GROUP), out.dtype.element_ty)
    tl.store(out + row * PADDED + columns, values, columns < PADDED)


def change_inputs(
    x: Tensor, weight: UniformMatrix, experts: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    """The result is contiguous.

    Each matrix of a stack changes its inputs in its own way, so a row of `x` then gives as many rows as it has
    `experts`, one after another. `indices` are those of a `Part`.
    """
    if not (isinstance(weight, Packed) and weight.changes_inputs):
        return x.contiguous()
    by_input, group = (
        (weight.input_scales, weight.form.block) if isinstance(weight, Quantized) else (weight.order, None)
    )
    (count, inputs), padded = x.shape, weight.held_inputs
    repeats = 1 if experts is None else experts.numel() // count
    out = x.new_empty(count * repeats, padded)
    _change_inputs(
        (count * repeats, tiles(padded, _TILE)),
        (x.contiguous(), by_input, experts if experts is None else experts.contiguous(), indices, out),
        (repeats, inputs, padded, group, _TILE),
    )
    return out
