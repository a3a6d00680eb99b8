"""Weights in FP8 (e4m3) with a scale for each block, output channel or tensor.

`quant_method: fp8`, ModelOpt and compressed-tensors store them alike, and differ in their settings and scales' names.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import FLOATS, FP8, FP8_EXPONENT, Tensor
from text_gen.errors import Failure
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import FP8_BLOCK, Fp8, Fp8Rows
from text_gen.layers.quantization import projections
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Linear, Piece, TensorSpec, Weight, linears

# The outputs and the inputs that share a scale. None stands for all.
Block = tuple[int | None, int | None]
TENSOR: Block = (None, None)
CHANNEL: Block = (1, None)
# Whichever name they have, weights are multiplied by them.
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")


@dataclass(frozen=True)
class ScaledFp8:
    block: Block
    scale_name: str = _SCALE_NAMES[0]
    # Files may leave out the last dimensions of the scales where those are 1.
    scale_dimensions: int = 2

    @property
    def form(self) -> Fp8:
        outputs, inputs = self.block
        in_blocks = outputs and inputs and outputs % FP8_BLOCK == 0
        return Fp8(FP8_BLOCK if in_blocks else 1, grouped=inputs is not None)

    @property
    def granularity(self) -> Granularity:
        return Granularity(inputs=FP8_BLOCK if self.block[1] else 1)

    def scale_shape(self, linear: Linear) -> tuple[int, int]:
        outputs, inputs = self._block_of(linear)
        return -(-linear.outputs // outputs), -(-linear.inputs // inputs)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        scales = TensorSpec(self.scale_shape(linear)[: self.scale_dimensions], (*FLOATS, FP8_EXPONENT, "uint8"))
        return {
            f"{linear.name}.weight": TensorSpec((linear.outputs, linear.inputs), (FP8,)),
            f"{linear.name}.{self.scale_name}": scales,
        }

    def read(self, piece: Piece, tensors: Mapping[str, Tensor], dtype: str) -> Fp8Rows:
        linear, outputs, inputs = piece.linear, piece.outputs, piece.inputs
        stored = tensors[f"{linear.name}.{self.scale_name}"].read()
        # A byte is a power of two.
        scales = (stored.view(FP8_EXPONENT) if stored.itemsize == 1 else stored).reshape(self.scale_shape(linear))
        block_outputs, block_inputs = self._block_of(linear)
        rows = np.arange(outputs.start, outputs.stop) // block_outputs
        groups = np.arange(inputs.start, inputs.stop, FP8_BLOCK) // block_inputs if self.block[1] else np.zeros(1, int)
        codes = tensors[f"{linear.name}.weight"].read(outputs, inputs).view(np.uint8)
        return Fp8Rows(codes, scales[np.ix_(rows, groups)].astype(np.float32))

    def _block_of(self, linear: Linear) -> tuple[int, int]:
        return self.block[0] or linear.outputs, self.block[1] or linear.inputs


def read(settings: Config, whole: Decoder, tensors: Mapping[str, Tensor] | None) -> dict[str, Weight]:
    """`quant_method: fp8`, which DeepSeek, Qwen and Mistral publish."""
    _require(settings, "fmt", None, "e4m3", FP8)
    _require(settings, "quant_algo", None, "FP8")
    _require(settings, "activation_scheme", None, "dynamic", "static")
    if settings.has("weight_block_size"):
        blocks = [block_of(settings, "weight_block_size")]
    else:
        # The last is transformers' default.
        blocks = [TENSOR, CHANNEL, (FP8_BLOCK, FP8_BLOCK)]
    return choose([ScaledFp8(block) for block in blocks], whole, tensors)


def read_modelopt(settings: Config, whole: Decoder, tensors: Mapping[str, Tensor] | None) -> dict[str, Weight]:
    _require(settings, "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
    return choose([ScaledFp8(block) for block in (TENSOR, CHANNEL)], whole, tensors)


def choose(schemes: Sequence[ScaledFp8], whole: Decoder, tensors: Mapping[str, Tensor] | None) -> dict[str, Weight]:
    """The tensors say which layers are in FP8. The settings' lists go by the names of some other program's modules."""
    if tensors is None:
        # This is only for the plan. The check runs again after the download.
        return {linear.name: schemes[0] for linear in projections(whole)}
    stored = ((linear, tensors.get(f"{linear.name}.weight")) for linear in linears(whole))
    return {own.name: _scheme_of(own, schemes, tensors) for own, weight in stored if weight and weight.dtype == FP8}


def block_of(settings: Config, name: str) -> Block:
    outputs, inputs = settings.numbers(name, 2)
    if min(outputs, inputs) < 1 or outputs % 1 or inputs % FP8_BLOCK:
        raise _unsupported(settings, name, f"blocks whose inputs are a multiple of {FP8_BLOCK}")
    return int(outputs), int(inputs)


def _scheme_of(linear: Linear, schemes: Sequence[ScaledFp8], tensors: Mapping[str, Tensor]) -> ScaledFp8:
    if linear.transposed or linear.depthwise:
        why = f"`{linear.name}` is in FP8, but it is not a plain linear layer"
        raise Failure("The model is quantized in a way that cannot be served", why, "Leave that layer unquantized")
    for name in _SCALE_NAMES:
        if scales := tensors.get(f"{linear.name}.{name}"):
            shape = (*scales.shape, 1, 1)[: max(len(scales.shape), 2)]
            if scheme := next((scheme for scheme in schemes if scheme.scale_shape(linear) == shape), None):
                return replace(scheme, scale_name=name, scale_dimensions=len(scales.shape))
            # The check names the tensor that differs from what the first scheme asks for.
            return replace(schemes[0], scale_name=name)
    return schemes[0]


def _require(settings: Config, name: str, *allowed: str | None) -> None:
    if settings.fields.get(name) not in allowed:
        raise _unsupported(settings, name, " or ".join(map(json.dumps, filter(None, allowed))))


def _unsupported(settings: Config, name: str, known: str) -> Failure:
    value = json.dumps(settings.fields.get(name))[:80]
    why = f"`{settings.section}{name}` is {value} in {settings.path.name}, and text-gen reads only {known}"
    remedy = "Give the model that it was quantized from, or a version in a format from docs/quantization.md"
    return Failure("The model is quantized in a way that cannot be served", why, remedy)
