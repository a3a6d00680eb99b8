"""Gated RMS normalization of groups of columns, of which a rank may hold only a part."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.ops import TorchOps, compute
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.layers.group_norm import GatedNorm, Groups


@compute.register
def _normalize(gated: GatedNorm, ops: TorchOps, x: Tensor, gate: Tensor) -> Tensor:
    norm, squares = gated.norm, None
    if norm.spans_ranks:
        squares = ops.collectives.all_reduce(_sum_squares(norm.groups, x * gate if gated.gates_first else x))
    if not norm.groups.width:
        return gate
    return ops.kernels[gated_norm](gated, ops.weights.vectors[norm.weight], x, gate.contiguous(), squares)


def _sum_squares(groups: Groups, x: Tensor) -> Tensor:
    after = groups.count * groups.size - groups.first - groups.width
    return functional.pad(x.float().square(), (groups.first, after)).view(len(x), groups.count, -1).sum(2)


def _test(tests: SelfTests, kernel: Callable[..., Tensor], gated: GatedNorm) -> None:
    norm = gated.norm
    x, weight = (tests.values(*shape, dtype=torch.float32) for shape in ((2, norm.groups.width), (norm.weight.size,)))
    squares = _sum_squares(norm.groups, x) + 5 if norm.spans_ranks else None
    arguments = gated, weight, x, tests.values(*x.shape), squares
    require_close(kernel(*arguments), gated_norm(*arguments))


def _cases(shapes: Shapes) -> Cases:
    norms = [own for own in shapes.operations if isinstance(own, GatedNorm) and own.norm.groups.width]
    return [(own,) for own in one_of_each(norms, lambda own: (own.norm.groups, own.gates_first))]


@has_triton_kernel("group_norm", _test, _cases)
def gated_norm(gated: GatedNorm, weight: Tensor, x: Tensor, gate: Tensor, squares: Tensor | None) -> Tensor:
    """`x` is float32, and the result has the type of `gate`. `squares` are all ranks' sums, if groups span ranks."""
    groups, x = gated.norm.groups, x * gate if gated.gates_first else x
    scales = ((_sum_squares(groups, x) if squares is None else squares) / groups.size + gated.norm.epsilon).rsqrt()
    own = torch.arange(groups.first, groups.first + groups.width, device=x.device) // groups.size
    normed = x * scales.index_select(1, own) * weight.repeat(groups.width // len(weight))
    return (normed if gated.gates_first else normed * gate).to(gate.dtype)
