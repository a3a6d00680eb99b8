"""A token's choice of experts in one kernel, where plain torch launches up to fifteen."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import power_of_two
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.layers.moe import Routing

# Below the key of any score.
TAKEN = tl.constexpr(-(2**31))


@Chained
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
) -> None:
    """The scores have a row for each group of `SIZE` experts."""
    token, groups, members = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_GROUPS), tl.arange(0, TILE_SIZE)
    experts = groups[:, None] * SIZE + members[None, :]
    inside = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    release_next()
    await_previous()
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

    # Integers in the same order, since a warp finds the largest of those in one instruction.
    bits = biased.to(tl.int32, bitcast=True)
    keys = tl.reshape(tl.where(inside, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), TAKEN), [TILE_GROUPS * TILE_SIZE])
    numbers, weights = tl.reshape(experts, keys.shape), tl.reshape(scores, keys.shape)
    ranks = tl.full(keys.shape, TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = keys == tl.max(keys)
        is_chosen = is_best & (numbers == tl.min(tl.where(is_best, numbers, GROUPS * SIZE)))
        ranks, keys = tl.where(is_chosen, rank, ranks), tl.where(is_chosen, TAKEN, keys)
    is_kept = ranks < TOP_K
    if RENORMALIZE:
        weights = weights / (tl.sum(tl.where(is_kept, weights, 0.0)) + 1e-20)
    weights *= FACTOR
    if expert_scales is not None:
        weights *= tl.load(expert_scales + numbers, is_kept, 0.0)
    tl.store(shares + token * TOP_K + ranks, weights, is_kept)
    tl.store(chosen + token * TOP_K + ranks, numbers.to(tl.int64), is_kept)


def route(
    logits: torch.Tensor, routing: Routing, choice_bias: torch.Tensor | None, expert_scales: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    shares = logits.new_empty(len(logits), routing.top_k)
    chosen, size = torch.empty_like(shares, dtype=torch.int64), logits.shape[1] // routing.groups
    choice = routing.groups, size, routing.top_groups, routing.top_k, routing.renormalize, routing.factor
    _route(
        (len(logits),),
        (logits, choice_bias, expert_scales, shares, chosen),
        (logits.stride(0), routing.scoring == "softmax", *choice, power_of_two(routing.groups), power_of_two(size)),
        warps=1,
    )
    return shares, chosen
