"""Descriptions of weights: where they are stored, and which part a rank takes."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Literal, TypeVar

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Linear:
    """A linear layer or an embedding as the checkpoint has it: `NAME.weight`, and perhaps `NAME.bias`."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    # Stored as (inputs, outputs), as GPT-2's layers are.
    transposed: bool = False
    # A filter for each output, with a tap for each input. It is stored as (outputs, 1, inputs).
    depthwise: bool = False

    def whole(self) -> "Piece":
        return Piece(self, range(self.outputs), range(self.inputs), self.bias)

    def runs(self, size: int) -> list["Piece"]:
        """The outputs cut into pieces of `size`, such as heads."""
        inputs = range(self.inputs)
        return [Piece(self, range(start, start + size), inputs, self.bias) for start in range(0, self.outputs, size)]

    def tensors(self) -> dict[str, tuple[int, ...]]:
        first, last = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        shape = (first, 1, last) if self.depthwise else (first, last)
        return {f"{self.name}.weight": shape} | ({f"{self.name}.bias": (self.outputs,)} if self.bias else {})


@dataclass(frozen=True)
class Piece:
    """A rectangle of a stored layer."""

    linear: Linear
    outputs: range
    inputs: range
    adds_bias: bool

    def take_outputs(self, part: range) -> "Piece":
        return Piece(self.linear, self.outputs[part.start : part.stop], self.inputs, self.adds_bias)

    def take_inputs(self, part: range, *, first_rank: bool) -> "Piece":
        """The ranks' products are added up, so only the first adds the bias."""
        return replace(self, inputs=self.inputs[part.start : part.stop], adds_bias=self.adds_bias and first_rank)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Pieces stacked by their outputs, to be multiplied at once. Back ends key their weights by its identity."""

    pieces: tuple[Piece, ...]
    activation: Activation = "identity"
    # The first half of the outputs are gates: they alone are activated, and then multiply the second half.
    gated: bool = False
    softcap: float | None = None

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
    def has_bias(self) -> bool:
        return any(piece.adds_bias for piece in self.pieces)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalization, or layer normalization if `centered`. Every rank has all of it."""

    name: str
    width: int
    epsilon: float
    centered: bool = False
    bias: bool = False
    # Added to the stored weight. Gemma stores the difference from one.
    offset: float = 0.0

    @staticmethod
    def layer(name: str, width: int, epsilon: float) -> "Norm":
        return Norm(name, width, epsilon, centered=True, bias=True)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.name}.{part}": (self.width,) for part in (("weight", "bias") if self.bias else ("weight",))}


Found = TypeVar("Found")


def find_all(kind: type[Found], layer: object) -> list[Found]:
    """Every distinct `kind` inside a layer, in the order of its fields."""
    return list({id(found): found for found in _walk(kind, layer)}.values())


def _walk(kind: type[Found], node: object) -> Iterator[Found]:
    if isinstance(node, kind):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from _walk(kind, item)
    elif is_dataclass(node) and not isinstance(node, Matrix):
        for field in fields(node):
            yield from _walk(kind, getattr(node, field.name))
