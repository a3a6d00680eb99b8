"""A native model's operations in torch. The tests hold the CPU's kernels to these too.

A fused kernel is one section below: its self-test, the cases that a model needs tested, and its reference.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.adapter_slots import AdapterSlots
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.exact_product import exact_matmul
from text_gen.backends.torch.forward import ForwardContext
from text_gen.backends.torch.lookup import look_up
from text_gen.backends.torch.low_rank import add_low_rank, update_embeddings
from text_gen.backends.torch.matrices import MixedMatrix, kind_of_matrix, multiply
from text_gen.backends.torch.registry import REGISTRY, Cases, Kernels, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.weights import LinearWeights, NormWeights, Weights
from text_gen.layers.latent import HeadLinear
from text_gen.layers.ops import Heads, Operation
from text_gen.layers.rope import Rope
from text_gen.layers.weights import Activation, ClampedSwiglu, Matrix, Norm

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


@dataclass(slots=True)
class Rows:
    """The residual addition is deferred, so that it can be fused into the next norm kernel."""

    first: Tensor
    addend: Tensor | None = None

    @property
    def values(self) -> Tensor:
        if self.addend is not None:
            self.first, self.addend = self.first + self.addend, None
        return self.first


class Adapters(NamedTuple):
    slots: AdapterSlots
    rows: AdapterRows


@dataclass
class TorchOps:
    weights: Weights
    kernels: Kernels
    collectives: Collectives
    # The output head needs none.
    context: ForwardContext | None = None
    # None if no row has one.
    adapters: Adapters | None = None
    defers_additions = True

    def embed(self, table: Matrix, first: int, *, by_position: bool = False) -> Rows:
        assert self.context
        indices = (self.context.inputs.positions if by_position else self.context.inputs.tokens) - first
        own = indices.clamp(0, table.outputs - 1)
        weight = self.weights.linears[table].weight
        assert not isinstance(weight, MixedMatrix), "a table is one piece"
        rows = self.kernels[look_up](weight, own, self.weights.dtype)
        if self.adapters and (updates := self.adapters.slots.tables.get(table)):
            rows = update_embeddings(rows, own, updates, self.adapters.rows)
        return Rows(rows.masked_fill_((own != indices)[:, None], 0))

    def merge_images(self, x: Rows, part: int) -> Rows:
        assert self.context
        images, width = self.context.inputs.images, x.first.shape[1]
        if not images or (part + 1) * width > images.embeddings.shape[1]:
            return x
        merge = torch.index_add if part else torch.index_copy
        return Rows(merge(x.values, 0, images.indices, images.embeddings.narrow(1, part * width, width).to(x.first)))

    def norm(self, x: Rows, norm: Norm) -> Rows:
        x.first, out = self.kernels[add_norm](x.first, x.addend, self.weights.norms[norm])
        x.addend = None
        return Rows(out)

    def linear(self, x: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        own = self.weights.linears[matrix]
        if isinstance(own.weight, Tensor) and matrix.exact:
            out, fused = self.kernels[exact_matmul](x.values, own.weight, own.bias), None
        else:
            # An adapter's term comes between the product and its gate.
            fused = None if self.adapters else _gating(matrix)
            out = self.kernels[matmul](x.values, own, fused)
        out = self.adapt(out, x.values, matrix, own.bias)
        if not matrix.gated:
            out = ACTIVATIONS[matrix.activation](out)
        elif not fused:
            out = self.kernels[gate](out, matrix.activation)
        if matrix.softcap:
            out = matrix.softcap * torch.tanh(out / matrix.softcap)
        return Rows(out, residual.values if residual else None)

    def adapt(self, out: Tensor, x: Tensor, layer: Matrix | HeadLinear, bias: Tensor | None = None) -> Tensor:
        """`out` is the layer's own product with `x`, and may be overwritten."""
        if self.adapters and (updates := self.adapters.slots.products.get(layer)):
            return self.kernels[add_low_rank](out, x, bias, updates, self.adapters.rows)
        return out

    def add(self, a: Rows, b: Rows) -> Rows:
        return Rows(a.values, b.values)

    def scale(self, x: Rows, factor: float) -> Rows:
        return Rows(x.values * factor)

    def multiply(self, a: Rows, b: Rows) -> Rows:
        return Rows(a.values * b.values)

    def apply(self, operation: Operation, *operands: Rows) -> Rows:
        values = [operand.values for operand in operands]
        if not (self.context and operation.cache):
            return Rows(compute(operation, self, *values))

        def by_sequence(context: ForwardContext, *own: Tensor) -> list[Tensor]:
            return [compute(operation, replace(self, context=context), *own)]

        return Rows(self.context.by_sequence(operation, by_sequence, *values))

    def rotation(self, rope: Rope) -> Rows:
        assert self.context
        return Rows(self.context.rotation(rope))

    def attend(self, qkv: Rows, heads: Heads) -> Rows:
        assert self.context
        if not heads.num_heads:
            return qkv
        counts = [heads.num_heads, *[0 if heads.kv_source else heads.num_kv_heads] * 2]
        queries, keys, values = qkv.values.view(len(qkv.values), -1, heads.head_dim).split_with_sizes(counts, dim=1)
        if heads.query_norm:
            queries = self.norm(Rows(queries), heads.query_norm).values
        if heads.key_norm and not heads.kv_source:
            keys = self.norm(Rows(keys), heads.key_norm).values
        if heads.value_norm and not heads.kv_source:
            values = self.norm(Rows(values), heads.value_norm).values
        if heads.query_scaling:
            beta, period = heads.query_scaling
            factors = 1 + beta * (self.context.inputs.positions // period).float().log1p()
            queries = (queries * factors[:, None, None]).to(queries.dtype)
        sinks = self.weights.vectors[heads.sinks] if heads.sinks else None
        return Rows(self.context.attend(heads, queries, keys, values, sinks).flatten(1))

    def all_reduce(self, x: Rows) -> Rows:
        return x if self.collectives.rank.count == 1 else Rows(self.collectives.all_reduce(x.values))

    def all_gather(self, x: Rows, widths: tuple[int, ...]) -> Rows:
        return Rows(self.collectives.all_gather(x.values, widths))


@singledispatch
def compute(operation: Operation, ops: TorchOps, *operands: Tensor) -> Tensor:
    """The modules of `operations/` register each kind."""
    raise NotImplementedError(f"{type(operation).__name__} has no implementation in torch")


def _test_norm(tests: SelfTests, kernel: Callable[..., tuple[Tensor, Tensor]], norm: NormWeights) -> None:
    width = len(norm.weight)
    x = tests.values(2, width)
    for rows, addend in ((x, None), (x, tests.values(2, width)), (tests.values(2, 3, width)[:, 1:], None)):
        for pair in zip(kernel(rows, addend, norm), add_norm(rows, addend, norm), strict=True):
            require_close(*pair)


def _norm_cases(shapes: Shapes) -> Cases:
    norms = shapes.weights.norms if shapes.weights else {}
    return [(norms[norm],) for norm in one_of_each(norms, lambda norm: (norm.width, norm.centered, norm.bias))]


@has_triton_kernel("rowwise", _test_norm, _norm_cases)
def add_norm(x: Tensor, addend: Tensor | None, norm: NormWeights) -> tuple[Tensor, Tensor]:
    """The sum, and its norm. `x` may have a row for each head of each token."""
    total = x if addend is None else x + addend
    normalize = functional.layer_norm if norm.centered else functional.rms_norm
    out = normalize(total.float(), [x.shape[-1]], norm.weight, eps=norm.epsilon)
    return total, (out if norm.bias is None else out + norm.bias).to(x.dtype)


def _test_gate(tests: SelfTests, kernel: Callable[..., Tensor], width: int, activation: Activation) -> None:
    x = 3 * tests.values(2, 2 * width)
    require_close(kernel(x, activation), gate(x, activation))


def _gate_cases(shapes: Shapes) -> Cases:
    matrices = shapes.weights.linears if shapes.weights else {}
    return dict.fromkeys((own.outputs // 2, own.activation) for own in matrices if own.gated and own.outputs)


@has_triton_kernel("rowwise", _test_gate, _gate_cases)
def gate(x: Tensor, activation: Activation) -> Tensor:
    gates, values = x.tensor_split(2, dim=-1)
    if isinstance(activation, ClampedSwiglu):
        gates, values = (
            gates.float().clamp(max=activation.limit),
            values.float().clamp(-activation.limit, activation.limit),
        )
        return ((values + 1) * gates * torch.sigmoid(activation.alpha * gates)).to(x.dtype)
    return ACTIVATIONS[activation](gates) * values


# Products are tuned for up to each of these counts of rows. With more, cuBLAS does them.
TUNED_ROWS = (16, 32, 64, 128, 256, 512)


def _test_matmul(
    tests: SelfTests, kernel: Callable[..., Tensor], own: LinearWeights, gating: Activation | None
) -> None:
    # On a CPU, Triton's interpreter has nothing to compile or tune, and is slow.
    counts = (2, 33) if tests.device.where.type == "cpu" else (*TUNED_ROWS, TUNED_ROWS[-1] + 1)
    # The reference takes only some of the rows, since those of an output head are long.
    x, stride = tests.values(counts[-1], own.weight.shape[1]), 7
    expected = matmul(x[::stride], own, gating)
    for rows in counts:
        actual = tests.run_tuned(kernel, x[:rows], own, gating)[::stride]
        require_close(actual, expected[: len(actual)])


def _matmul_cases(shapes: Shapes) -> Cases:
    if not (weights := shapes.weights):
        return []
    unmultiplied = {matrix for moe in weights.experts for stack in (moe.up, moe.down) for matrix in stack.matrices}
    unmultiplied |= {matrix for heads in weights.head_stacks for matrix in heads.matrices}
    # A table that is not also the output head is only looked up.
    unmultiplied |= set(weights.tables) - set(weights.output_heads)
    alone = (own for own in weights.linears if own.size and own not in unmultiplied and not own.exact)
    return _one_of_each_product((weights.linears[own], _gating(own)) for own in alone)


def cases_for_adapters(shapes: Shapes) -> dict[Callable[..., Any], Cases]:
    """By kernel, what only a step with adapters asks of it. Its gated products leave their gates to `gate`."""
    assert shapes.weights and shapes.adapters
    gated = (own for own in shapes.adapters.products if isinstance(own, Matrix) and own.gated and not own.exact)
    ungated = _one_of_each_product((shapes.weights.linears[own], None) for own in gated)
    return {add_low_rank: REGISTRY[add_low_rank].cases(shapes), matmul: ungated}


def _one_of_each_product(cases: Iterable[tuple[LinearWeights, Activation | None]]) -> Cases:
    return one_of_each(cases, lambda case: (kind_of_matrix(case[0].weight), case[0].bias is None, case[1]))


def _gating(matrix: Matrix) -> Activation | None:
    return matrix.activation if matrix.gated else None


@has_triton_kernel("matmul", _test_matmul, _matmul_cases, takes_specs=True)
def matmul(x: Tensor, own: LinearWeights, gating: Activation | None) -> Tensor:
    """With a `gating`, it also does what `gate` does."""
    out = multiply(x, own.weight, own.bias)
    return gate(out, gating) if gating else out
