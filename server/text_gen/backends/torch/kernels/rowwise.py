"""Residual add with norm, and the gated activation."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import narrow, power_of_two, tanh, tiles
from text_gen.backends.torch.weights import NormWeights
from text_gen.layers.weights import Activation, ClampedSwiglu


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
    values = tl.load(x + token * STRIDE + part * WIDTH + columns, inside, 0.0).to(tl.float32)
    if addend is not None:
        # The norm sees the sum as it is stored.
        rounded = narrow(values + tl.load(addend + indices, inside, 0.0).to(tl.float32), total.dtype.element_ty)
        tl.store(total + indices, rounded, inside)
        values = rounded.to(tl.float32)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, 0.0)
    tl.store(out + indices, narrow(values, out.dtype.element_ty), inside)


def add_norm(x: torch.Tensor, addend: torch.Tensor | None, norm: NormWeights) -> tuple[torch.Tensor, torch.Tensor]:
    width, parts = x.shape[-1], x.shape[1] if x.dim() == 3 else 1
    out, tile = x.new_empty(x.shape), power_of_two(width)
    total = None if addend is None else x.new_empty(x.shape)
    _add_norm[len(x), parts](
        *(x, addend, total, out, norm.weight, norm.bias, norm.epsilon),
        *(x.stride(0), parts, width, norm.centered, tile),
        num_warps=min(max(tile // 512, 1), 16),
    )
    return x if total is None else total, out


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
    gates = tl.load(x + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    values = tl.load(x + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        gates = gates / (1 + tl.exp(-gates))
    elif ACTIVATION == "gelu":
        gates = 0.5 * gates * (1 + tl.erf(gates * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        gates = 0.5 * gates * (1 + tanh(0.7978845608028654 * (gates + 0.044715 * gates * gates * gates)))
    elif ACTIVATION == "relu":
        # A maximum would hide a NaN.
        gates = tl.where(gates < 0, 0.0, gates)
    elif ACTIVATION == "relu2":
        gates = tl.where(gates < 0, 0.0, gates * gates)
    elif ACTIVATION == "sigmoid":
        gates = 1 / (1 + tl.exp(-gates))
    elif ACTIVATION == "clamped_swiglu":
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        gates = gates / (1 + tl.exp(-ALPHA * gates))
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values)) + 1
    else:
        tl.static_assert(ACTIVATION == "identity")
    tl.store(out + token * WIDTH + columns, narrow(gates * values, out.dtype.element_ty), inside)


def gate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    width, tile = x.shape[1] // 2, 1024
    out = x.new_empty(len(x), width)
    if isinstance(activation, ClampedSwiglu):
        constants: tuple[object, ...] = "clamped_swiglu", activation.alpha, activation.limit
    else:
        constants = activation, None, None
    if width:
        _gate[len(x), tiles(width, tile)](x, out, width, *constants, tile)
    return out
