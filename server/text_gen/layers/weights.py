"""Descriptions of weights: where they are stored, and which part a rank takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.layers.forms import Floats, Form, Fp8, Mixed, Values
from text_gen.layers.groupwise import Groupwise
from text_gen.layers.split import Granularity


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's `(value + 1) * gate * sigmoid(alpha * gate)`, with the gate below `limit` and the value within it."""

    alpha: float
    limit: float


# "relu2" is the square of ReLU. `ClampedSwiglu` is only for a gated matrix.
ActivationName = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]
Activation = ActivationName | ClampedSwiglu


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    # Any of these will do.
    dtypes: tuple[str, ...] = tuple(FLOATS)


class Weight(Protocol):
    """How a layer's weight is stored, and what it becomes in memory. `formats/` has the quantized kinds."""

    @property
    def form(self) -> Form: ...

    @property
    def granularity(self) -> Granularity: ...

    def tensors(self, linear: "Linear") -> dict[str, TensorSpec]: ...

    def read(self, piece: "Piece", tensors: Mapping[str, Tensor], dtype: str) -> Values:
        """Reads only that piece, in `piece.form`, and loses nothing. Floats are converted to `dtype`."""


class MixedRows(ABC):
    """A `Weight` whose form differs from row to row. No piece has rows of two forms."""

    @abstractmethod
    def form_of(self, rows: range) -> Form: ...


@dataclass(frozen=True)
class Dense:
    """Stored as floats, in `NAME.weight`. In any other `form`, each rank rounds its own piece as it loads."""

    form: Form = Floats()  # noqa: RUF009
    granularity = Granularity()

    def tensors(self, linear: "Linear") -> dict[str, TensorSpec]:
        first, last = (linear.inputs, linear.outputs) if linear.transposed else (linear.outputs, linear.inputs)
        return {f"{linear.name}.weight": TensorSpec((first, 1, last) if linear.depthwise else (first, last))}

    def read(self, piece: "Piece", tensors: Mapping[str, Tensor], dtype: str) -> NDArray[Any]:
        tensor, transposed = tensors[f"{piece.linear.name}.weight"], piece.linear.transposed

        def read_rows(rows: range) -> NDArray[Any]:
            if piece.linear.depthwise:
                return tensor.read(rows, range(1), piece.inputs)[:, 0]
            return tensor.read(piece.inputs, rows).T if transposed else tensor.read(rows, piece.inputs)

        if tensor.dtype == dtype and not transposed:
            part = read_rows(piece.outputs)
            # Stacked experts may be transposed, and a `.bin` file may hold a view whose values are out of order.
            return part if part.flags.aligned and part.strides[1] == part.itemsize else _in_order(part)
        # In stretches, so that only the converted copy is held whole.
        copy, stretch = np.empty((len(piece.outputs), len(piece.inputs)), dtype), 256
        # An overflow shows as non-finite logits, whose message says what to do.
        with np.errstate(over="ignore"):
            for start in range(0, len(copy), stretch):
                copy[start : start + stretch] = read_rows(piece.outputs[start : start + stretch])
        return copy


def _in_order(values: NDArray[Any]) -> NDArray[Any]:
    """A copy with contiguous rows. Taking a few columns at a time stays in the cache, and is five times as quick."""
    bits, stretch = values.view(f"u{values.itemsize}"), 256
    copy = np.empty(bits.shape, bits.dtype)
    for start in range(0, bits.shape[1], stretch):
        copy[:, start : start + stretch] = bits[:, start : start + stretch]
    return copy.view(values.dtype)


