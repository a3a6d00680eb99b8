"""AWQ in its GEMM layout: integers of 4 bits packed along the outputs, with scales and zero points by group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.formats import packing
from text_gen.formats.groups import Grouped, group_size, integers
from text_gen.formats.schemes import Scheme, Tensors, matrix_shape
from text_gen.formats.settings import by_layer, choice, require
from text_gen.layers.groupwise import BitPlane, Groupwise, GroupwiseRows
from text_gen.layers.weights import Linear, Piece, TensorSpec

# Which of a word's nibbles each of its eight outputs is in.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class Awq(Grouped):
    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        shape = matrix_shape(tensors, f"{layer}.qweight")
        return shape and (shape[1] * 8, shape[0])

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is not None and f"{linear.name}.qweight" not in tensors:
            return None
        return self.fitted(linear, tensors.get(f"{linear.name}.scales") if tensors else None)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        words, groups = packing.word_count(linear.outputs, 4), self.groups(linear)
        return {
            f"{linear.name}.qweight": TensorSpec((linear.inputs, words), ("int32",)),
            f"{linear.name}.qzeros": TensorSpec((groups, words), ("int32",)),
            f"{linear.name}.scales": TensorSpec((groups, linear.outputs)),
        }

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        pass

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> GroupwiseRows:
        name, outputs, groups = piece.linear.name, piece.outputs, self.stored_groups(piece)
        words, own = packing.words_of(outputs, 4), slice(outputs.start % 8, outputs.start % 8 + len(outputs))
        codes = _packed_along_inputs(tensors[f"{name}.qweight"], piece.inputs, words)[own]
        stored = packing.unpacked(tensors[f"{name}.qzeros"].read(groups, words), range(8 * len(words)), 4)
        zero_points = stored.reshape(len(groups), len(words), 8)[..., _NIBBLES].reshape(stored.shape)[:, own]
        assert isinstance(piece.form, Groupwise)
        return GroupwiseRows(
            piece.form,
            len(piece.inputs),
            (BitPlane(codes.view(np.uint8)[:, None], 4),),
            self.by_block(tensors[f"{name}.scales"].read(groups, outputs).T, piece),
            self.by_block(zero_points.T, piece),
        )


def _packed_along_inputs(tensor: Tensor, inputs: range, words: range) -> NDArray[np.uint32]:
    """A row for each output. Eight inputs' words make a square of nibbles, which three rounds of swaps transpose."""
    result = np.empty((len(words), 8, packing.word_count(len(inputs), 4)), np.uint32)
    for part in packing.stretches(result.shape[2], 8 * len(words)):
        count, rows = part.stop - part.start, inputs[8 * part.start : 8 * part.stop]
        squares = np.zeros((8 * count, len(words)), np.uint32)
        squares[: len(rows)] = tensor.read(rows, words).view(np.uint32)
        for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            pairs = squares.reshape(4 * count // distance, 2, distance * len(words))
            swapped: NDArray[Any] = ((pairs[:, 0] >> 4 * distance) ^ pairs[:, 1]) & mask
            pairs[:, 1] ^= swapped
            pairs[:, 0] ^= swapped << 4 * distance
        for output, nibble in enumerate(_NIBBLES):
            result[:, output, part] = squares[nibble::8].T
    return result.reshape(8 * len(words), result.shape[2])


def read(settings: Config) -> list[Scheme]:
    # The first names are those of AutoAWQ's own file.
    settings = settings.with_aliases(bits="w_bit", group_size="q_group_size").with_fallbacks(bits=4, group_size=128)
    require(settings, "zero_point", None, True)
    for name in ("version", "format", "checkpoint_format"):
        choice(settings, name, "gemm")
    if str(settings.fields.get("backend")).lower() == "llm-awq":
        require(settings, "backend", "autoawq")
    return schemes([settings, *by_layer(settings, "dynamic")])


def schemes(settings: list[Config]) -> list[Scheme]:
    for own in settings:
        require(own, "bits", 4)
    return [Awq(integers("awq", 4, zero_points=True), size) for size in dict.fromkeys(map(group_size, settings))]
