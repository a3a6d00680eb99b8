"""All experts of a layer as one grouped matrix product, with no count ever read by the host."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.common import dot, narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.quantized import widened_tile
from text_gen.backends.torch.kernels.rowwise import gate
from text_gen.backends.torch.ops import ACTIVATIONS
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.weights import ExpertWeights

# This many tiles of rows go through all columns together, so that both operands stay in the L2 cache.
_BAND = 8


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    shares: tl.tensor,
    BITS: tl.constexpr,
    ROTATED: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BAND: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """`order[bounds[e] : bounds[e + 1]]` are the (token, choice) pairs of expert `e`. `out` has a row for each pair."""
    in_band = BAND * tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    tile = tl.program_id(0) // in_band * BAND + tl.program_id(0) % BAND
    columns = tl.program_id(0) % in_band // BAND * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)

    experts = tl.arange(0, TILE_EXPERTS)
    starts, stops = tl.load(bounds + experts, experts < EXPERTS, 0), tl.load(bounds + experts + 1, experts < EXPERTS, 0)
    tile_counts = tl.cdiv(stops - starts, TILE_PAIRS)
    is_before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return

    first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_before, tile_counts, 0))) * TILE_PAIRS
    ranks = first + tl.arange(0, TILE_PAIRS)
    is_pair, is_column = ranks < tl.load(bounds + expert + 1), columns < OUTPUTS
    pairs, steps = tl.load(order + ranks, is_pair, 0).to(tl.int64), tl.arange(0, TILE_INPUTS)
    left = x + (pairs // PAIRS_PER_ROW * INPUTS)[:, None] + steps[None, :]
    weight_rows = expert.to(tl.int64) * OUTPUTS + columns
    right = weights + (weight_rows * INPUTS)[None, :] + steps[:, None]
    total = tl.zeros([TILE_PAIRS, TILE_OUTPUTS], tl.float32)
    for done in range(0, INPUTS, TILE_INPUTS):
        is_input = steps < INPUTS - done
        a = tl.load(left + done, is_pair[:, None] & is_input[None, :], 0.0)
        if scales is None:
            b = tl.load(right + done, is_input[:, None] & is_column[None, :], 0.0)
        else:
            b = widened_tile(
                weights, scales, weight_rows, is_column, done, BITS, ROTATED, GROUP, INPUTS, TILE_OUTPUTS, TILE_INPUTS
            )
        total = dot(a, narrow(b, a.dtype), total)
    if bias is not None:
        total += tl.load(bias + weight_rows, is_column, 0.0).to(tl.float32)[None, :]
    if shares is not None:
        total *= tl.load(shares + pairs, is_pair, 0.0)[:, None]
    written = is_pair[:, None] & is_column[None, :]
    tl.store(out + pairs[:, None] * OUTPUTS + columns[None, :], narrow(total, out.dtype.element_ty), written)


def mix_experts(
    specs: Specs, x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor, experts: ExpertWeights
) -> torch.Tensor:
    count, pairs, top_k = len(experts.up), chosen.numel(), chosen.shape[1]
    ranked, order = chosen.flatten().sort()
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, device=x.device), out_int32=True)
    # With few rows an expert, the time goes into reading weights, and narrow tiles keep more of the GPU at it.
    is_thin = pairs <= 32 * count
    tile_pairs, tile_outputs, input_bytes = (16, 64, 256) if is_thin else (128, 128, 128)
    # The most that any routing needs.
    bands = tiles(min(pairs // tile_pairs + count, pairs), _BAND)

    def product(
        rows: torch.Tensor,
        weights: torch.Tensor | Quantized,
        bias: torch.Tensor | None,
        factors: torch.Tensor | None,
        repeats: int,
    ) -> torch.Tensor:
        stored: tuple[object, ...] = (weights, None)
        layout: tuple[object, ...] = (None, None, None)
        if isinstance(weights, Quantized):
            stored, layout = (weights.levels, weights.scales), weights.layout
            if weights.form.rotated:
                # Each expert scales its inputs in its own way, so each pair needs a row.
                rows, repeats = weights.rotate(rows[:, None], chosen.reshape(-1, repeats)).flatten(0, 1), 1
        outputs, inputs = weights.shape[1], rows.shape[1]
        out = rows.new_empty(pairs, outputs)
        _grouped_matmul[(bands * _BAND * tiles(outputs, tile_outputs),)](
            *(rows, *stored, bias, out, order, bounds, factors, *layout, repeats, count, outputs, inputs, _BAND),
            *(power_of_two(count), tile_pairs, tile_outputs, input_bytes // rows.itemsize),
            num_warps=4 if is_thin else 8,
            num_stages=4 if specs.has_large_shared_memory else 3,
        )
        return out

    inner = product(x, experts.up, experts.up_bias, None, top_k)
    inner = gate(inner, experts.activation) if experts.gated else ACTIVATIONS[experts.activation](inner)
    return product(inner, experts.down, experts.down_bias, shares.contiguous(), 1).view(len(x), top_k, -1).sum(1)
