"""The lookup of embeddings in a table of any form: its self-test, its cases and its reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from text_gen.backends.torch.matrices import UniformMatrix, kind_of_matrix
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close


def _test(tests: SelfTests, kernel: Callable[..., Tensor], table: UniformMatrix) -> None:
    rows = (len(table) - 1 - 7 * torch.arange(11, device=tests.device.where)) % len(table)
    require_close(kernel(table, rows, tests.dtype), look_up(table, rows, tests.dtype))


def _cases(shapes: Shapes) -> Cases:
    tables = [shapes.weights.linears[table].weight for table in shapes.weights.tables] if shapes.weights else []
    return [(own,) for own in one_of_each(tables, kind_of_matrix) if len(own) and not isinstance(own, Tensor)]


@has_triton_kernel("widening", _test, _cases)
def look_up(table: UniformMatrix, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Only these `rows` are widened."""
    return table.index_select(0, rows).to(dtype)
