"""A mixture of experts."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from text_gen.backends.torch.matrices import kind_of_matrix, multiply
from text_gen.backends.torch.ops import ACTIVATIONS, TorchOps, compute, gate
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.weights import ExpertWeights
from text_gen.layers.moe import MoE, Routing

# The reference puts every token through every expert, so a self-test compares no more tokens than these.
_COMPARED_TOKENS = 64
# As many as the tensor cores take at once.
_FEW_TOKENS = 16


class Terms(NamedTuple):
    """What is added to the routed experts' sum."""

    addend: Tensor | None = None
    # The output of a shared expert, and a column of float32 whose sigmoid weighs it.
    shared: Tensor | None = None
    shared_logits: Tensor | None = None


class Load(Enum):
    """How many tokens an expert gets on average. Each has its own tiles, which are tuned at this value."""

    FEW_TOKENS = 0
    LIGHT = 8
    MEDIUM = 32
    HEAVY = 192

    @staticmethod
    def of(tokens: int, top_k: int, count: int) -> "Load":
        if tokens <= _FEW_TOKENS:
            return Load.FEW_TOKENS
        pairs = tokens * top_k
        return Load.LIGHT if pairs <= 10 * count else Load.MEDIUM if pairs <= 56 * count else Load.HEAVY

    def typical_tokens(self, top_k: int, count: int) -> int:
        return 2 if self is Load.FEW_TOKENS else max(self.value * count // top_k, _FEW_TOKENS + 1)


@compute.register
def _mix(moe: MoE, ops: TorchOps, x: Tensor, logits: Tensor, *others: Tensor) -> Tensor:
    vectors = (
        ops.weights.vectors[own] if own else None for own in (moe.routing.choice_bias, moe.routing.expert_scales)
    )
    logits = logits.float()
    shares, chosen = ops.kernels[route](logits.narrow(1, 0, moe.count), moe.routing, *vectors)
    terms = Terms(others[-1].contiguous() if len(others) > moe.gates_shared else None)
    if moe.gates_shared:
        terms = Terms(terms.addend, others[0].contiguous(), logits.narrow(1, moe.count, 1))
    return ops.kernels[mix_experts](x, shares, chosen, ops.weights.experts[moe], terms)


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
    # Rows that pad a batch may hold NaN. Their choices become addresses, so they must be different experts too.
    chosen = kernel(logits.fill_(torch.nan), routing, *vectors)[1]
    found = (chosen.unsqueeze(2) == torch.arange(count, device=chosen.device)).any(1).sum(1).float()
    require_close(found, torch.full_like(found, routing.top_k))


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
    some = slice(None, None, -(-tokens // _COMPARED_TOKENS))
    expected = mix_experts(x[some], shares[some], chosen[some], experts, Terms())
    require_close(tests.run_tuned(kernel, x, shares, chosen, experts, Terms())[some], expected)


def _expert_cases(shapes: Shapes) -> Cases:
    experts = shapes.weights.experts if shapes.weights else {}

    def kind(moe: MoE) -> object:
        return moe.count, kind_of_matrix(experts[moe].up), kind_of_matrix(experts[moe].down)

    for moe in one_of_each(experts, kind):
        for load in Load:
            yield experts[moe], moe.routing.top_k, load.typical_tokens(moe.routing.top_k, moe.count)


@has_triton_kernel("experts", _test_experts, _expert_cases, takes_specs=True)
def mix_experts(x: Tensor, shares: Tensor, chosen: Tensor, experts: ExpertWeights, terms: Terms) -> Tensor:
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
    if terms.shared is not None and terms.shared_logits is not None:
        out += terms.shared * terms.shared_logits.sigmoid()
    return (out if terms.addend is None else out + terms.addend).to(x.dtype)
