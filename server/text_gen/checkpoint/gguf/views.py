"""A tensor as transformers has it, made of rows of a GGUF's tensors. Nothing is read until it is asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.gguf.container import Stored

Index = range | NDArray[np.intp]
# Gives the values of some rows of a quantized tensor.
Dequantize = Callable[[Stored, Index], NDArray[np.float32]]


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """Quantized blocks run along a row, so whole rows can be moved without being unpacked."""

    sources: tuple[Stored, ...]
    # Counted through the sources, one after another.
    rows: Index
    # What follows the rows in its shape. A vector has nothing there, since its rows are single values.
    row_shape: tuple[int, ...]
    # The stored column of each column, which go in runs of `column_run`.
    columns: NDArray[np.intp] | None = None
    column_run: int = 0
    # The first source is a stack of transposed matrices, as `attn_k_b` is.
    first_is_transposed: bool = False
    # The whole is, as GPT-2's layers are in transformers.
    is_transposed: bool = False
    # Undoes what the converter did to the values.
    change: Callable[[NDArray[Any]], NDArray[Any]] | None = None

    @staticmethod
    def of(stored: Stored) -> "View":
        if len(stored.shape) == 1 or stored.name.endswith(".bias"):
            return View.flat(stored)
        return View((stored,), range(stored.row_count), stored.shape[-1:])

    @staticmethod
    def flat(stored: Stored) -> "View":
        size = stored.row_count * stored.shape[-1]
        return View((stored._replace(shape=(size, 1)),), range(size), ())

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)[:: -1 if self.is_transposed else 1]

    @property
    def dtype(self) -> str:
        if self.change and self.is_float:
            return "float32"
        if len(self.sources) == 1:
            return self.sources[0].type.name
        names = dict.fromkeys(source.type.name for source in self.sources)
        return "float32" if self.is_float and len(names) > 1 else "+".join(names)

    @property
    def is_float(self) -> bool:
        return all(source.type.is_float for source in self.sources)

    def take(self, part: Index) -> "View":
        if isinstance(part, range):
            return replace(self, rows=self.rows[part.start : part.stop])
        return replace(self, rows=self.rows.start + part if isinstance(self.rows, range) else self.rows[part])

    def runs(self, part: range) -> Iterator[tuple[Stored, Index]]:
        """Where these of its rows are stored, in order. It yields at least once."""
        rows = self.rows[part.start : part.stop]
        if len(self.sources) == 1 or not len(rows):
            yield self.sources[0], rows
            return
        rows, starts = np.asarray(rows), [0, *accumulate(map(self._row_count, self.sources))]
        owners = np.searchsorted(starts, rows, "right") - 1
        for start, end in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(rows)]):
            yield self.sources[owners[start]], rows[start:end] - starts[owners[start]]

    def floats(self, part: range, dequantize: Dequantize | None = None) -> NDArray[Any]:
        """These of its rows, before any transposing of the whole."""
        runs = [self._floats(stored, index, dequantize) for stored, index in self.runs(part)]
        values = runs[0] if len(runs) == 1 else np.concatenate(runs, dtype=np.float32, casting="unsafe")
        values = values if self.columns is None else values.take(self.columns, 1)
        values = self.change(values.astype(np.float32)) if self.change else values
        return values.reshape(len(values), *self.row_shape)

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        """For `Tensor.read`, if it is stored in floats."""
        rows, *rest = slices[:: -1 if self.is_transposed else 1]
        values = self.floats(range(len(self.rows))[rows])[(slice(None), *rest)]
        # A copy, since torch cannot share what is read-only.
        values = values.astype(self.dtype, order="C")
        return values.T if self.is_transposed else values

    def _row_count(self, stored: Stored) -> int:
        return stored.shape[0] * stored.shape[2] if self._is_transposed(stored) else stored.row_count

    def _is_transposed(self, stored: Stored) -> bool:
        return self.first_is_transposed and stored is self.sources[0]

    def _floats(self, stored: Stored, index: Index, dequantize: Dequantize | None) -> NDArray[Any]:
        def read(index: Index) -> NDArray[Any]:
            if stored.type.is_float:
                return stored.rows(index).view(stored.type.name)
            assert dequantize
            return dequantize(stored, index)

        if not self._is_transposed(stored):
            return read(index)
        _, width, height = stored.shape
        first, end = (min(index) // height, max(index) // height + 1) if len(index) else (0, 0)
        matrices = read(range(first * width, end * width)).reshape(-1, width, height)
        return matrices.swapaxes(1, 2).reshape(-1, width).take(np.asarray(index, np.intp) - first * height, 0)
