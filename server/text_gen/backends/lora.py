"""Cuts an adapter to a rank's matrices, which may be fused, reordered and split. So no family has code for adapters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.decoder import Decoder
from text_gen.layers.latent import HeadMatrix
from text_gen.layers.lora import Adaptable, Adapter, LoraLayer
from text_gen.layers.weights import Linear, Matrix, Piece

Floats = NDArray[np.float32]

# DoRA reads this many of the model's weights at a time.
_STRETCH_VALUES = 1 << 20


class LowRank(NamedTuple):
    """`b @ a` is added to a matrix's rows from `first` on. Both are contiguous, and their rank is at least 1."""

    first: int
    # `(rank, matrix.inputs)` and `(rows, rank)`.
    a: Floats
    b: Floats


@dataclass(frozen=True)
class MatrixUpdate:
    """Before its activation, a product is `scales * (W @ x) + b @ a @ x + bias` and the matrix's own bias.

    Row `i` of an embedding is `scales * W[i] + b[i] @ a`.
    """

    # In the order of their rows, which do not overlap. There is one for each stored layer, as for Q, K and V.
    terms: tuple[LowRank, ...]
    # Both have a value for each of `matrix.outputs`, but an embedding's scales have one for each of `matrix.inputs`.
    scales: Floats | None = None
    bias: Floats | None = None


@dataclass(frozen=True)
class AdapterWeights:
    """One rank's part of an adapter. It has only the matrices that change."""

    linears: dict[Matrix, MatrixUpdate]
    embeddings: dict[Matrix, MatrixUpdate]


def slice_adapter(adapter: Adapter, model: Decoder, tensors: Mapping[str, Tensor]) -> AdapterWeights:
    """`model` is this rank's part. Its `tensors` are read only for DoRA and for biases that are replaced."""
    adaptable, linears, embeddings = Adaptable.of(model), {}, {}
    for matrix in adaptable.linears:
        if matrix.outputs and any(piece.linear.name in adapter.linears for piece in matrix.pieces):
            is_transposed = isinstance(matrix, HeadMatrix) and matrix.transposed
            linears[matrix] = (_of_transposed if is_transposed else _of_linear)(matrix, adapter.linears, tensors)
    for table in adaptable.embeddings:
        (piece,) = table.pieces
        if table.size and (layer := adapter.embeddings.get(piece.linear.name)):
            embeddings[table] = _of_embedding(piece, layer, tensors)
    return AdapterWeights(linears, embeddings)


def _of_linear(matrix: Matrix, layers: Mapping[str, LoraLayer], tensors: Mapping[str, Tensor]) -> MatrixUpdate:
    terms, scales, bias = [], np.ones(matrix.outputs, np.float32), np.zeros(matrix.outputs, np.float32)
    end = 0
    for name, run in groupby(matrix.pieces, lambda piece: piece.linear.name):
        pieces = list(run)
        rows = np.concatenate([np.arange(piece.outputs.start, piece.outputs.stop) for piece in pieces])
        own, end = slice(end, end + len(rows)), end + len(rows)
        if (layer := layers.get(name)) is None or not len(rows):
            continue
        if layer.magnitude is not None:
            scales[own] = layer.magnitude[rows] / np.concatenate([_row_norms(one, layer, tensors) for one in pieces])
        if len(layer.a) and matrix.inputs:
            a = np.ascontiguousarray(layer.a[:, _slice(pieces[0].inputs)])
            terms.append(LowRank(own.start, a, np.ascontiguousarray(layer.b[rows] * scales[own, None])))
        if pieces[0].is_first_term:
            if layer.lora_bias is not None:
                bias[own] += layer.lora_bias[rows] * scales[own]
            if layer.bias is not None:
                bias[own] += layer.bias[rows] - _stored_bias(pieces[0].linear, tensors)[rows]
    return MatrixUpdate(tuple(terms), scales if (scales != 1).any() else None, bias if bias.any() else None)


def _of_transposed(matrix: Matrix, layers: Mapping[str, LoraLayer], tensors: Mapping[str, Tensor]) -> MatrixUpdate:
    """Latent attention applies a head's keys to its queries. A bias would be in all keys, and cancel in the softmax."""
    (piece,) = matrix.pieces
    layer = layers[piece.linear.name]
    a, b = layer.b[_slice(piece.outputs)].T, layer.a.T
    if layer.magnitude is not None:
        # The scales would fall on the inputs, so the whole change becomes one term of full rank.
        scales = layer.magnitude[_slice(piece.outputs)] / _row_norms(piece, layer, tensors)
        a, b = np.eye(matrix.inputs, dtype=np.float32), _product(b, a) * scales + _read(piece, tensors).T * (scales - 1)
    return MatrixUpdate((LowRank(0, np.ascontiguousarray(a), np.ascontiguousarray(b)),) if len(a) else ())


def _of_embedding(piece: Piece, layer: LoraLayer, tensors: Mapping[str, Tensor]) -> MatrixUpdate:
    a, scales = layer.a[:, _slice(piece.inputs)], None
    if layer.magnitude is not None:
        stretches = _updated(replace(piece, outputs=range(piece.linear.outputs)), layer, tensors)
        squares = np.sum([np.square(rows).sum(0, np.float64) for rows in stretches], 0)
        scales = (layer.magnitude[_slice(piece.inputs)] / np.sqrt(squares)).astype(np.float32)
        a = a * scales
    term = LowRank(0, np.ascontiguousarray(a), np.ascontiguousarray(layer.b[_slice(piece.outputs)]))
    return MatrixUpdate((term,) if len(a) else (), scales)


def _row_norms(piece: Piece, layer: LoraLayer, tensors: Mapping[str, Tensor]) -> Floats:
    """Over all inputs of the updated layer, also where this rank has only some."""
    stretches = _updated(replace(piece, inputs=range(piece.linear.inputs)), layer, tensors)
    return np.concatenate([np.empty(0, np.float32), *(np.linalg.norm(rows, axis=1) for rows in stretches)])


def _updated(piece: Piece, layer: LoraLayer, tensors: Mapping[str, Tensor]) -> Iterator[Floats]:
    """`W + b @ a`, some rows at a time."""
    granularity = piece.linear.weight.granularity.outputs
    step = max(_STRETCH_VALUES // len(piece.inputs) // granularity, 1) * granularity
    for start in range(0, len(piece.outputs), step):
        part = piece.take_outputs(range(start, start + step))
        yield _read(part, tensors) + _product(layer.b[_slice(part.outputs)], layer.a[:, _slice(part.inputs)])


def _read(piece: Piece, tensors: Mapping[str, Tensor]) -> Floats:
    values = piece.linear.weight.read(piece, tensors, "float32")
    return values if isinstance(values, np.ndarray) else values.widened()


def _product(b: Floats, a: Floats) -> Floats:
    """Not by BLAS, whose threads would take the cores from the steps that go on meanwhile."""
    product: Floats = np.einsum("ij,jk->ik", b, a)
    return product


def _stored_bias(linear: Linear, tensors: Mapping[str, Tensor]) -> Floats:
    if not linear.bias:
        return np.zeros(linear.outputs, np.float32)
    return tensors[f"{linear.name}.bias"].read().astype(np.float32)


def _slice(part: range) -> slice:
    return slice(part.start, part.stop)
