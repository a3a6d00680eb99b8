"""Reads a rank's pieces of the weights, one matrix at a time, for a back end to keep in its own form."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.tensors import FLOATS, Tensor, item_bytes, weights_mismatch
from text_gen.layers.decoder import Decoder
from text_gen.layers.quantization import bits_by_matrix
from text_gen.layers.weights import Matrix, Norm, Piece, find_all
from text_gen.options import Quantize

Progress = Callable[[int, int], None]
# The most of a matrix that is moved to a GPU at once.
STRETCH_VALUES = 16 << 20


@dataclass(frozen=True)
class MatrixValues:
    # One for each piece, as (outputs, inputs) with contiguous rows. 16-bit values are given as their bits, since
    # neither torch nor the buffer protocol takes NumPy's bfloat16.
    parts: list[NDArray[Any]]
    dtype: str
    bias: NDArray[np.float32] | None
    # What the back end is to quantize them to.
    bits: int | None = None

    @staticmethod
    def of(parts: list[NDArray[Any]], bias: NDArray[np.float32] | None, bits: int | None = None) -> "MatrixValues":
        raw = [part.view(np.uint16) if part.itemsize == 2 else part for part in parts]
        return MatrixValues(raw, parts[0].dtype.name, bias, bits)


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
        parts = [_read_piece(self._tensors[f"{piece.linear.name}.weight"], piece, dtype) for piece in matrix.pieces]
        bias = np.concatenate([self._bias(piece) for piece in matrix.pieces]) if matrix.has_bias else None
        return MatrixValues.of(parts, bias, self._bits.get(matrix))

    def _bias(self, piece: Piece) -> NDArray[np.float32]:
        if not piece.adds_bias:
            return np.zeros(len(piece.outputs), np.float32)
        return self._vector(f"{piece.linear.name}.bias", piece.outputs)

    def _vector(self, name: str, *part: range) -> NDArray[np.float32]:
        return self._tensors[name].read(*part).astype(np.float32)


def _read_piece(tensor: Tensor, piece: Piece, dtype: str) -> NDArray[Any]:
    def read(outputs: range) -> NDArray[Any]:
        if piece.linear.depthwise:
            return tensor.read(outputs, range(1), piece.inputs)[:, 0]
        return tensor.read(piece.inputs, outputs).T if piece.linear.transposed else tensor.read(outputs, piece.inputs)

    if tensor.dtype == dtype and not piece.linear.transposed:
        part = read(piece.outputs)
        # A `.bin` file may hold a view whose values are out of order.
        return part if part.flags.aligned and part.strides[1] == part.itemsize else part.copy()
    # In stretches, so that only the converted copy is held whole.
    copy, stretch = np.empty((len(piece.outputs), len(piece.inputs)), dtype), 256
    # An overflow shows as non-finite logits, whose message says what to do.
    with np.errstate(over="ignore"):
        for start in range(0, len(copy), stretch):
            copy[start : start + stretch] = read(piece.outputs[start : start + stretch])
    return copy


def _check_tensors(model: Decoder, tensors: Mapping[str, Tensor]) -> None:
    faults = []
    for name, shape in model.tensors().items():
        if name not in tensors:
            faults.append(f"`{name}` is missing")
        elif tensors[name].shape != shape:
            faults.append(f"`{name}` has shape {list(tensors[name].shape)}, not {list(shape)}")
        elif tensors[name].dtype not in FLOATS:
            faults.append(f"`{name}` is of type {tensors[name].dtype}, not one of {', '.join(FLOATS)}")
    if faults:
        raise weights_mismatch(faults)