@dataclass(frozen=True)
class Linear:
    """A linear layer or an embedding as the checkpoint has it: its weight, and perhaps `NAME.bias`."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    # Stored as (inputs, outputs), as GPT-2's layers are.
    transposed: bool = False
    # A filter for each output, with a tap for each input. It is stored as (outputs, 1, inputs).
    depthwise: bool = False
    # Families leave this out, and `models.describe` fills it in.
    weight: Weight = Dense()

    def whole(self) -> "Piece":
        return Piece(self, range(self.outputs), range(self.inputs), self.bias)

    def runs(self, size: int) -> list["Piece"]:
        """The outputs cut into pieces of `size`, such as heads."""
        inputs = range(self.inputs)
        return [Piece(self, range(start, start + size), inputs, self.bias) for start in range(0, self.outputs, size)]

    def tensors(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: spec.shape for name, spec in self.weight.tensors(self).items()}
        return shapes | ({f"{self.name}.bias": (self.outputs,)} if self.bias else {})


@dataclass(frozen=True)
class Piece:
    """A rectangle of a stored layer."""

    linear: Linear
    outputs: range
    inputs: range
    adds_bias: bool
    # Whether it is the one of the ranks' terms that would add a bias, if the layer had one.
    is_first_term: bool = True

    @property
    def form(self) -> Form:
        weight = self.linear.weight
        form = weight.form_of(self.outputs) if isinstance(weight, MixedRows) else weight.form
        return form.starting_at(self.inputs.start) if isinstance(form, Groupwise) and self.inputs else form

    def take_outputs(self, part: range) -> "Piece":
        return Piece(self.linear, self.outputs[part.start : part.stop], self.inputs, self.adds_bias, self.is_first_term)

    def take_inputs(self, part: range, *, first_rank: bool) -> "Piece":
        """The ranks' products are added up, so only the first adds the bias."""
        inputs, is_first = self.inputs[part.start : part.stop], self.is_first_term and first_rank
        return Piece(self.linear, self.outputs, inputs, self.adds_bias and is_first, is_first)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Pieces stacked by their outputs, to be multiplied at once. Back ends key their weights by its identity."""

    pieces: tuple[Piece, ...]
    activation: Activation = "identity"
    # The first half of the outputs are gates: they alone are activated, and then multiply the second half.
    gated: bool = False
    softcap: float | None = None
    # Multiplied in float32 whatever the model's type, as a router is: a rounding there would choose other experts.
    exact: bool = False

    @property
    def inputs(self) -> int:
        return len(self.pieces[0].inputs)

    @property
    def outputs(self) -> int:
        return sum(len(piece.outputs) for piece in self.pieces)

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def form(self) -> Form:
        form = self.stored_form
        if self.exact and isinstance(form, Fp8 | Groupwise | Mixed):
            return Floats()
        if not isinstance(form, Fp8):
            return form
        return form if self._keeps_blocks(form.block_outputs) else replace(form, block_outputs=1)

    @property
    def stored_form(self) -> Form:
        if len(self.parts) > 1:
            return Mixed(tuple((part.form, part.outputs) for part in self.parts))
        return self.pieces[0].form

    @cached_property
    def parts(self) -> tuple["Matrix", ...]:
        """Itself if its pieces have one form. Otherwise a matrix for each run of them, with no bias or activation."""

        def kind(piece: Piece) -> tuple[Form, str | None]:
            # Each layer scatters its blocks in its own way.
            is_scattered = isinstance(piece.form, Groupwise) and piece.form.scattered_blocks
            return piece.form, piece.linear.name if is_scattered else None

        runs = [tuple(run) for _, run in groupby(self.pieces, kind)]
        if len(runs) == 1:
            return (self,)
        return tuple(Matrix(tuple(replace(piece, adds_bias=False) for piece in run)) for run in runs)

    def _keeps_blocks(self, size: int) -> bool:
        """Whether it is made of whole blocks of this many rows, each of which is a block of a stored layer."""
        row, end = 0, None
        for piece in self.pieces:
            if end != (piece.linear.name, piece.outputs.start) and (row % size or piece.outputs.start % size):
                return False
            row, end = row + len(piece.outputs), (piece.linear.name, piece.outputs.stop)
        return row % size == 0

    def nbytes(self, float_bytes: int) -> int:
        return self.form.nbytes(self.outputs, self.inputs, float_bytes)

    @property
    def has_bias(self) -> bool:
        return any(piece.adds_bias for piece in self.pieces)


@dataclass(frozen=True, eq=False)
class Stack:
    """A matrix for each expert, alike but for the number in their layers' names.

    A model may have 50,000 of these matrices, so only the first is described until the others are asked for.
    """

    # Its layers are called `NAME.0.PART`.
    first: Matrix
    count: int
    # By the name of the layer, for the experts that are not stored as the first is.
    other_weights: Mapping[str, Weight] = field(default_factory=dict)

    def names(self, linear: Linear) -> list[str]:
        """Those of a layer of the first matrix in all experts."""
        before, _, after = linear.name.rpartition(".0.")
        return [f"{before}.{index}.{after}" for index in range(self.count)]

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        def copies(piece: Piece) -> Iterator[Piece]:
            for name in self.names(piece.linear)[1:]:
                linear = replace(piece.linear, name=name, weight=self.other_weights.get(name, piece.linear.weight))
                yield Piece(linear, piece.outputs, piece.inputs, piece.adds_bias, piece.is_first_term)

        others = zip(*map(copies, self.first.pieces), strict=True)
        return self.first, *(replace(self.first, pieces=pieces) for pieces in others)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalization, or layer normalization if `centered`. Every rank has all of it."""

    # None if it has no weight.
    name: str | None
    width: int
    epsilon: float
    centered: bool = False
    bias: bool = False
    # Added to the stored weight. Gemma stores the difference from one.
    offset: float = 0.0

    @staticmethod
    def layer(name: str, width: int, epsilon: float) -> "Norm":
        return Norm(name, width, epsilon, centered=True, bias=True)

    @staticmethod
    def weightless(width: int, epsilon: float) -> "Norm":
        return Norm(None, width, epsilon)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.bias else ("weight",)
        return {f"{self.name}.{part}": (self.width,) for part in parts} if self.name else {}


