"""The forms in which back ends hold a matrix. Kernels know only these, and every file format is read into one."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The fewest weights along a row that share a scale in memory. A file's larger groups repeat their scale.
GROUP = 32
_LARGEST_GROUP = 128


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
    """Integers of 4 or 8 bits, with a bfloat16 scale for each group and a float32 scale for each input."""

    bits: int
    # Each group is held as its Hadamard transform, and 4 bits choose from a table of levels. That is how `--quantize`
    # rounds. A checkpoint's own integers are plain and signed.
    rotated: bool = True
    # The CPU rounds activations to 16 bits and not 8. It always does so for weights that are not rotated.
    wide_inputs: bool = False

    def __str__(self) -> str:
        return f"int{self.bits}"

    def nbytes(self, outputs: int, inputs: int, float_bytes: int) -> int:
        return outputs * (self.row_bytes(inputs) + 2 * self.row_scales(inputs)) + 4 * inputs

    def group(self, inputs: int) -> int:
        return math.gcd(groups(inputs) * GROUP, _LARGEST_GROUP) if self.rotated else GROUP

    def row_scales(self, inputs: int) -> int:
        return -(-inputs // self.group(inputs))

    def row_bytes(self, inputs: int) -> int:
        return groups(inputs) * GROUP * self.bits // 8


@dataclass(frozen=True)
class IntegerRows:
    """Rows that are in the form of `Integers` already, and not rotated. The scales of their inputs are 1."""

    # `(outputs, row_bytes)`, in two's complement. With 4 bits, the low half of a byte comes first.
    levels: NDArray[np.uint8]
    # bfloat16, `(outputs, groups)`.
    scales: NDArray[Any]


Form = Floats | Integers
# What a reader yields. Floats are `(outputs, inputs)` with contiguous rows, and a back end rounds them if need be.
Values = NDArray[Any] | IntegerRows
