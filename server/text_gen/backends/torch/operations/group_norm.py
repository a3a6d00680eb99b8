"""RMS normalization of groups of columns, of which a rank may hold only a part."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.ops import TorchOps, compute
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.layers.group_norm import GroupNorm, Groups, GroupSquares


@compute.register
def _squares(squares: GroupSquares, ops: TorchOps, x: Tensor) -> Tensor:
    return _sum_squares(squares.groups, x)


@compute.register
def _normalize(norm: GroupNorm, ops: TorchOps, x: Tensor, squares: Tensor | None = None) -> Tensor:
    if not norm.groups.width:
        return x.to(ops.weights.dtype)
    return ops.kernels[group_norm](norm, ops.weights.vectors[norm.weight], x, squares, ops.weights.dtype)


def _sum_squares(groups: Groups, x: Tensor) -> Tensor:
    after = groups.count * groups.size - groups.first - groups.width
    return functional.pad(x.float().square(), (groups.first, after)).view(len(x), groups.count, -1).sum(2)


def _test(tests: SelfTests, kernel: Callable[..., Tensor], norm: GroupNorm) -> None:
    x, weight = (tests.values(*shape, dtype=torch.float32) for shape in ((2, norm.groups.width), (norm.weight.size,)))
    arguments = norm, weight, x, _sum_squares(norm.groups, x) + 5 if norm.spans_ranks else None, tests.dtype
    require_close(kernel(*arguments), group_norm(*arguments))


def _cases(shapes: Shapes) -> Cases:
    norms = [own for own in shapes.operations if isinstance(own, GroupNorm) and own.groups.width]
    return [(own,) for own in one_of_each(norms, lambda own: own.groups)]


@has_triton_kernel("group_norm", _test, _cases)
def group_norm(norm: GroupNorm, weight: Tensor, x: Tensor, squares: Tensor | None, dtype: torch.dtype) -> Tensor:
    groups = norm.groups
    scales = ((_sum_squares(groups, x) if squares is None else squares) / groups.size + norm.epsilon).rsqrt()
    own = torch.arange(groups.first, groups.first + groups.width, device=x.device) // groups.size
    return (x * scales.index_select(1, own) * weight.repeat(groups.width // len(weight))).to(dtype)
