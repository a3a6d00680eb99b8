"""RMS normalization of groups of columns, with a gate before or after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.layers.group_norm import GatedNorm


@Chained
@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    GATES_FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    release_next()
    await_previous()
    token, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_SIZE)[None, :]
    groups = FIRST // SIZE + tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    columns = groups[:, None] * SIZE - FIRST + offsets
    inside = (offsets < SIZE) & (columns >= 0) & (columns < WIDTH)
    values = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + columns % WEIGHTS, inside, 0.0)
    if GATES_FIRST:
        values *= gates
    else:
        weights *= gates
    if squares is None:
        totals = tl.sum(values * values, 1)
    else:
        totals = tl.load(squares + token * COUNT + groups, groups < COUNT, 0.0)
    values *= tl.rsqrt(totals / SIZE + epsilon)[:, None] * weights
    tl.store(out + token * WIDTH + columns, narrow(values, out.dtype.element_ty), inside)


def gated_norm(gated: GatedNorm, weight: Tensor, x: Tensor, gate: Tensor, squares: Tensor | None) -> Tensor:
    groups, out = gated.norm.groups, torch.empty_like(gate)
    own, tile_size = tiles(groups.first % groups.size + groups.width, groups.size), power_of_two(groups.size)
    tile_groups = max(1024 // tile_size, 1)
    sizes = groups.size, groups.count, groups.first, groups.width, weight.shape[0], tile_groups, tile_size
    _gated_norm(
        (x.shape[0], tiles(own, tile_groups)),
        (x, gate, squares, weight, out, float(gated.norm.epsilon)),
        (gated.gates_first, *sizes),
        warps=min(max(tile_size // 512, 4), 16),
    )
    return out
