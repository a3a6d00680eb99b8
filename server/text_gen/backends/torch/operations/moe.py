"""A mixture of experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from text_gen.backends.torch.ops import ACTIVATIONS, TorchOps, compute, gate
from text_gen.backends.torch.quantized import multiply
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.weights import ExpertWeights
from text_gen.layers.moe import MoE, Routing


@compute.register
def _mix(moe: MoE, ops: TorchOps, x: Tensor, logits: Tensor, *terms: Tensor) -> Tensor:
    vectors = (
        ops.weights.vectors[own] if own else None for own in (moe.routing.choice_bias, moe.routing.expert_scales)
    )
    shares, chosen = ops.kernels[route](logits.float().narrow(1, 0, moe.count), moe.routing, *vectors)
    out = ops.kernels[mix_experts](x, shares, chosen, ops.weights.experts[moe])
    if moe.gates_shared:
        out, terms = out.addcmul(terms[0], logits.narrow(1, moe.count, 1).sigmoid().to(x.dtype)), terms[1:]
    return out + terms[0] if terms else out


def _test_route(
    tests: SelfTests, kernel: Callable[..., tuple[Tensor, Tensor]], routing: Routing, count: int, stride: int
) -> None:
    logits = tests.values(3, stride, dtype=torch.float32).narrow(1, 0, count)
    vectors = [
        tests.values(count, dtype=torch.float32) if own else None
        for own in (routing.choice_bias, routing.expert_scales)
    ]
    for actual, expected in zip(kernel(logits, routing, *vectors), route(logits, routing, *vectors), strict=True):
        require_close(actual.float(), expected.float())


def _route_cases(shapes: Shapes) -> Cases:
    cases = [
        (moe.routing, moe.count, moe.count + moe.gates_shared) for moe in shapes.operations if isinstance(moe, MoE)
    ]
    return one_of_each(cases, lambda case: (case[0].top_k, *case[1:]))


@has_triton_kernel("routing", _test_route, _route_cases)
def route(
    logits: Tensor, routing: Routing, choice_bias: Tensor | None, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of each token's experts."""
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    biased = scores if choice_bias is None else scores + choice_bias
    if routing.top_groups < routing.groups:
        grouped = biased.reshape(len(biased), routing.groups, biased.shape[1] // routing.groups)
        totals = grouped.topk(2).values.sum(2)
        hidden = torch.ones_like(totals, dtype=torch.bool).scatter_(1, totals.topk(routing.top_groups).indices, False)
        biased = grouped.masked_fill(hidden.unsqueeze(2), -torch.inf).flatten(1)
    chosen = biased.topk(routing.top_k).indices
    shares = scores.gather(1, chosen)
    if routing.renormalize:
        # Sigmoid scores may all underflow.
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    shares = shares * routing.factor
    return shares if expert_scales is None else shares * expert_scales.take(chosen), chosen


def _test_experts(
    tests: SelfTests, kernel: Callable[..., Tensor], experts: ExpertWeights, top_k: int, tokens: int
) -> None:
    x, scores = tests.values(tokens, experts.up.shape[2]), tests.values(tokens, len(experts.up), dtype=torch.float32)
    shares, chosen = scores.softmax(1).topk(top_k)
    require_close(kernel(x, shares, chosen, experts), mix_experts(x, shares, chosen, experts))


def _expert_cases(shapes: Shapes) -> Cases:
    experts = shapes.weights.experts if shapes.weights else {}
    for moe in one_of_each(experts, lambda moe: (experts[moe].up.shape, moe.up.first.form, moe.down.first.form)):
        # Few rows an expert and many get different tiles.
        for tokens in (2, 32 * moe.count // moe.routing.top_k + 1):
            yield experts[moe], moe.routing.top_k, tokens


@has_triton_kernel("experts", _test_experts, _expert_cases, takes_specs=True)
def mix_experts(x: Tensor, shares: Tensor, chosen: Tensor, experts: ExpertWeights) -> Tensor:
    """Every expert takes every token, since picking its own would need their number on the host."""
    out = torch.zeros_like(x, dtype=torch.float32)
    by_expert = shares.new_zeros(len(x), len(experts.up)).scatter_(1, chosen, shares)
    for index, share in enumerate(by_expert.T[:, :, None]):
        up_bias, down_bias = (None if bias is None else bias[index] for bias in (experts.up_bias, experts.down_bias))
        inner = multiply(x, experts.up[index], up_bias)
        inner = gate(inner, experts.activation) if experts.gated else ACTIVATIONS[experts.activation](inner)
        term = multiply(inner, experts.down[index], down_bias) * share
        # An expert may overflow on a token that is not its own.
        out += term.masked_fill_(share == 0, 0)
    return out.to(x.dtype)
