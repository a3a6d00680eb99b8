"""Reads a rank's pieces of the weights, one matrix at a time, for a back end to keep in its own form."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.tensors import STORAGE, Tensor, convert, item_bytes, weights_mismatch
from text_gen.layers.decoder import Decoder
from text_gen.layers.quantization import bits_by_matrix
from text_gen.layers.weights import Matrix, Norm, Piece, find_all
from text_gen.options import Quantize

Progress = Callable[[int, int], None]
# The most of a matrix that is copied out of its file at once, on the way to a GPU.
STRETCH_VALUES = 16 << 20


@dataclass(frozen=True)
class MatrixValues:
    # One for each piece, as (outputs, inputs) with contiguous rows.
    parts: list[NDArray[Any]]
    dtype: str
    bias: NDArray[np.float32] | None
    # What the back end is to quantize them to.
    bits: int | None = None


@dataclass(frozen=True)
class NormValues:
    weight: NDArray[np.float32]
    bias: NDArray[np.float32] | None
    epsilon: float
    centered: bool


class Loader:
    def __init__(
        self,
        model: Decoder,
        tensors: Mapping[str, Tensor],
        progress: Progress = lambda *_: None,
        quantize: Quantize | None = None,
    ) -> None:
        _check_tensors(model, tensors)
        self._model = model
        self._tensors = tensors
        self._progress = progress
        self._bits = bits_by_matrix(model, quantize)
        self.quantize = quantize

    @property
    def stored_dtype(self) -> str:
        """The type that most matrices are stored in."""
        return Counter(map(self._dtype_of, find_all(Matrix, self._model))).most_common(1)[0][0]

    def matrices(self, dtype: str | None = None) -> Iterator[tuple[Matrix, MatrixValues]]:
        """In the given type, else as stored."""
        matrices = [(matrix, dtype or self._dtype_of(matrix)) for matrix in find_all(Matrix, self._model)]
        done, total = 0, sum(matrix.size * item_bytes(target) for matrix, target in matrices)
        for matrix, target in matrices:
            yield matrix, self._read_matrix(matrix, target)
            done += matrix.size * item_bytes(target)
            self._progress(done, total)

    def norms(self) -> Iterator[tuple[Norm, NormValues]]:
        for norm in find_all(Norm, self._model):
            bias = self._vector(f"{norm.name}.bias") if norm.bias else None
            weight = self._vector(f"{norm.name}.weight") + np.float32(norm.offset)
            yield norm, NormValues(weight, bias, norm.epsilon, norm.centered)

    def _dtype_of(self, matrix: Matrix) -> str:
        dtypes = {self._tensors[f"{piece.linear.name}.weight"].dtype for piece in matrix.pieces}
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def _read_matrix(self, matrix: Matrix, dtype: str) -> MatrixValues:
        stored = {piece.linear: self._tensors[f"{piece.linear.name}.weight"] for piece in matrix.pieces}
        views = {linear: tensor.view().T if linear.transposed else tensor.view() for linear, tensor in stored.items()}
        parts = [_cut(views[piece.linear], piece, stored[piece.linear].dtype, dtype) for piece in matrix.pieces]
        if not matrix.has_bias:
            return MatrixValues(parts, dtype, None, self._bits.get(matrix))
        biases = {linear: self._vector(f"{linear.name}.bias") for linear in stored if linear.bias}
        bias = [
            biases[piece.linear][piece.outputs] if piece.adds_bias else np.zeros(len(piece.outputs), np.float32)
            for piece in matrix.pieces
        ]
        return MatrixValues(parts, dtype, np.concatenate(bias), self._bits.get(matrix))

    def _vector(self, name: str) -> NDArray[np.float32]:
        tensor = self._tensors[name]
        return np.array(convert(tensor.view(), tensor.dtype, "float32"))


def _cut(view: NDArray[Any], piece: Piece, source: str, target: str) -> NDArray[Any]:
    part = view[piece.outputs.start : piece.outputs.stop, piece.inputs.start : piece.inputs.stop]
    if source == target and part.flags.aligned and part.strides[1] == part.itemsize:
        return part
    # In stretches, so that the temporaries of a conversion stay small.
    copy, stretch = np.empty(part.shape, STORAGE[target]), 256
    for start in range(0, len(part), stretch):
        copy[start : start + stretch] = convert(part[start : start + stretch], source, target)
    return copy


def _check_tensors(model: Decoder, tensors: Mapping[str, Tensor]) -> None:
    faults = []
    for name, shape in model.tensors().items():
        if name not in tensors:
            faults.append(f"`{name}` is missing")
        elif tensors[name].shape != shape:
            faults.append(f"`{name}` has shape {list(tensors[name].shape)}, not {list(shape)}")
        elif tensors[name].dtype not in STORAGE:
            faults.append(f"`{name}` is of type {tensors[name].dtype}, not one of {', '.join(STORAGE)}")
    if faults:
        raise weights_mismatch(faults)
