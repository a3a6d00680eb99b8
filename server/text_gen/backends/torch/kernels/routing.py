"""A token's choice of experts in one kernel, where plain torch launches up to fifteen."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import power_of_two
from text_gen.layers.moe import Routing


@triton.jit
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    STRIDE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """The scores have a row for each group of `SIZE` experts."""
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_SIZE)
    experts = groups[:, None] * SIZE + members[None, :]
    inside = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    scores = tl.load(logits + token * STRIDE + experts, inside, float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores = scores / tl.sum(scores)
    else:
        scores = 1 / (1 + tl.exp(-scores))
    biased = scores
    if choice_bias is not None:
        biased += tl.load(choice_bias + experts, inside, 0.0)
    # A NaN is chosen, so that the numbers are those of experts and the NaN reaches the logits.
    biased = tl.where(inside, tl.where(biased == biased, biased, 1e30), float("-inf"))

    if TOP_GROUPS < GROUPS:
        first = tl.max(biased, 1)
        place = tl.min(tl.where(biased == first[:, None], members[None, :], TILE_SIZE), 1)
        totals = first + tl.max(tl.where(members[None, :] == place[:, None], float("-inf"), biased), 1)
        is_tied_and_earlier = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
        better = tl.sum(((totals[None, :] > totals[:, None]) | is_tied_and_earlier).to(tl.int32), 1)
        biased = tl.where((better < TOP_GROUPS)[:, None], biased, float("-inf"))

    ranks = tl.arange(0, TILE_K)
    numbers, weights = tl.zeros([TILE_K], tl.int32), tl.zeros([TILE_K], tl.float32)
    for rank in range(TOP_K):
        expert = tl.min(tl.where(inside & (biased == tl.max(biased)), experts, GROUPS * SIZE - 1))
        is_chosen = inside & (experts == expert)
        numbers = tl.where(ranks == rank, expert, numbers)
        weights = tl.where(ranks == rank, tl.sum(tl.where(is_chosen, scores, 0.0)), weights)
        biased = tl.where(is_chosen, float("-inf"), biased)
    if RENORMALIZE:
        weights = weights / (tl.sum(weights) + 1e-20)
    weights *= FACTOR
    if expert_scales is not None:
        weights *= tl.load(expert_scales + numbers)
    tl.store(shares + token * TOP_K + ranks, weights, ranks < TOP_K)
    tl.store(chosen + token * TOP_K + ranks, numbers.to(tl.int64), ranks < TOP_K)


def route(
    logits: torch.Tensor, routing: Routing, choice_bias: torch.Tensor | None, expert_scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    shares = logits.new_empty(len(logits), routing.top_k)
    chosen, size = torch.empty_like(shares, dtype=torch.int64), logits.shape[1] // routing.groups
    _route[(len(logits),)](
        *(logits, choice_bias, expert_scales, shares, chosen, logits.stride(0), routing.scoring == "softmax"),
        *(routing.groups, size, routing.top_groups, routing.top_k, routing.renormalize, routing.factor),
        *map(power_of_two, (routing.groups, size, routing.top_k)),
        num_warps=1,
    )
    return shares, chosen
