"""The product with FP8 weights, which are widened in registers and never written out."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.common import narrow, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.product import product_tile
from text_gen.layers.forms import FP8_BLOCK

BLOCK = tl.constexpr(FP8_BLOCK)


@Chained
@triton.jit(do_not_specialize=["count"])
def _fp8_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_OUTPUTS: tl.constexpr,
    GROUPED: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    release_next()
    await_previous()
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own = tl.minimum(columns, outputs - 1)
    x_rows, last = x + rows * inputs, tl.cdiv(inputs, BLOCK)
    total = product_tile(
        x_rows,
        rows < count,
        codes,
        scales,
        own,
        0,
        last,
        inputs,
        "fp8",
        BLOCK_OUTPUTS,
        BLOCK * GROUPED,
        not RAGGED,
        BLOCK,
    )
    if bias is not None:
        total += tl.load(bias + own).to(tl.float32)[:, None]
    written = (columns < outputs)[:, None] & (rows < count)[None, :]
    tl.store(out + rows[None, :] * outputs + columns[:, None], narrow(total, out.dtype.element_ty), written)


def fp8_matmul(specs: Specs, x: torch.Tensor, weight: Float8, bias: torch.Tensor | None) -> torch.Tensor:
    (outputs, inputs), form = weight.shape, weight.form
    if not (inputs and outputs and len(x)):
        return weight.multiply(x, bias)
    out, tile_rows = x.new_empty(len(x), outputs), 16 if len(x) <= 16 or x.itemsize == 4 else 64
    _fp8_matmul(
        (tiles(len(x), tile_rows), tiles(outputs, 64)),
        (x.contiguous(), weight.codes, weight.scales, bias, out, len(x)),
        (outputs, inputs, form.block_outputs, form.grouped, inputs % FP8_BLOCK > 0, tile_rows, 64),
    )
    return out
