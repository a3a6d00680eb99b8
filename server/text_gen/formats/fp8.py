"""Weights in FP8 (e4m3) with a scale for each block, output channel or tensor.

`quant_method: fp8`, ModelOpt and compressed-tensors store them alike, and differ in their settings and scales' names.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import FLOATS, FP8, FP8_EXPONENT
from text_gen.formats.schemes import Scheme, Tensors, matrix_shape, require_plain
from text_gen.formats.settings import require, unsupported_setting
from text_gen.layers.forms import FP8_BLOCK, Fp8, Fp8Rows
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Linear, Piece, TensorSpec

# The outputs and the inputs that share a scale. None stands for all.
Block = tuple[int | None, int | None]
TENSOR: Block = (None, None)
CHANNEL: Block = (1, None)
# Whichever name they have, weights are multiplied by them.
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")


@dataclass(frozen=True)
class ScaledFp8:
    block: Block
    scale_name: str = _SCALE_NAMES[0]
    # That of the stored scales, which may lack dimensions of 1 or have more.
    stored_shape: tuple[int, ...] | None = None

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

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        return matrix_shape(tensors, f"{layer}.weight")

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is None:
            return self
        if not (codes := tensors.get(f"{linear.name}.weight")) or codes.dtype != FP8:
            return None
        require_plain(linear)
        for name in _SCALE_NAMES:
            if scales := tensors.get(f"{linear.name}.{name}"):
                rows, columns = plain = self.scale_shape(linear)
                is_spelling = scales.shape == (rows, 1, columns, 1) or (*scales.shape, 1, 1)[:2] == plain
                has_values = math.prod(scales.shape) == rows * columns
                return replace(self, scale_name=name, stored_shape=scales.shape if is_spelling and has_values else None)
        return self

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        pass

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        shape = self.scale_shape(linear) if self.stored_shape is None else self.stored_shape
        scales = TensorSpec(shape, (*FLOATS, FP8_EXPONENT, "uint8"))
        return {
            f"{linear.name}.weight": TensorSpec((linear.outputs, linear.inputs), (FP8,)),
            f"{linear.name}.{self.scale_name}": scales,
        }

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> Fp8Rows:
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


def read(settings: Config) -> list[Scheme]:
    """`quant_method: fp8`, which DeepSeek, Qwen and Mistral publish."""
    require(settings, "fmt", None, "e4m3", FP8)
    require(settings, "activation_scheme", None, "dynamic", "static")
    if settings.has("weight_block_size"):
        return [ScaledFp8(block_of(settings, "weight_block_size"))]
    # The last is transformers' default.
    return [ScaledFp8(block) for block in (TENSOR, CHANNEL, (FP8_BLOCK, FP8_BLOCK))]


def read_fbgemm(settings: Config) -> list[Scheme]:
    """As Meta publishes Llama 3.1 in FP8."""
    return [ScaledFp8(CHANNEL)]


def block_of(settings: Config, name: str) -> Block:
    outputs, inputs = settings.numbers(name, 2)
    if min(outputs, inputs) < 1 or outputs % 1 or inputs % FP8_BLOCK:
        raise unsupported_setting(settings, name, f"blocks whose inputs are a multiple of {FP8_BLOCK}")
    return int(outputs), int(inputs)