Found = TypeVar("Found")
Root = TypeVar("Root")


def find_all(kind: type[Found], layer: object) -> list[Found]:
    """Every distinct `kind` inside a layer, in the order of its fields."""
    return list({id(found): found for found in _walk(kind, layer)}.values())


def count_matrices(layer: object) -> dict[Matrix, int]:
    """Quicker than `find_all`, since the first matrix of a stack stands for all, with their number."""
    counts = dict.fromkeys(_walk(Matrix, layer, whole_stacks=False), 1)
    for stack in find_all(Stack, layer):
        counts |= dict.fromkeys(stack.matrices, 1) if stack.other_weights else {stack.first: stack.count}
    return counts


def linears(layer: object) -> list[Linear]:
    return list(
        {piece.linear.name: piece.linear for matrix in find_all(Matrix, layer) for piece in matrix.pieces}.values()
    )


def replace_all(kind: type[Found], layer: Root, change: Callable[[Found], Found]) -> Root:
    """A copy of the layer with every `kind` changed. What was shared, such as a tied matrix, stays shared."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = change(node) if isinstance(node, kind) else rebuild(node)
        return done[id(node)]

    def rebuild(node: Any) -> Any:
        if isinstance(node, tuple):
            return tuple(map(visit, node)) if any(visit(item) is not item for item in node) else node
        old = {own.name: getattr(node, own.name) for own in fields(node)} if is_dataclass(node) else {}
        new = {name: visit(value) for name, value in old.items() if visit(value) is not value}
        return replace(node, **new) if new else node

    return cast(Root, visit(layer))


def _walk(kind: type[Found], node: object, whole_stacks: bool = True) -> Iterator[Found]:
    if isinstance(node, kind):
        yield node
    elif isinstance(node, Stack) and whole_stacks and issubclass(Matrix, kind):
        yield from cast(tuple[Found, ...], node.matrices)
    elif isinstance(node, tuple):
        for item in node:
            yield from _walk(kind, item, whole_stacks)
    elif is_dataclass(node) and not isinstance(node, Matrix):
        for own in fields(node):
            yield from _walk(kind, getattr(node, own.name), whole_stacks)
