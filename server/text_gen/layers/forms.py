"""The forms in which back ends hold a matrix. Kernels know only these, and every file format is read into one."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from text_gen.layers.groupwise import Groupwise, GroupwiseRows

# The fewest weights along a row that share a scale in `Integers`.
GROUP = 32
_LARGEST_GROUP = 128
# The side of a block of FP8 weights that share a scale.
FP8_BLOCK = 128
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def groups(inputs: int) -> int:
    """The last is padded."""
    return -(-inputs // GROUP)


@dataclass(frozen=True)
class Floats:
    """In the type that `--dtype` and the device decide."""

    def __str__(self) -> str:
        return "floats"

    def nbytes(self, outputs: int, inputs: int, float_bytes: int) -> int:
        return outputs * inputs * float_bytes


@dataclass(frozen=True)
class Integers:
    """What `--quantize` rounds to: 4 or 8 bits, with a bfloat16 scale for each group and a float32 one for each input.

    Each group is held as its Hadamard transform, and 4 bits choose from a table of levels.
    """

    bits: int
    # The CPU rounds activations to 16 bits and not 8.
    wide_inputs: bool = False

    def __str__(self) -> str:
        return f"int{self.bits}"

    def nbytes(self, outputs: int, inputs: int, float_bytes: int) -> int:
        return outputs * (self.row_bytes(inputs) + 2 * self.row_scales(inputs)) + 4 * inputs

    def group(self, inputs: int) -> int:
        return math.gcd(groups(inputs) * GROUP, _LARGEST_GROUP)

    def row_scales(self, inputs: int) -> int:
        return -(-inputs // self.group(inputs))

    def row_bytes(self, inputs: int) -> int:
        return groups(inputs) * GROUP * self.bits // 8


@dataclass(frozen=True)
class Fp8:
    """Floats of 8 bits (e4m3) with float32 scales."""

    # How many rows share their scales: 1 or `FP8_BLOCK`.
    block_outputs: int = 1
    # Whether a row has a scale for each `FP8_BLOCK` inputs, or one for all.
    grouped: bool = False

    def __str__(self) -> str:
        return "fp8"

    def nbytes(self, outputs: int, inputs: int, float_bytes: int) -> int:
        return outputs * self.row_bytes(inputs) + 4 * math.prod(self.scale_shape(outputs, inputs))

    def row_bytes(self, inputs: int) -> int:
        """A GPU reads 16 weights at once."""
        return -(-inputs // 16) * 16

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // self.block_outputs), -(-inputs // FP8_BLOCK) if self.grouped else 1


@dataclass(frozen=True)
class Fp8Rows:
    """Each row has scales of its own, so rows from any part of any layer can be stacked."""

    # `(outputs, inputs)`, the bits of each value.
    codes: NDArray[np.uint8]
    # `(outputs, 1)`, or with a column for each `FP8_BLOCK` inputs.
    scales: NDArray[np.float32]

    def widened(self) -> NDArray[np.float32]:
        (outputs, inputs), stretch = self.codes.shape, 64
        values = np.empty((outputs, inputs), np.float32)
        # In stretches, since `take` copies its indices into 64 bits.
        for start in range(0, outputs, stretch):
            rows = slice(start, start + stretch)
            scales = self.scales[rows]
            scales = scales.repeat(FP8_BLOCK, axis=1)[:, :inputs] if scales.shape[1] > 1 else scales
            np.multiply(_FP8_VALUES.take(self.codes[rows]), scales, out=values[rows])
        return values


@dataclass(frozen=True)
class Mixed:
    """That of a matrix whose rows have several forms, as Q, K and V have in most GGUF files. See `Matrix.parts`."""

    # Each with its number of rows.
    parts: tuple[tuple["Form", int], ...]

    def __str__(self) -> str:
        return str(max(self.parts, key=lambda part: part[1])[0])

    def nbytes(self, outputs: int, inputs: int, float_bytes: int) -> int:
        return sum(form.nbytes(rows, inputs, float_bytes) for form, rows in self.parts)


Form = Floats | Integers | Groupwise | Fp8 | Mixed
# What a reader yields. Floats are `(outputs, inputs)` with contiguous rows, and a back end rounds them if need be.
Values = NDArray[Any] | GroupwiseRows | Fp8Rows
