"""Matrix products. With few rows the time goes into reading the weights, and with many cuBLAS does the arithmetic."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch import ops, tuning
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.activation import activate_gated, activation_constants
from text_gen.backends.torch.kernels.common import narrow, tiles
from text_gen.backends.torch.kernels.inputs import change_inputs
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.matmul_tilings import Tiling, most_splits, tilings
from text_gen.backends.torch.kernels.product import operands, prefetch_weights, product_tile
from text_gen.backends.torch.kernels.rowwise import gate
from text_gen.backends.torch.kernels.widening import widen_matrix
from text_gen.backends.torch.matrices import MixedMatrix, UniformMatrix, some_of
from text_gen.backends.torch.weights import LinearWeights
from text_gen.layers.weights import Activation

# What the memory can deliver in the few microseconds between two products, and far less than the L2 cache holds.
_PREFETCH_BYTES = 8 << 20
# The next kernel may start this many tiles of inputs before the last is asked for, so that the memory never idles.
_LEAD_TILES = 2


@triton.jit
def _sum_of_splits(
    partials: tl.tensor, rows: tl.tensor, count: tl.tensor, splits: tl.tensor, MOST_SPLITS: tl.constexpr
) -> tl.tensor:
    """In a fixed order, so that the result does not depend on which program came last."""
    total = tl.zeros(partials.shape, tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        is_stored = rows[:, None] < tl.where(split < splits, count, 0)
        total += tl.load(partials + split * partials.numel, is_stored, 0.0, cache_modifier=".cg")
    return total


@Chained
@triton.jit(do_not_specialize=["count", "splits", "ahead", "lead"])
def _matmul(
    x: tl.tensor,
    weights: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    zero_points: tl.tensor,
    multipliers: tl.tensor,
    row_scales: tl.tensor,
    block_indices: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    ahead: tl.tensor,
    lead: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    out_stride: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    MULTIPLE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`splits` programs share the inputs of a tile, and the one that comes last adds up their sums."""
    # With an activation, each gate's row is followed by its value's.
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    row_tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    places = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_rows = (tl.minimum(places // PARTS, outputs - 1) + places % PARTS * outputs).to(tl.int64)
    first_row, rows = row_tile.to(tl.int64) * TILE_ROWS, tl.arange(0, TILE_ROWS)
    x, out, count = x + first_row * inputs, out + first_row * out_stride, count - row_tile * TILE_ROWS
    is_row, steps = rows < count, tl.cdiv(inputs, TILE_INPUTS)
    first, last = split * steps // splits, (split + 1) * steps // splits
    start, stop = first * TILE_INPUTS, tl.minimum(last * TILE_INPUTS, inputs)
    prefetch_weights(weights, scales, weight_rows, start, stop, inputs, ahead, FORM)
    await_previous()
    stored = weights, high_bits, scales, offsets, zero_points, multipliers, row_scales, block_indices
    total = product_tile(
        x + rows * inputs,
        is_row,
        stored,
        weight_rows,
        first,
        last,
        inputs,
        FORM,
        MULTIPLE,
        TILE_INPUTS,
        STAGES,
        last - lead,
    )
    release_next()
    total = tl.trans(total)
    if splits > 1:
        tile = row_tile * tl.num_programs(1) + tl.program_id(1)
        cells = rows[:, None] * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
        own = partials + tile * splits * cells.numel + cells
        tl.store(own + split * cells.numel, total, is_row[:, None])
        # One thread counts for all, so all must have stored first.
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) < splits - 1:
            return
        tl.store(arrivals + tile, 0)
        total = _sum_of_splits(own, rows, count, splits, MOST_SPLITS)
    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gates, values = tl.split(tl.reshape(total, [TILE_ROWS, TILE_OUTPUTS // 2, 2]))
        total = activate_gated(gates, values, ACTIVATION, ALPHA, LIMIT)
    columns = tl.program_id(1) * (TILE_OUTPUTS // PARTS) + tl.arange(0, TILE_OUTPUTS // PARTS)
    written = is_row[:, None] & (columns < outputs)[None, :]
    tl.store(out + rows[:, None] * out_stride + columns[None, :], narrow(total, out.dtype.element_ty), written)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """A counter for each tile that is split, which is 0 between launches. A device's launches are in one stream."""
    return torch.zeros(1 << 12, dtype=torch.int32, device=device)


def multiply_in_tiles(
    x: Tensor,
    weight: UniformMatrix,
    bias: Tensor | None,
    gating: Activation | None,
    tiling: Tiling,
    out: Tensor | None = None,
) -> Tensor:
    """`x` is as `change_inputs` gives it. `out` may be some columns of a wider tensor."""
    (count, inputs), stored, (tensors, form) = x.shape, weight.shape[0], operands(weight)
    outputs, splits = stored // 2 if gating else stored, tiling.splits
    grid = tiles(count, tiling.rows) * splits, tiles(stored, tiling.outputs)
    out = x.new_empty(count, outputs) if out is None else out
    partials = x.new_empty(grid[0] * grid[1] * tiling.rows * tiling.outputs * (splits > 1), dtype=torch.float32)
    ahead, lead = tiles(_PREFETCH_BYTES, stored * splits), tiling.stages + _LEAD_TILES
    activation, multiple = (
        activation_constants(gating) if gating else (None, None, None),
        math.gcd(inputs, tiling.inputs),
    )
    _matmul(
        grid,
        (x, *tensors, bias, out, partials, _arrivals(x.device), count, splits, ahead, lead),
        (outputs, inputs, out.stride(0), form, *activation, multiple, most_splits(tiling), *tiling[:4]),
        tiling.warps,
        tiling.stages,
        tiling.registers,
    )
    return out


def _multiply(
    specs: Specs,
    x: Tensor,
    weight: UniformMatrix,
    bias: Tensor | None,
    gating: Activation | None,
    out: Tensor | None = None,
) -> Tensor:
    x, outputs, form = change_inputs(x, weight), weight.shape[0], operands(weight)[1]

    def run(tiling: Tiling | None) -> Tensor:
        if tiling:
            return multiply_in_tiles(x, weight, bias, gating, tiling, out)
        result = functional.linear(x, weight if isinstance(weight, Tensor) else widen_matrix(weight, x.dtype), bias)
        result = gate(result, gating) if gating else result
        return result if out is None else out.copy_(result)

    def between_neighbours(tiling: Tiling | None) -> None:
        """In a step a product overlaps the small kernels around it, and cuBLAS's may not. So it is timed with some."""
        gate(x.new_empty(1, 2), "identity")
        run(tiling)
        gate(x.new_empty(1, 2), "identity")

    rows = next((most for most in ops.TUNED_ROWS if len(x) <= most), None)
    key = "matmul", rows, outputs, x.shape[1], form, x.dtype, bias is None, gating, out is None
    return run(
        tuning.fastest(specs, key, tilings(specs, rows, outputs, x.shape[1], form, x.itemsize), between_neighbours)
    )


def matmul(specs: Specs, x: Tensor, own: LinearWeights, gating: Activation | None) -> Tensor:
    weight, outputs = own.weight, own.weight.shape[0]
    if not (outputs and x.numel()):
        return ops.matmul(x, own, gating)
    if not isinstance(weight, MixedMatrix):
        return _multiply(specs, x, weight, own.bias, gating)
    out = x.new_empty(len(x), outputs)
    for part in weight.parts:
        if len(part.weight):
            _multiply(specs, x, part.weight, some_of(own.bias, part.rows), None, out[:, part.rows])
    return gate(out, gating) if gating else out
