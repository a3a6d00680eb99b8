"""The `pack-quantized` format of compressed-tensors, with symmetric weights of 4 or 8 bits (W4A16 and W8A16)."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.errors import Failure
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
    _refuse_extras(settings)
    _require(settings.within("sparsity_config"), "format", None, "dense")
    groups = settings.within("config_groups")
    if not (schemes := [_scheme(settings, groups.within(name)) for name in groups.fields]):
        raise settings.invalid("config_groups", "an object with at least one scheme")
    if tensors is None:
        # This is only for the plan. The check runs again after the download.
        return {linear.name: schemes[0] for linear in projections(whole)}
    packed = [linear for linear in linears(whole) if f"{linear.name}.weight_packed" in tensors]
    return {linear.name: _scheme_of(linear, schemes, tensors) for linear in packed}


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


def _refuse_extras(settings: Config) -> None:
    if name := next((name for name in _EXTRAS if settings.fields.get(name)), None):
        raise _unsupported(f"`{settings.section}{name}` is set, and text-gen reads only models that quantize weights")


def _require(settings: Config, name: str, *allowed: object) -> None:
    if (value := settings.fields.get(name)) not in allowed:
        known = " or ".join(map(json.dumps, allowed))
        raise _unsupported(f"`{settings.section}{name}` is {json.dumps(value)[:80]}, and text-gen reads only {known}")


def _unsupported(why: str) -> Failure:
    remedy = "Give the model that it was quantized from, or a symmetric W4A16 or W8A16 version of it in bfloat16"
    return Failure("The model is quantized with a kind of compressed-tensors that cannot be served", why, remedy)
