"""compressed-tensors: its integers, packed or not, and its settings for FP8, NVFP4 and MXFP4.

Settings for activations and the KV cache are passed over. They are economies that the model does not need.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config
from text_gen.formats import fp4, fp8, packing
from text_gen.formats.groups import Grouped, group_size, integers
from text_gen.formats.schemes import Scheme, Tensors, matrix_shape, require_plain
from text_gen.formats.settings import damaged, refuse_if_set, require, sections
from text_gen.layers.groupwise import BitPlane, Groupwise, GroupwiseRows
from text_gen.layers.weights import Linear, Piece, TensorSpec

_INDEX_TYPES = ("int32", "int64")
_FP4 = {
    "nvfp4-pack-quantized": replace(
        fp4.NVFP4, codes_name="weight_packed", layer_scale_name="weight_global_scale", divides=True
    ),
    "mxfp4-pack-quantized": replace(fp4.MXFP4, codes_name="weight_packed"),
}


@dataclass(frozen=True)
class StoredIntegers(Grouped):
    # Packed codes have half their range added. The others are a signed byte each, whatever their bits.
    packed: bool
    # That of the scale, if the whole layer has one.
    scalar_shape: tuple[int, ...] | None = None
    # Older releases leave them as signed bytes.
    packed_zero_points: bool = False
    has_indices: bool = False

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        if not self.packed:
            return matrix_shape(tensors, f"{layer}.weight")
        shape, stated = matrix_shape(tensors, f"{layer}.weight_packed"), tensors.get(f"{layer}.weight_shape")
        if not shape or not stated or stated.shape != (2,) or stated.dtype not in _INDEX_TYPES:
            return shape and (shape[0], shape[1] * 32 // self.form.bits)
        return shape[0], max(int(stated.read()[1]), 1)

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is None:
            return self.fitted(linear, None)
        name = f"{linear.name}.weight"
        codes, scales, zeros = (tensors.get(name + part) for part in ("_packed" * self.packed, "_scale", "_zero_point"))
        if not codes or (codes.dtype == "uint8" if self.packed else codes.dtype != "int8"):
            return None
        require_plain(linear)
        # Symmetric layers may have zero points too, and they are then zeros.
        own = replace(self, form=integers(str(self.form), self.form.bits, zero_points=True)) if zeros else self
        has_indices = self.has_indices or f"{name}_g_idx" in tensors
        return own.fitted(
            linear,
            scales,
            scattered=has_indices,
            scalar_shape=(1,) * len(scales.shape) if scales and self.scalar_shape is not None else self.scalar_shape,
            packed_zero_points=self.packed and self.scalar_shape is None and not (zeros and zeros.dtype == "int8"),
            has_indices=has_indices,
        )

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        name, outputs, bits, groups = f"{linear.name}.weight", linear.outputs, self.form.bits, self.groups(linear)
        scales = (outputs, groups) if self.scalar_shape is None else self.scalar_shape
        if self.packed:
            specs = {
                f"{name}_packed": TensorSpec((outputs, packing.word_count(linear.inputs, bits)), ("int32",)),
                f"{name}_shape": TensorSpec((2,), _INDEX_TYPES),
            }
        else:
            specs = {name: TensorSpec((outputs, linear.inputs), ("int8",))}
        specs[f"{name}_scale"] = TensorSpec(scales)
        if self.form.zero_points:
            in_words = TensorSpec((packing.word_count(outputs, bits), groups), ("int32",))
            specs[f"{name}_zero_point"] = in_words if self.packed_zero_points else TensorSpec(scales, ("int8",))
        if self.has_indices:
            specs[f"{name}_g_idx"] = TensorSpec((linear.inputs,), _INDEX_TYPES)
        return specs

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        self._indices(linear, tensors)
        name, expected = f"{linear.name}.weight_shape", [linear.outputs, linear.inputs]
        if self.packed and (stated := tensors[name].read().tolist()) != expected:
            raise damaged(name, f"says {stated}, but config.json makes the layer {expected}")

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> GroupwiseRows:
        name, outputs, inputs, bits = f"{piece.linear.name}.weight", piece.outputs, piece.inputs, self.form.bits
        if self.packed:
            codes = packing.plane(tensors[f"{name}_packed"].read(outputs, packing.words_of(inputs, bits)), inputs, bits)
        else:
            signed = np.ascontiguousarray(tensors[name].read(outputs, inputs))
            codes = BitPlane(signed.view(np.uint8)[:, None], 8, flip=0x80)
        indices = self._indices(piece.linear, tensors)
        assert isinstance(piece.form, Groupwise)
        return GroupwiseRows(
            piece.form,
            len(inputs),
            (codes,),
            self.by_block(self._by_group(f"{name}_scale", piece, tensors), piece),
            self.by_block(self._zero_points(piece, tensors), piece) if self.form.zero_points else None,
            block_indices=None if indices is None else indices[inputs.start : inputs.stop],
        )

    def _by_group(self, name: str, piece: Piece, tensors: Tensors) -> NDArray[Any]:
        groups = self.stored_groups(piece)
        if self.scalar_shape is None:
            return tensors[name].read(piece.outputs, groups)
        return np.broadcast_to(tensors[name].read(), (len(piece.outputs), len(groups)))

    def _zero_points(self, piece: Piece, tensors: Tensors) -> NDArray[Any]:
        name, bits = f"{piece.linear.name}.weight_zero_point", self.form.bits
        if not self.packed_zero_points:
            return self._by_group(name, piece, tensors).view(np.uint8) + np.uint8(1 << bits - 1)
        words = tensors[name].read(packing.words_of(packing.aligned(piece.outputs), bits), self.stored_groups(piece))
        return packing.unpacked(words.T, piece.outputs, bits).T

    def _indices(self, linear: Linear, tensors: Tensors) -> NDArray[np.int32] | None:
        if not self.form.scattered_blocks:
            return None
        groups = tensors[name := f"{linear.name}.weight_g_idx"].read()
        # The library fills it so at first, and a layer that was never reordered keeps that.
        if (groups == -1).all():
            return np.arange(linear.inputs, dtype=np.int32) // self.form.block
        return self.block_indices(name, groups, linear)


def read(settings: Config) -> list[Scheme]:
    require(settings.within("sparsity_config"), "format", None, "dense")
    refuse_if_set(settings, "transform_config", "moe_sparsity_config")
    groups = [group for group in sections(settings, "config_groups") if group.has("weights")]
    # A checkpoint that has only one of these has its weights in floats.
    if not groups and not any(map(settings.fields.get, ("kv_cache_scheme", "sparsity_config"))):
        raise settings.invalid("config_groups", "an object with at least one scheme")
    return list(dict.fromkeys(_scheme(group if group.has("format") else settings, group) for group in groups))


def _scheme(with_format: Config, group: Config) -> Scheme:
    weights = group.within("weights").with_fallbacks(type="int", num_bits=8, symmetric=True)
    require(weights, "type", "int", "float")
    if weights.text("type") == "int":
        require(with_format, "format", "pack-quantized", "int-quantized", "naive-quantized")
        return _integers(weights, packed=with_format.text("format") == "pack-quantized")
    require(weights, "num_bits", 4, 8)
    require(weights, "symmetric", True)
    if weights.count("num_bits") == 4:
        require(with_format, "format", *_FP4)
        require(weights, "group_size", (scheme := _FP4[with_format.text("format")]).group_size)
        return scheme
    require(with_format, "format", "float-quantized", "naive-quantized")
    require(weights, "strategy", "tensor", "channel", "block")
    if weights.text("strategy") == "block":
        return fp8.ScaledFp8(fp8.block_of(weights, "block_structure"))
    return fp8.ScaledFp8(fp8.CHANNEL if weights.text("strategy") == "channel" else fp8.TENSOR)


def _integers(weights: Config, *, packed: bool) -> StoredIntegers:
    require(weights, "num_bits", *packing.BITS)
    require(weights, "strategy", "group", "channel", "tensor")
    # The first four apply only while the model is calibrated. The others scatter a group over its row.
    require(weights, "actorder", None, False, "weight", "static", True, "group", "dynamic")
    bits, strategy = weights.count("num_bits") if packed else 8, weights.text("strategy")
    return StoredIntegers(
        integers(f"int{bits}", bits, zero_points=not weights.flag("symmetric", True)),
        group_size(weights) if strategy == "group" else None,
        packed,
        (1,) if strategy == "tensor" else None,
        has_indices=strategy == "group" and weights.fields.get("actorder") in (True, "group", "dynamic"),
    )
