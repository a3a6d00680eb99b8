"""Residual add with norm, and the gated activation."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.activation import activate_gated, activation_constants
from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, prefetch, release_next
from text_gen.backends.torch.weights import NormWeights
from text_gen.layers.weights import Activation


@Chained
@triton.jit
def _add_norm(
    x: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    indices = (token * PARTS + part) * WIDTH + columns
    release_next()
    if token + part == 0:
        prefetch(weight + tl.minimum(tl.arange(0, (TILE + 7) // 8) * 8, WIDTH - 1))
    await_previous()
    # All loads come first, so that they wait for memory together.
    factors = tl.load(weight + columns, inside, 0.0)
    values = tl.load(x + token * STRIDE + part * WIDTH + columns, inside, 0.0).to(tl.float32)
    if addend is not None:
        # The norm sees the sum as it is stored.
        rounded = narrow(values + tl.load(addend + indices, inside, 0.0).to(tl.float32), total.dtype.element_ty)
        tl.store(total + indices, rounded, inside)
        values = rounded.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * factors
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    tl.store(out + indices, narrow(values, out.dtype.element_ty), inside)


def add_norm(x: torch.Tensor, addend: torch.Tensor | None, norm: NormWeights) -> tuple[torch.Tensor, torch.Tensor]:
    width, parts = x.shape[-1], x.shape[1] if x.dim() == 3 else 1
    out, tile = x.new_empty(x.shape), power_of_two(width)
    total = None if addend is None else x.new_empty(x.shape)
    _add_norm(
        (x.shape[0], parts),
        (x, addend, total, out, norm.weight, norm.bias, norm.epsilon),
        (x.stride(0), parts, width, norm.centered, tile),
        warps=min(max(tile // 512, 1), 16),
    )
    return x if total is None else total, out


@Chained
@triton.jit
def _gate(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    release_next()
    await_previous()
    gates = tl.load(x + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    values = tl.load(x + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    products = activate_gated(gates, values, ACTIVATION, ALPHA, LIMIT)
    tl.store(out + token * WIDTH + columns, narrow(products, out.dtype.element_ty), inside)


def gate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    count, width, tile = x.shape[0], x.shape[1] // 2, 1024
    out = x.new_empty(count, width)
    if width:
        _gate((count, tiles(width, tile)), (x, out), (width, *activation_constants(activation), tile))
    return out
