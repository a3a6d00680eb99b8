"""The product with FP8 weights: its self-test, the cases that a model needs tested, and its reference."""

from collections.abc import Callable

from torch import Tensor

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel
from text_gen.backends.torch.self_tests import SelfTests, require_close


def _test(tests: SelfTests, kernel: Callable[..., Tensor], weight: Float8, bias: Tensor | None) -> None:
    for rows in (2, 33):
        x = tests.values(rows, weight.inputs)
        require_close(kernel(x, weight, bias), fp8_matmul(x, weight, bias))


def _cases(shapes: Shapes) -> Cases:
    linears, moes = (shapes.weights.linears, shapes.weights.experts) if shapes.weights else ({}, {})
    grouped = {matrix for moe in moes for stack in (moe.up, moe.down) for matrix in stack.matrices}
    return {
        (own.weight.shape, own.weight.form, own.bias is None): (own.weight, own.bias)
        for matrix, own in linears.items()
        if isinstance(own.weight, Float8) and matrix not in grouped and matrix.size
    }.values()


@has_triton_kernel("fp8", _test, _cases, takes_specs=True)
def fp8_matmul(x: Tensor, weight: Float8, bias: Tensor | None) -> Tensor:
    return weight.multiply(x, bias)
