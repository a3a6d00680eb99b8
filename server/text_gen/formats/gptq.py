"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound store it: integers packed along the inputs, with scales by group."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config
from text_gen.formats import packing
from text_gen.formats.groups import Grouped, group_size, integers
from text_gen.formats.schemes import Scheme, Tensors, matrix_shape
from text_gen.formats.settings import by_layer, choice, damaged, refuse_if_set, require
from text_gen.layers.groupwise import Groupwise, GroupwiseRows
from text_gen.layers.weights import Linear, Piece, TensorSpec

_CORRECT = "Correct that field of the model's quantization settings, or download the model again"


@dataclass(frozen=True)
class Gptq(Grouped):
    # What the file has taken from each zero point: 1 in the first version of the format, and 0 in the second.
    zero_offset: int
    act_order: bool
    has_indices: bool = False
    # AutoGPTQ wrote a bias of zeros for layers that have none.
    has_bias: bool = False

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        shape = matrix_shape(tensors, f"{layer}.qweight")
        return shape and (shape[1], shape[0] * 32 // self.form.bits)

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is None:
            return self.fitted(linear, None, scattered=self.act_order)
        if f"{linear.name}.qweight" not in tensors:
            return None
        scattered = self.act_order and self.groups(linear) > 1
        has_indices, has_bias = scattered or f"{linear.name}.g_idx" in tensors, f"{linear.name}.bias" in tensors
        scales = tensors.get(f"{linear.name}.scales")
        return self.fitted(linear, scales, scattered=scattered, has_indices=has_indices, has_bias=has_bias)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        name, bits, groups = linear.name, self.form.bits, self.groups(linear)
        specs = {
            f"{name}.qweight": TensorSpec((packing.word_count(linear.inputs, bits), linear.outputs), ("int32",)),
            f"{name}.qzeros": TensorSpec((groups, packing.word_count(linear.outputs, bits)), ("int32",)),
            f"{name}.scales": TensorSpec((groups, linear.outputs)),
        }
        if self.has_indices:
            specs[f"{name}.g_idx"] = TensorSpec((linear.inputs,), ("int32", "int64"))
        return specs | ({f"{name}.bias": TensorSpec((linear.outputs,))} if self.has_bias else {})

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        self._indices(linear, tensors)
        self._zero_points(linear, tensors, range(1), range(linear.outputs))
        if self.has_bias and not linear.bias and tensors[f"{linear.name}.bias"].read().any():
            remedy = "Correct the config, or check that it and the weights come from the same model"
            raise damaged(f"{linear.name}.bias", "is not zero, but config.json gives that layer no bias", remedy)

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> GroupwiseRows:
        linear, outputs, inputs, bits = piece.linear, piece.outputs, piece.inputs, self.form.bits
        words = packing.read_transposed(tensors[f"{linear.name}.qweight"], packing.words_of(inputs, bits), outputs)
        groups, indices = self.stored_groups(piece), self._indices(linear, tensors)
        zero_points = self._zero_points(linear, tensors, groups, outputs)
        assert isinstance(piece.form, Groupwise)
        return GroupwiseRows(
            piece.form,
            len(inputs),
            (packing.plane(words, inputs, bits),),
            self.by_block(tensors[f"{linear.name}.scales"].read(groups, outputs).T, piece),
            self.by_block(zero_points, piece) if self.form.zero_points else None,
            block_indices=None if indices is None else indices[inputs.start : inputs.stop],
        )

    def _zero_points(self, linear: Linear, tensors: Tensors, groups: range, outputs: range) -> NDArray[Any]:
        name, bits = f"{linear.name}.qzeros", self.form.bits
        words = tensors[name].read(groups, packing.words_of(packing.aligned(outputs), bits))
        largest, offset = (1 << bits) - 1, self.zero_offset if self.form.zero_points else 0
        if 32 % bits == 0:
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next one.
            words, offset = words.view(np.uint32) + np.uint32(offset * 0xFFFFFFFF // largest), 0
        values: NDArray[Any] = (packing.unpacked(words, outputs, bits) + offset) & largest
        # Some symmetric checkpoints name the wrong version, which servers that skip this tensor never notice.
        if not self.form.zero_points and not any((values == self.form.zero - less).all() for less in (0, 1)):
            raise damaged(name, f"has zero points other than {self.form.zero}, so `sym` must be false", _CORRECT)
        return values.T

    def _indices(self, linear: Linear, tensors: Tensors) -> NDArray[np.int32] | None:
        if not self.has_indices:
            return None
        groups = tensors[name := f"{linear.name}.g_idx"].read()
        if self.form.scattered_blocks:
            return self.block_indices(name, groups, linear)
        if not np.array_equal(groups, np.arange(linear.inputs) // (self.group_size or linear.inputs)):
            self.block_indices(name, groups, linear)
            raise damaged(name, "scatters the groups over the row, so `desc_act` must be true", _CORRECT)
        return None


def read(settings: Config) -> list[Scheme]:
    require(settings, "is_marlin_format", None, False)
    require(settings, "pack_dtype", None, "int32")
    refuse_if_set(settings, "adapter", "rotation")
    version = choice(
        settings, "checkpoint_format" if settings.has("checkpoint_format") else "format", "gptq", "gptq_v2"
    )
    # Whatever is left out gets the value with which the tensors decide.
    settings = settings.with_fallbacks(sym=False, desc_act=True)
    return schemes([settings, *by_layer(settings, "dynamic")], zero_offset=int(version == "gptq"))


def schemes(settings: list[Config], *, zero_offset: int) -> list[Scheme]:
    """A layer's shapes tell its bits and group size. For the rest, it gets the most general that goes with those."""
    found: dict[tuple[int, int | None], Gptq] = {}
    for own in settings:
        require(own, "bits", *packing.BITS)
        bits, size = own.count("bits"), group_size(own)
        act_order = own.flag("desc_act", False) and not own.flag("static_groups", False)
        scheme = Gptq(integers("gptq", bits, zero_points=not own.flag("sym", False)), size, zero_offset, act_order)
        other = found.get((bits, size), scheme)
        found[bits, size] = replace(other if other.form.zero_points else scheme, act_order=act_order or other.act_order)
    return list(found.values())
