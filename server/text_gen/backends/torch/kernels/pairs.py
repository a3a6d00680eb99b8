"""Finds each expert's pairs, with no count ever read by the host.

A pair is a token and one of its choices, and has the number `token * top_k + choice`. No token chooses an expert twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from text_gen.backends.torch.kernels.common import power_of_two
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next


@Chained
@triton.jit(do_not_specialize=["tokens"])
def _group_pairs(
    chosen: tl.tensor,
    groups: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    expert, choices, count = tl.program_id(0), tl.arange(0, TILE_K)[None, :], 0
    own = groups + tl.num_programs(0) + expert.to(tl.int64) * tokens
    release_next()
    await_previous()
    for first in range(0, tokens, TILE_TOKENS):
        rows = first + tl.arange(0, TILE_TOKENS)[:, None]
        is_own = tl.load(chosen + rows * TOP_K + choices, (rows < tokens) & (choices < TOP_K), -1) == expert
        pairs = tl.max(tl.where(is_own, rows * TOP_K + choices, -1), 1)
        found = (pairs >= 0).to(tl.int32)
        tl.store(own + count + tl.cumsum(found, 0) - 1, pairs, pairs >= 0)
        count += tl.sum(found)
    tl.store(groups + expert, count)


def group_pairs(chosen: Tensor, experts: int) -> Tensor:
    """Each expert's number of pairs, and after those, each expert's pairs in room for all tokens."""
    tokens, top_k = chosen.shape
    groups = chosen.new_empty(experts * (1 + tokens), dtype=torch.int32)
    _group_pairs((experts,), (chosen, groups, tokens), (top_k, power_of_two(top_k), 512), warps=8)
    return groups


@triton.jit
def look_up_pairs(
    groups: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    TILE_EXPERTS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether a tile has work, its expert, and its pairs with -1 for none. The experts' tiles follow one another."""
    every = tl.arange(0, TILE_EXPERTS)
    ends = tl.cumsum(tl.cdiv(tl.load(groups + every, every < experts, 0), TILE_PAIRS), 0)
    # One reduction finds the first expert that ends after this tile, and how many tiles after.
    found = tl.min(tl.where(ends > tile, (every << 16) + tl.minimum(ends - tile, 0xFFFF), experts << 16))
    expert, has_work = found >> 16, found < experts << 16
    count = tl.load(groups + expert, has_work, 0)
    ranks = (tl.cdiv(count, TILE_PAIRS) - (found & 0xFFFF)) * TILE_PAIRS + tl.arange(0, TILE_PAIRS)
    return has_work, expert, tl.load(groups + experts + expert.to(tl.int64) * tokens + ranks, ranks < count, -1)


@triton.jit
def find_pairs(
    chosen: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    TILE_K: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The same without `group_pairs`, where all tokens fit a tile and each keeps its own row.

    There is a tile for each expert. If pairs are fewer there is one for each, and an expert's first does the work.
    """
    rows, choices = tl.arange(0, TILE_PAIRS)[:, None], tl.arange(0, TILE_K)[None, :]
    numbers, is_by_pair = rows * top_k + choices, tokens * top_k < experts
    theirs = tl.load(chosen + numbers, (rows < tokens) & (choices < top_k), -1).to(tl.int32)
    expert = tl.where(is_by_pair, tl.load(chosen + tile, is_by_pair, 0).to(tl.int32), tile)
    pairs = tl.min(tl.where(theirs == expert, numbers, tokens * top_k), 1)
    first = tl.min(pairs)
    has_work = tl.where(is_by_pair, first == tile, first < tokens * top_k)
    return has_work, expert, tl.where(pairs < tokens * top_k, pairs, -1)
