"""Floats of 4 bits (e2m1), two to a byte with the first in its low half.

NVFP4 has a scale in FP8 for each 16, and one in float32 for the whole layer. MXFP4 has a power of two for each 32.
"""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import FP8, FP8_EXPONENT
from text_gen.formats.groups import Grouped
from text_gen.formats.schemes import Scheme, Tensors, matrix_shape, require_plain
from text_gen.formats.settings import damaged
from text_gen.layers.groupwise import FP4_LEVELS, BitPlane, Groupwise, GroupwiseRows
from text_gen.layers.weights import Linear, Piece, TensorSpec

_BYTES = np.arange(256, dtype=np.uint8)
# By the stored byte. They are halved, since the levels are doubled, and bfloat16 holds that exactly.
with np.errstate(invalid="ignore"):
    _NVFP4_SCALES = (_BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2).astype(ml_dtypes.bfloat16)
    _MXFP4_SCALES = (_BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32) / 2).astype(ml_dtypes.bfloat16)
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")


@dataclass(frozen=True)
class Fp4(Grouped):
    codes_name: str = "weight"
    scale_name: str = _SCALE_NAMES[0]
    layer_scale_name: str = ""
    # compressed-tensors stores the inverse of the layer's scale.
    divides: bool = False
    layer_scale_shape: tuple[int, ...] = ()

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        shape = matrix_shape(tensors, f"{layer}.{self.codes_name}")
        return shape and (shape[0], 2 * shape[1])

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is None:
            return self
        codes = tensors.get(f"{linear.name}.{self.codes_name}")
        if not codes or codes.dtype not in ("uint8", "int8"):
            return None
        require_plain(linear)
        name = next((name for name in _SCALE_NAMES if f"{linear.name}.{name}" in tensors), self.scale_name)
        layer_scale = tensors.get(f"{linear.name}.{self.layer_scale_name}")
        return replace(self, scale_name=name, layer_scale_shape=(1,) * len(layer_scale.shape) if layer_scale else ())

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        name, scale_dtypes = linear.name, (FP8,) if self.form.row_scales else ("uint8", FP8_EXPONENT)
        specs = {
            f"{name}.{self.codes_name}": TensorSpec((linear.outputs, -(-linear.inputs // 2)), ("uint8", "int8")),
            f"{name}.{self.scale_name}": TensorSpec((linear.outputs, self.groups(linear)), scale_dtypes),
        }
        if self.form.row_scales:
            specs[f"{name}.{self.layer_scale_name}"] = TensorSpec(self.layer_scale_shape)
        return specs

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        if self.form.row_scales:
            self._layer_scale(linear, tensors)

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> GroupwiseRows:
        linear, outputs, inputs, is_nvfp4 = piece.linear, piece.outputs, piece.inputs, self.form.row_scales
        columns = range(inputs.start // 2, -(-inputs.stop // 2)) if inputs else range(0)
        codes = np.ascontiguousarray(tensors[f"{linear.name}.{self.codes_name}"].read(outputs, columns))
        scales = tensors[f"{linear.name}.{self.scale_name}"].read(outputs, self.stored_groups(piece)).view(np.uint8)
        assert isinstance(piece.form, Groupwise)
        return GroupwiseRows(
            piece.form,
            len(inputs),
            (BitPlane(codes.view(np.uint8)[:, None], 4),),
            self.by_block((_NVFP4_SCALES if is_nvfp4 else _MXFP4_SCALES)[scales], piece),
            row_scales=np.full(len(outputs), self._layer_scale(linear, tensors), np.float32) if is_nvfp4 else None,
        )

    def _layer_scale(self, linear: Linear, tensors: Tensors) -> float:
        stored = float(tensors[name := f"{linear.name}.{self.layer_scale_name}"].read().item())
        if not np.isfinite(stored) or (self.divides and not stored):
            raise damaged(name, f"is {stored}, which cannot be a layer's scale")
        return 1 / stored if self.divides else stored


MXFP4 = Fp4(Groupwise("mxfp4", 4, 32, "bfloat16", table=FP4_LEVELS), 32)
NVFP4 = Fp4(
    Groupwise("nvfp4", 4, 16, "bfloat16", table=FP4_LEVELS, row_scales=True), 16, layer_scale_name="weight_scale_2"
)


def read_mxfp4(settings: Config) -> list[Scheme]:
    """As gpt-oss has it. Only the experts are quantized, and `layers/stacked_experts.py` takes them apart."""
    return [MXFP4]
