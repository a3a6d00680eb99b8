"""Exponential noise for Gumbel-max sampling, and a filter's threshold with no sort. Both follow the CPU's kernels."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import power_of_two, tiles


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(keys: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    key = tl.load(keys + row)
    bits = _mix32(_mix32(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-uniform): the last factor undoes the rounding of `rest`.
    rest = 1 - uniform
    rounded = tl.where(rest == 1, 1.0, 1 - rest)
    tl.store(out + row * SIZE + ids, tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / rounded)), ids < SIZE)


def exponential_noise(keys: torch.Tensor, size: int) -> torch.Tensor:
    out, tile = keys.new_empty(len(keys), size, dtype=torch.float32), 1024
    _exponential_noise[len(keys), tiles(size, tile)](keys, out, size, tile)
    return out


@triton.jit
def _threshold(
    keys: tl.tensor, weights: tl.tensor, targets: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    # Magnitudes are in the order of their bits, so 31 halvings of the range from zero to infinity find the key.
    low, high = tl.full([], 0, tl.int32), tl.full([], 0x7F800000, tl.int32)
    for _ in range(31):
        middle = low + (high - low) // 2
        least = -middle.to(tl.float32, bitcast=True)
        kept = tl.zeros([TILE], tl.float32)
        for first in range(0, SIZE, TILE):
            ids = first + tl.arange(0, TILE)
            is_kept = (ids < SIZE) & (tl.load(keys + row * SIZE + ids, ids < SIZE, 0.0) >= least)
            if weights is None:
                kept += is_kept.to(tl.float32)
            else:
                kept += tl.where(is_kept, tl.load(weights + row * SIZE + ids, ids < SIZE, 0.0), 0.0)
        weight = tl.sum(kept)
        is_enough = (weight >= target) & (weight > 0)
        low, high = tl.where(is_enough, low, tl.minimum(middle + 1, high)), tl.where(is_enough, middle, high)
    tl.store(out + row, -high.to(tl.float32, bitcast=True))


def threshold(keys: torch.Tensor, weights: torch.Tensor | None, targets: torch.Tensor) -> torch.Tensor:
    rows, size = keys.shape
    out = keys.new_empty(rows)
    _threshold[(rows,)](keys, weights, targets, out, size, min(power_of_two(size), 8192), num_warps=16)
    return out
