"""Hands a matrix to the kernels, which keep it in panels of their own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen import _native
from text_gen.backends.loading import Fp8Values, GroupwiseValues, LoadedValues, MatrixValues, MixedValues
from text_gen.layers.forms import FP8_BLOCK, Fp8, Integers
from text_gen.layers.groupwise import BitPlane, Groupwise, GroupwiseRows
from text_gen.layers.weights import Matrix

# No row is longer, so its inputs are all one block.
_WHOLE_ROW = 1 << 30


@dataclass(frozen=True)
class RowBytes:
    """`GroupwiseRows` with each array as `(outputs, values, bytes)`, since a file's values need not be aligned."""

    planes: tuple[BitPlane, ...]
    scales: NDArray[np.uint8]
    zero_points: NDArray[np.uint8] | None = None
    offsets: NDArray[np.uint8] | None = None
    multipliers: NDArray[np.uint8] | None = None
    offset_multipliers: NDArray[np.uint8] | None = None
    row_scales: NDArray[np.uint8] | None = None

    @staticmethod
    def of(rows: GroupwiseRows) -> "RowBytes":
        row_scales = None if rows.row_scales is None else rows.row_scales[:, None]
        others = rows.zero_points, rows.offsets, rows.multipliers, rows.offset_multipliers, row_scales
        return RowBytes(rows.planes, _bytes(rows.scales), *(None if one is None else _bytes(one) for one in others))


def pack(cpu: _native.Cpu, matrix: Matrix, values: LoadedValues) -> _native.Matrix:
    form, bias = matrix.form, None if values.bias is None else values.bias.tolist()
    if isinstance(values, MixedValues):
        parts = [pack(cpu, part, own) for part, own in zip(matrix.parts, values.parts, strict=True)]
        return _native.Matrix.of_parts(parts, bias, matrix)
    if isinstance(values, GroupwiseValues):
        assert isinstance(form, Groupwise)
        scattered = values.parts[0].block_indices
        indices = None if scattered is None else scattered.astype(np.uint32)
        rows = [RowBytes.of(part) for part in values.parts]
        return _native.Matrix.of_groupwise(cpu, form, rows, matrix.inputs, indices, bias, matrix)
    if isinstance(values, Fp8Values):
        assert isinstance(form, Fp8)
        codes = (BitPlane(np.ascontiguousarray(part.codes)[:, None], 8) for part in values.parts)
        rows = [RowBytes((plane,), _bytes(part.scales)) for plane, part in zip(codes, values.parts, strict=True)]
        return _native.Matrix.of_fp8(cpu, FP8_BLOCK if form.grouped else _WHOLE_ROW, rows, matrix.inputs, bias, matrix)
    assert isinstance(values, MatrixValues)
    rounded = form if isinstance(form, Integers) else None
    return _native.Matrix(cpu, values.parts, matrix.inputs, values.dtype, bias, matrix, rounded)


def _bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    return values[..., None].view(np.uint8)
