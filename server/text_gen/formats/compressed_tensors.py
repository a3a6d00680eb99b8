"""compressed-tensors: packed symmetric integers of 4 or 8 bits (W4A16 and W8A16), and its settings for FP8."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.errors import Failure
from text_gen.formats import fp8
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import GROUP, IntegerRows, Integers
from text_gen.layers.quantization import projections
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Linear, Piece, TensorSpec, Weight, linears

_WORD_BITS = 32
# Each of these changes what the model computes.
_EXTRAS = ("kv_cache_scheme", "transform_config", "moe_sparsity_config", "input_activations", "output_activations")


@dataclass(frozen=True)
class PackedIntegers:
    form: Integers
    # None if a whole row has one scale.
    group_size: int | None

    @property
    def granularity(self) -> Granularity:
        return Granularity(inputs=self.group_size or GROUP)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        scales = linear.inputs // (self.group_size or linear.inputs)
        return {
            f"{linear.name}.weight_packed": TensorSpec((linear.outputs, self._words(linear.inputs)), ("int32",)),
            f"{linear.name}.weight_scale": TensorSpec((linear.outputs, scales), ("bfloat16",)),
            f"{linear.name}.weight_shape": TensorSpec((2,), ("int64", "int32")),
        }

    def read(self, piece: Piece, tensors: Mapping[str, Tensor], dtype: str) -> IntegerRows:
        name, outputs, inputs = piece.linear.name, piece.outputs, piece.inputs
        words = range(self._words(inputs.start), self._words(inputs.stop))
        packed = np.ascontiguousarray(tensors[f"{name}.weight_packed"].read(outputs, words)).view(np.uint8)
        levels = np.zeros((len(outputs), self.form.row_bytes(len(inputs))), np.uint8)
        # The file adds half the range to each level, so flipping its top bit gives two's complement.
        np.bitwise_xor(packed, 0x88 if self.form.bits == 4 else 0x80, out=levels[:, : packed.shape[1]])
        size = self.group_size or piece.linear.inputs
        own = range(inputs.start // size, -(-inputs.stop // size))
        scales = tensors[f"{name}.weight_scale"].read(outputs, own)
        return IntegerRows(levels, scales.take(np.arange(inputs.start, inputs.stop, GROUP) // size - own.start, 1))

    def _words(self, inputs: int) -> int:
        return -(-inputs * self.form.bits // _WORD_BITS)


def read(settings: Config, whole: Decoder, tensors: Mapping[str, Tensor] | None) -> dict[str, Weight]:
    """The tensors say which layers are packed, and how.

    `targets` and `ignore` would say so too, but by the names that some release of transformers gave to its modules.
    """
    _require(settings.within("sparsity_config"), "format", None, "dense")
    section = settings.within("config_groups")
    if not (groups := [section.within(name) for name in section.fields]):
        raise settings.invalid("config_groups", "an object with at least one scheme")
    in_fp8 = list(filter(_is_fp8, groups))
    # A cache in FP8 is an economy that the model does not need.
    _refuse_extras(settings, *["kv_cache_scheme"] * bool(in_fp8))
    # The tensors do not tell which group a layer is in.
    floats = [fp8.ScaledFp8(_fp8_block(settings, group)) for group in in_fp8]
    chosen = fp8.choose(floats, whole, tensors) if floats else {}
    if not (schemes := [_scheme(settings, group) for group in groups if not _is_fp8(group)]):
        return chosen
    if tensors is None:
        # This is only for the plan. The check runs again after the download.
        return {linear.name: schemes[0] for linear in projections(whole)}
    packed = [linear for linear in linears(whole) if f"{linear.name}.weight_packed" in tensors]
    return chosen | {linear.name: _scheme_of(linear, schemes, tensors) for linear in packed}


def _is_fp8(group: Config) -> bool:
    weights = group.within("weights").with_defaults(num_bits=8).fields
    return weights.get("type") == "float" and weights["num_bits"] == 8


def _fp8_block(settings: Config, group: Config) -> fp8.Block:
    _require(group if group.has("format") else settings, "format", "float-quantized", "naive-quantized")
    _refuse_extras(group, "input_activations")
    if group.has("input_activations"):
        _require(group.within("input_activations"), "type", "float")
        _require(group.within("input_activations").with_defaults(num_bits=8), "num_bits", 8)
    weights = group.within("weights").with_defaults(symmetric=True)
    _require(weights, "symmetric", True)
    _require(weights, "strategy", "tensor", "channel", "block")
    if weights.text("strategy") == "block":
        return fp8.block_of(weights, "block_structure")
    return fp8.CHANNEL if weights.text("strategy") == "channel" else fp8.TENSOR


def _scheme(settings: Config, group: Config) -> PackedIntegers:
    _require(group if group.has("format") else settings, "format", "pack-quantized")
    _refuse_extras(group)
    weights = group.within("weights").with_defaults(type="int", num_bits=8, symmetric=True)
    _require(weights, "type", "int")
    _require(weights, "num_bits", 4, 8)
    _require(weights, "symmetric", True)
    # These orders apply only while the model is calibrated. The others scatter a group over its row.
    _require(weights, "actorder", None, False, "weight", "static")
    _require(weights, "strategy", "group", "channel")
    size = weights.count("group_size") if weights.text("strategy") == "group" else None
    if size and size % GROUP:
        raise _unsupported(f"`{weights.section}group_size` is {size}, and text-gen reads only multiples of {GROUP}")
    return PackedIntegers(Integers(weights.count("num_bits"), rotated=False), size)


def _scheme_of(linear: Linear, schemes: list[PackedIntegers], tensors: Mapping[str, Tensor]) -> PackedIntegers:
    def fits(scheme: PackedIntegers) -> bool:
        return all(name in tensors and tensors[name].shape == one.shape for name, one in scheme.tensors(linear).items())

    # If none fits, the check names the tensor that differs from the first.
    scheme, scales = next(filter(fits, schemes), schemes[0]), tensors.get(f"{linear.name}.weight_scale")
    if scales and scales.dtype != "bfloat16":
        raise _unsupported(f"`{linear.name}.weight_scale` is {scales.dtype}, and the kernels hold scales in bfloat16")
    if scheme.group_size and linear.inputs % scheme.group_size:
        raise _unsupported(f"groups of {scheme.group_size} do not divide the {linear.inputs} inputs of `{linear.name}`")
    if linear.transposed or linear.depthwise:
        raise _unsupported(f"`{linear.name}` is packed, but it is not a plain linear layer")
    return scheme


def _refuse_extras(settings: Config, *allowed: str) -> None:
    if name := next((name for name in _EXTRAS if name not in allowed and settings.fields.get(name)), None):
        raise _unsupported(f"`{settings.section}{name}` is set, and text-gen does not apply that to such weights")


def _require(settings: Config, name: str, *allowed: object) -> None:
    if (value := settings.fields.get(name)) not in allowed:
        known = " or ".join(map(json.dumps, allowed))
        raise _unsupported(f"`{settings.section}{name}` is {json.dumps(value)[:80]}, and text-gen reads only {known}")


def _unsupported(why: str) -> Failure:
    remedy = "Give the model that it was quantized from, or a version of it in FP8, or in symmetric W4A16 or W8A16"
    return Failure("The model is quantized with a kind of compressed-tensors that cannot be served", why, remedy)
