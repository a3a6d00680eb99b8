"""The product with a matrix that is held in float32, as a router is: its self-test, its cases and its reference."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close

# Steps with up to this many rows share their tiles, which are tuned at that size. The last stands for any more too.
ROW_COUNTS = (8, 256, 2048)


def _test(tests: SelfTests, kernel: Callable[..., Tensor], weight: Tensor, bias: Tensor | None, rows: int) -> None:
    x = tests.values(rows, weight.shape[1])
    # All as one row, since a row of very few outputs may be near zero by chance.
    require_close(tests.run_tuned(kernel, x, weight, bias).flatten(), exact_matmul(x, weight, bias).flatten())


def _cases(shapes: Shapes) -> Cases:
    linears = shapes.weights.linears if shapes.weights else {}
    exact = [matrix for matrix in linears if matrix.exact and matrix.size]
    for matrix in one_of_each(exact, lambda own: (own.outputs, own.inputs, own.has_bias)):
        yield from ((linears[matrix].weight, linears[matrix].bias, rows) for rows in ROW_COUNTS)


@has_triton_kernel("exact", _test, _cases, takes_specs=True)
def exact_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """All but `x` are float32, and so is the result."""
    return functional.linear(x.float(), weight, bias)
