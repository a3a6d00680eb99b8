"""RMS normalization of groups of columns."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import narrow, power_of_two, tiles
from text_gen.layers.group_norm import GroupNorm


@triton.jit
def _group_norm(
    x: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, group, offsets = tl.program_id(0).to(tl.int64), FIRST // SIZE + tl.program_id(1), tl.arange(0, TILE)
    columns = group * SIZE - FIRST + offsets
    inside = (offsets < SIZE) & (columns >= 0) & (columns < WIDTH)
    values = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    if squares is None:  # noqa: SIM108
        total = tl.sum(values * values)
    else:
        total = tl.load(squares + token * COUNT + group)
    values = values * tl.rsqrt(total / SIZE + epsilon) * tl.load(weight + columns % WEIGHTS, inside, 0.0)
    tl.store(out + token * WIDTH + columns, narrow(values, out.dtype.element_ty), inside)


def group_norm(
    norm: GroupNorm, weight: torch.Tensor, x: torch.Tensor, squares: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    groups, out, tile = norm.groups, x.new_empty(x.shape, dtype=dtype), power_of_two(norm.groups.size)
    _group_norm[len(x), tiles(groups.first % groups.size + groups.width, groups.size)](
        *(x, squares, weight, out, norm.epsilon),
        *(groups.size, groups.count, groups.first, groups.width, len(weight), tile),
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out
