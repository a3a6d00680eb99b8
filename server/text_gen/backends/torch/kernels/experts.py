"""All experts of a layer as two grouped matrix products, which have a row for each pair (see `pairs.py`)."""

import math
from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch import tuning
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernels.activation import activate, activate_gated, activation_constants
from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.inputs import change_inputs
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.pairs import find_pairs, group_pairs, look_up_pairs
from text_gen.backends.torch.kernels.product import operands, product_tile
from text_gen.backends.torch.kernels.rowwise import gate
from text_gen.backends.torch.matrices import HeldMatrix, Part, UniformMatrix, parts_of, some_of
from text_gen.backends.torch.operations.moe import Load, Terms
from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.weights import ExpertWeights
from text_gen.layers.weights import Activation

# This many tiles of pairs go through all columns together, so that both operands stay in the L2 cache.
_BAND = tl.constexpr(8)


class Tiles(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4


_FOR_FLOATS = {
    Load.FEW_TOKENS: [Tiles(16, 64, 128, 4), Tiles(16, 64, 256, 3), Tiles(16, 32, 256, 4, warps=2)],
    Load.LIGHT: [Tiles(16, 64, 128, 4), Tiles(32, 128, 64, 4)],
    Load.MEDIUM: [Tiles(64, 128, 64, 4)],
    Load.HEAVY: [Tiles(128, 128, 64, 3, warps=8), Tiles(128, 256, 64, 4, warps=8)],
}
_FOR_QUANTIZED = {
    Load.FEW_TOKENS: [Tiles(16, 64, 256, 4), Tiles(16, 64, 128, 8)],
    Load.LIGHT: [Tiles(16, 64, 256, 4), Tiles(32, 128, 128, 3)],
    Load.MEDIUM: [Tiles(64, 64, 128, 3), Tiles(64, 128, 128, 3, warps=8)],
    Load.HEAVY: [Tiles(128, 128, 64, 3, warps=8)],
}


def _candidates(specs: Specs, load: Load, x: Tensor, weights: UniformMatrix) -> list[Tiles]:
    if x.itemsize == 4:
        # Off the tensor cores, larger tiles would spill registers.
        return [Tiles(16, 64, 32, 2)]
    if isinstance(weights, Tensor):
        return _FOR_FLOATS[load]
    if isinstance(weights, Packed) and weights.form.scattered_blocks:
        # Each weight has its own scale to load, which takes registers and shared memory.
        return [Tiles(16 if load in (Load.FEW_TOKENS, Load.LIGHT) else 64, 64, 32, 3)]
    # Before Hopper both operands pass through registers, and these would not fit.
    deeper = [Tiles(128, 128, 128, 3, warps=8)] if load is Load.HEAVY and specs.capability >= (9, 0) else []
    return _FOR_QUANTIZED[load] + deeper


@Chained
@triton.jit(do_not_specialize=["tile_count", "tokens", "top_k", "pairs_per_row", "experts"])
def _grouped_matmul(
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
    indices: tl.tensor,
    chosen: tl.tensor,
    groups: tl.tensor,
    tile_count: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    pairs_per_row: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    bias_stride: tl.tensor,
    out_stride: tl.tensor,
    FORM: tl.constexpr,
    MULTIPLE: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_SEARCH: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`out` has a row of `width` for each pair. If gated, half of a tile's outputs are the gates of the other half.

    With `indices`, the weights are those of only some experts, and the other experts' pairs are left alone.
    """
    TILE_WIDTH: tl.constexpr = TILE_OUTPUTS // (1 + GATED)
    in_band = _BAND * tl.cdiv(width, TILE_WIDTH)
    first_tile, place = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    height = tl.minimum(tile_count - first_tile, _BAND)
    tile, first_column = first_tile + place % height, place // height * TILE_WIDTH
    await_previous()
    release_next()
    if groups is None:
        has_work, expert, pairs = find_pairs(chosen, tile, tokens, top_k, experts, TILE_SEARCH, TILE_PAIRS)
    else:
        has_work, expert, pairs = look_up_pairs(groups, tile, tokens, experts, TILE_SEARCH, TILE_PAIRS)
    index = expert
    if indices is not None:
        index = tl.load(indices + expert, has_work, -1)
        has_work = index >= 0
    if not has_work:
        return

    # Gates and values take turns by 8 rows, which puts each gate and its value in the same thread.
    RUN: tl.constexpr = 8 if GATED else TILE_WIDTH
    outputs, is_pair = tl.arange(0, TILE_OUTPUTS), pairs >= 0
    # Columns past the end repeat the last, which saves a mask.
    own_rows = tl.minimum(first_column + outputs // (2 * RUN) * RUN + outputs % RUN, width - 1)
    own_rows += outputs // RUN % 2 * width
    rows = index.to(tl.int64) * (1 + GATED) * width + own_rows
    if block_indices is not None:
        block_indices += index.to(tl.int64) * inputs
    stored = weights, high_bits, scales, offsets, zero_points, multipliers, row_scales, block_indices
    x_rows, last = x + (pairs // pairs_per_row).to(tl.int64) * inputs, tl.cdiv(inputs, TILE_INPUTS)
    total = product_tile(x_rows, is_pair, stored, rows, 0, last, inputs, FORM, MULTIPLE, TILE_INPUTS, STAGES)
    total = tl.trans(total)
    if bias is not None:
        total += tl.load(bias + expert.to(tl.int64) * bias_stride + own_rows).to(tl.float32)[None, :]
    if GATED:
        runs = tl.permute(tl.reshape(total, [TILE_PAIRS, TILE_WIDTH // RUN, 2, RUN]), [0, 1, 3, 2])
        gates, values = tl.split(tl.reshape(runs, [TILE_PAIRS, TILE_WIDTH, 2]))
        result = activate_gated(gates, values, ACTIVATION, ALPHA, LIMIT)
    else:
        result = activate(total, ACTIVATION)
    columns = first_column + tl.arange(0, TILE_WIDTH)[None, :]
    written = out + pairs.to(tl.int64)[:, None] * out_stride + columns
    tl.store(written, narrow(result, out.dtype.element_ty), is_pair[:, None] & (columns < width))


@Chained
@triton.jit(do_not_specialize=["tokens"])
def _sum_pairs(
    rows: tl.tensor,
    shares: tl.tensor,
    addend: tl.tensor,
    shared: tl.tensor,
    shared_logits: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    LOGIT_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    columns = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]
    is_token, own = token < tokens, token * WIDTH + columns
    inside, total = is_token & (columns < WIDTH), tl.zeros([TILE_TOKENS, TILE_WIDTH], tl.float32)
    release_next()
    await_previous()
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        total += tl.load(shares + pair, is_token) * tl.load(rows + pair * WIDTH + columns, inside).to(tl.float32)
    if shared is not None:
        share = activate(tl.load(shared_logits + token * LOGIT_STRIDE, is_token), "sigmoid")
        total += share * tl.load(shared + own, inside).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + own, inside).to(tl.float32)
    tl.store(out + own, narrow(total, out.dtype.element_ty), inside)


def _multiply(
    x: Tensor,
    part: Part,
    bias: Tensor | None,
    activation: Activation,
    gated: bool,
    chosen: Tensor,
    groups: Tensor | None,
    out: Tensor,
    tile: Tiles,
) -> None:
    """`x` has a row for each token, or for each pair."""
    (tokens, top_k), (pairs, width), inputs = chosen.shape, out.shape, x.shape[1]
    (stored, form), count = operands(part.weight), len(part.indices or part.weight)
    # The most that any routing needs.
    tile_count = min(count if groups is None else count + max(pairs - count, 0) // tile.pairs, pairs)
    search = power_of_two(top_k if groups is None else count)
    epilogue, strides = (
        (gated, *activation_constants(activation)),
        (0 if bias is None else bias.stride(0), out.stride(0)),
    )
    _grouped_matmul(
        (tile_count * tiles(width, tile.outputs >> gated),),
        (x, *stored, bias, out, part.device_indices, chosen, groups, tile_count, tokens, top_k, pairs // len(x), count),
        (width, inputs, *strides, form, math.gcd(inputs, tile.inputs), *epilogue, search, *tile[:4]),
        tile.warps,
        tile.stages,
        registers=255,
    )


def _sum(rows: Tensor, shares: Tensor, terms: Terms) -> Tensor:
    (tokens, top_k), width = shares.shape, rows.shape[1]
    out, tile_width = rows.new_empty(tokens, width), min(power_of_two(width), 1024)
    tile_tokens, stride = 1024 // tile_width, None if terms.shared_logits is None else terms.shared_logits.stride(0)
    grid = tiles(tokens, tile_tokens), tiles(width, tile_width)
    _sum_pairs(grid, (rows, shares, *terms, out, tokens), (stride, top_k, width, tile_tokens, tile_width))
    return out


def mix_experts(
    specs: Specs, x: Tensor, shares: Tensor, chosen: Tensor, experts: ExpertWeights, terms: Terms
) -> Tensor:
    (tokens, top_k), count = chosen.shape, experts.up.shape[0]
    load = Load.of(tokens, top_k, count)
    groups = None if load is Load.FEW_TOKENS else group_pairs(chosen, count)

    def product(rows: Tensor, weights: HeldMatrix, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
        parts, outputs = parts_of(weights), weights.shape[1]
        if gated and any(part.weight.shape[1] < outputs for part in parts):
            # Gates and values have different forms, so no one launch has both.
            return gate(product(rows, weights, bias, "identity", False), activation)
        out = rows.new_empty(tokens * top_k, outputs >> gated)
        for part in parts:
            own, own_out = (
                change_inputs(rows, part.weight, chosen, part.device_indices),
                out if gated else out[:, part.rows],
            )
            run = partial(_multiply, own, part, some_of(bias, part.rows), activation, gated, chosen, groups, own_out)
            # The choice is shared by parts that differ only in how many experts they have.
            key = "experts", load.name, count, part.weight.shape[1:], operands(part.weight)[1], own.dtype, gated, top_k
            run(tuning.fastest(specs, key, _candidates(specs, load, own, part.weight), run))
        return out

    inner = product(x.contiguous(), experts.up, experts.up_bias, experts.activation, experts.gated)
    return _sum(product(inner, experts.down, experts.down_bias, "identity", False), shares, terms)
