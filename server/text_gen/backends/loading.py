"""Reads a rank's pieces of the weights, one matrix at a time, for a back end to keep in its own form."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.head_norms import balancing_factors
from text_gen.checkpoint.tensors import FLOATS, Tensor, item_bytes, weights_mismatch
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import Floats, Fp8, Fp8Rows, Mixed
from text_gen.layers.groupwise import Groupwise, GroupwiseRows
from text_gen.layers.latent import HeadMatrix
from text_gen.layers.ops import Heads
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Linear, Matrix, Norm, Piece, find_all, linears

Progress = Callable[[int, int], None]
# The most of a matrix that is moved to a GPU at once.
STRETCH_VALUES = 16 << 20


@dataclass(frozen=True)
class MatrixValues:
    """A matrix in floats, which the back end rounds if the matrix has another form."""

    # One for each piece, as (outputs, inputs) with contiguous rows. 16-bit values are given as their bits, since
    # neither torch nor the buffer protocol takes NumPy's bfloat16.
    parts: list[NDArray[Any]]
    dtype: str
    bias: NDArray[np.float32] | None

    @staticmethod
    def of(parts: list[NDArray[Any]], bias: NDArray[np.float32] | None) -> "MatrixValues":
        raw = [part.view(np.uint16) if part.itemsize == 2 else part for part in parts]
        return MatrixValues(raw, parts[0].dtype.name, bias)


@dataclass(frozen=True)
class Fp8Values:
    parts: list[Fp8Rows]
    bias: NDArray[np.float32] | None


@dataclass(frozen=True)
class GroupwiseValues:
    parts: list[GroupwiseRows]
    bias: NDArray[np.float32] | None


@dataclass(frozen=True)
class MixedValues:
    # Those of `Matrix.parts`.
    parts: list["LoadedValues"]
    bias: NDArray[np.float32] | None


LoadedValues = MatrixValues | GroupwiseValues | Fp8Values | MixedValues


@dataclass(frozen=True)
class NormValues:
    weight: NDArray[np.float32]
    bias: NDArray[np.float32] | None
    epsilon: float
    centered: bool


class Loader:
    def __init__(self, model: Decoder, tensors: Mapping[str, Tensor], progress: Progress = lambda *_: None) -> None:
        check_tensors(model, tensors)
        self._model = model
        self._tensors = tensors
        self._progress = progress

    @property
    def stored_dtype(self) -> str:
        """The type that most matrices are stored in. Quantized ones say nothing of the model's own type."""
        matrices = find_all(Matrix, self._model)
        matrices = [matrix for matrix in matrices if _in_floats(matrix)] or matrices
        return Counter(map(self._dtype_of, matrices)).most_common(1)[0][0]

    def matrices(self, dtype: str | None = None) -> Iterator[tuple[Matrix, LoadedValues]]:
        """In the given type, else as stored."""
        matrices = [(matrix, dtype or self._dtype_of(matrix)) for matrix in find_all(Matrix, self._model)]
        done, total = 0, sum(matrix.nbytes(item_bytes(target)) for matrix, target in matrices)
        for matrix, target in matrices:
            yield matrix, self._read_matrix(matrix, target)
            done += matrix.nbytes(item_bytes(target))
            self._progress(done, total)

    def norms(self) -> Iterator[tuple[Norm, NormValues]]:
        factors = balancing_factors(find_all(Heads, self._model), self._norm_weight)
        for norm in find_all(Norm, self._model):
            factor = factors.get(norm, np.float32(1))
            bias = self._vector(f"{norm.name}.bias") * factor if norm.bias else None
            yield norm, NormValues(self._norm_weight(norm) * factor, bias, norm.epsilon, norm.centered)

    def vectors(self) -> Iterator[tuple[Vector, NDArray[np.float32]]]:
        for vector in find_all(Vector, self._model):
            values = self._vector(vector.name).reshape(-1)
            yield vector, values if vector.indices is None else values[list(vector.indices)]

    def _norm_weight(self, norm: Norm) -> NDArray[np.float32]:
        weight = self._vector(f"{norm.name}.weight") if norm.name else np.ones(norm.width, np.float32)
        return weight + np.float32(norm.offset)

    def _dtype_of(self, matrix: Matrix) -> str:
        """The type of its floats, which for a quantized matrix are the scales."""
        if matrix.form != matrix.stored_form:
            # Quantized values times their scales are exact only in this.
            return "float32"
        names = (name for linear in _in_floats(matrix) or linears(matrix) for name in linear.weight.tensors(linear))
        dtypes = {self._tensors[name].dtype for name in names} & FLOATS.keys()
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def _read_matrix(self, matrix: Matrix, dtype: str) -> LoadedValues:
        bias = np.concatenate([self._bias(piece) for piece in matrix.pieces]) if matrix.has_bias else None
        if isinstance(matrix.form, Mixed):
            return MixedValues([self._read_matrix(part, dtype) for part in matrix.parts], bias)
        if matrix.form != matrix.stored_form:
            dtype = "float32"
        pieces = _joined(matrix.pieces) if isinstance(matrix.form, Groupwise) and not matrix.gated else matrix.pieces
        stored = [piece.linear.weight.read(piece, self._tensors, dtype) for piece in pieces]
        if isinstance(matrix.form, Fp8):
            return Fp8Values([part for part in stored if isinstance(part, Fp8Rows)], bias)
        if isinstance(stored[0], GroupwiseRows) and not isinstance(matrix.form, Floats):
            return GroupwiseValues([part for part in stored if isinstance(part, GroupwiseRows)], bias)
        parts = [part.widened() if isinstance(part, Fp8Rows | GroupwiseRows) else part for part in stored]
        if isinstance(matrix, HeadMatrix):
            parts = [matrix.arrange(parts[0], dtype)]
        return MatrixValues.of(parts, bias)

    def _bias(self, piece: Piece) -> NDArray[np.float32]:
        if not piece.adds_bias:
            return np.zeros(len(piece.outputs), np.float32)
        return self._vector(f"{piece.linear.name}.bias", piece.outputs)

    def _vector(self, name: str, *part: range) -> NDArray[np.float32]:
        return self._tensors[name].read(*part).astype(np.float32)


def _in_floats(matrix: Matrix) -> list[Linear]:
    return [linear for linear in linears(matrix) if not isinstance(linear.weight.form, Fp8 | Groupwise)]


def _joined(pieces: tuple[Piece, ...]) -> tuple[Piece, ...]:
    """Neighbours in a stored layer are read as one, since a read for each head would take longer than its bytes do."""
    joined = [pieces[0]]
    for piece in pieces[1:]:
        last = joined[-1]
        if (last.linear.name, last.inputs, last.outputs.stop) == (piece.linear.name, piece.inputs, piece.outputs.start):
            joined[-1] = replace(last, outputs=range(last.outputs.start, piece.outputs.stop))
        else:
            joined.append(piece)
    return tuple(joined)


def check_tensors(model: Decoder, tensors: Mapping[str, Tensor]) -> None:
    faults, dtypes = [], model.dtypes()
    for name, shape in model.tensors().items():
        if name not in tensors:
            faults.append(f"`{name}` is missing")
        elif tensors[name].shape != shape:
            faults.append(f"`{name}` has shape {list(tensors[name].shape)}, not {list(shape)}")
        elif tensors[name].dtype not in dtypes[name]:
            faults.append(f"`{name}` is of type {tensors[name].dtype}, not one of {', '.join(dtypes[name])}")
    if faults:
        raise weights_mismatch(faults)
