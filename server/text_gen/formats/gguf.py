"""The quantized layers of a GGUF file. `checkpoint/gguf/` has given them their family's names and shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.files import GGUF_FILES
from text_gen.checkpoint.gguf.container import Stored
from text_gen.checkpoint.gguf.views import Index, View
from text_gen.checkpoint.tensors import Tensor
from text_gen.formats import gguf_blocks, gguf_codebooks
from text_gen.layers.forms import Floats, Form, Values
from text_gen.layers.groupwise import BitPlane, Groupwise, GroupwiseRows
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Dense, Linear, MixedRows, Piece, TensorSpec, Weight

BLOCK_TYPES = {kind.form.name: kind for kind in (*gguf_blocks.BLOCK_TYPES, *gguf_codebooks.BLOCK_TYPES)}
# A rank's share may start inside a block of 256, since it can repeat that block's scale.
_SMALLEST_BLOCK = 32


def weights(tensors: Mapping[str, Tensor]) -> dict[str, Weight]:
    views = {name: tensor.source for name, tensor in tensors.items() if isinstance(tensor.source, View)}
    return {name.removesuffix(".weight"): _weight(view) for name, view in views.items() if not view.is_float}


def stored_dtype(config: Config, found: str) -> str:
    """What a GPU's default goes by. No GGUF says what its model was trained in, but Gemma overflows float16."""
    return "bfloat16" if config.has(GGUF_FILES) and config.text("model_type").startswith("gemma") else found


def dequantize(stored: Stored, rows: Index) -> NDArray[np.float32]:
    return BLOCK_TYPES[stored.type.name].rows(_blocks(stored, rows)).widened()


def _weight(view: View) -> Weight:
    # Blocks that are transposed, or reordered in smaller runs, would be torn apart.
    if view.first_is_transposed or (view.columns is not None and view.column_run % _SMALLEST_BLOCK):
        return _shared(view.dtype, Floats())
    if "+" in view.dtype:
        return Joined(view.dtype, _form(view.sources[0]), view)
    form = _form(view.sources[0])
    if view.columns is not None and isinstance(form, Groupwise):
        form = form.starting_at(view.column_run)
    return _shared(view.dtype, form)


@cache
def _shared(dtype: str, form: Form) -> "Blocks":
    """One object for all experts of a type, of which there may be 50,000."""
    return Blocks(dtype, form)


def _form(stored: Stored) -> Form:
    return Floats() if stored.type.is_float else BLOCK_TYPES[stored.type.name].form


@dataclass(frozen=True)
class Blocks:
    """A layer of one of GGUF's quantized types."""

    dtype: str
    form: Form
    granularity = Granularity(inputs=_SMALLEST_BLOCK)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        return {name: TensorSpec(spec.shape, (self.dtype,)) for name, spec in Dense().tensors(linear).items()}

    def read(self, piece: Piece, tensors: Mapping[str, Tensor], dtype: str) -> Values:
        view: View = tensors[f"{piece.linear.name}.weight"].source
        form, inputs = piece.form, piece.inputs
        if not isinstance(form, Groupwise):
            values = view.floats(piece.outputs, dequantize).reshape(len(piece.outputs), piece.linear.inputs)
            return np.array(values[:, inputs.start : inputs.stop], dtype)
        (stored, index), *others = view.runs(piece.outputs)
        kind, blocks = BLOCK_TYPES[stored.type.name], _blocks(stored, index)
        if others:
            blocks = np.concatenate([blocks, *(_blocks(*run) for run in others)])
        if view.columns is not None:
            return _take_columns(kind.rows(blocks), view.columns[inputs.start : inputs.stop], form)
        first, skipped = divmod(inputs.start, kind.form.block)
        rows = kind.rows(blocks[:, first : first + kind.form.blocks(skipped + len(inputs))])
        if form == rows.form:
            return replace(rows, inputs=len(inputs))
        return rows.take_inputs(range(skipped, skipped + len(inputs)), form)


@dataclass(frozen=True)
class Joined(Blocks, MixedRows):
    """A layer that the file has as several tensors of different types. Families cut it where those meet."""

    view: View

    def form_of(self, rows: range) -> Form:
        return _form(next(self.view.runs(rows))[0])


def _blocks(stored: Stored, rows: Index) -> NDArray[np.uint8]:
    size = stored.type.block_bytes
    return stored.rows(rows).reshape(len(rows), stored.row_bytes // size, size)


def _take_columns(rows: GroupwiseRows, columns: NDArray[np.intp], form: Groupwise) -> GroupwiseRows:
    """They come in runs of whole blocks of `form`."""
    padded = np.resize(columns, form.blocks(len(columns)) * form.block)

    def take(values: NDArray[Any] | None, step: int | None, stored_step: int | None) -> Any:
        return None if values is None else values.take(padded[::step] // (stored_step or 1), 1)

    return GroupwiseRows(
        form,
        len(columns),
        (BitPlane(rows.codes().take(columns, 1)[:, None], 8),),
        take(rows.scales, form.block, rows.form.block),
        offsets=take(rows.offsets, form.block, rows.form.block),
        multipliers=take(rows.multipliers, form.group, form.group),
        offset_multipliers=take(rows.offset_multipliers, form.group, form.group),
    )
