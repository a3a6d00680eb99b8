"""Group-wise quantization: the one form that GGUF's types, GPTQ, AWQ, INT8, FP4 and NF4 are all read into.

    weight = row_scale * (scale * multiplier * (level(code) - zero_point) - offset * offset_multiplier)

A block of inputs shares `scale`, `zero_point` and `offset`, and a group within it shares the multipliers. A format
has only some of these terms. Each is held in the type that the file has, so nothing is rounded again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 256
# Back ends hold a row's codes in whole chunks of this many.
_CHUNK = 32
# The values of FP4 (e2m1), doubled so that they are integers. Scales are halved to match.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Groupwise:
    # What users call it, such as Q4_K or gptq. Back ends do not look at it.
    name: str = field(compare=False)
    # Of a code: 2, 3, 4, 5, 6 or 8.
    bits: int
    # A power of two from `SMALLEST_BLOCK` to `LARGEST_BLOCK`. A file's other sizes repeat their scales.
    block: int
    # float16, bfloat16 or float32. Offsets have it too.
    scale_dtype: str
    # A code's level is `code - zero`, or with 4 bits it may be `table[code]`.
    zero: int = 0
    table: tuple[float, ...] | None = None
    zero_points: bool = False
    offsets: bool = False
    # 16 or 32, if there are multipliers. Offsets then have them too.
    group: int | None = None
    # With 4, both multipliers are from 0 to 15, and share a byte in memory.
    multiplier_bits: int = 8
    row_scales: bool = False
    # GPTQ's act-order: each input names its block, and every rank holds this many blocks' scales.
    scattered_blocks: int | None = None
    # The CPU rounds activations to 16 bits. Otherwise it may take 8, as llama.cpp does, which is about twice as quick.
    wide_inputs: bool = True

    def __str__(self) -> str:
        return self.name

    @property
    def levels(self) -> NDArray[np.float32]:
        """By code."""
        return np.array(self.table or np.arange(1 << self.bits) - self.zero, np.float32)

    def blocks(self, inputs: int) -> int:
        """The last is padded."""
        return self.scattered_blocks or -(-inputs // self.block)

    def nbytes(self, outputs: int, inputs: int, float_bytes: int) -> int:
        padded = -(-inputs // self.block) * self.block
        floats = (4 if self.scale_dtype == "float32" else 2) * (1 + self.offsets)
        multipliers = padded // self.group * (1 + self.offsets) * self.multiplier_bits // 8 if self.group else 0
        row = (
            -(-padded // _CHUNK) * _CHUNK * self.bits // 8
            + self.blocks(inputs) * (floats + self.zero_points)
            + multipliers
        )
        return outputs * (row + 4 * self.row_scales) + 4 * inputs * bool(self.scattered_blocks)

    def starting_at(self, first: int) -> "Groupwise":
        """That of a rank's share whose first input may be inside a block, though not inside a group."""
        return self if self.scattered_blocks else replace(self, block=math.gcd(self.block, first))


@dataclass(frozen=True)
class BitPlane:
    """Some bits of each code, as the file packs them, so that a back end unpacks them only once.

    Each `run` bytes hold `8 // width * run` codes. Byte `j` of them has code `j` in its lowest bits, then code
    `run + j`, and so on. With a `run` of 1, that is the usual order from the low bits up.
    """

    # `(outputs, any number, bytes)`, where a row's bytes are its last two dimensions and the last is contiguous and
    # holds whole runs. It may be a view of a mapped file, and may go on past the last input.
    data: NDArray[np.uint8]
    # 1, 2, 4 or 8.
    width: int
    run: int = 1
    # Each value is XORed with this, which turns two's complement into an unsigned code.
    flip: int = 0

    def unpacked(self) -> NDArray[np.uint8]:
        outputs, parts, size = self.data.shape
        runs = self.data.reshape(outputs, parts, size // self.run, 1, self.run)
        values = runs >> np.arange(0, 8, self.width, dtype=np.uint8)[:, None] & np.uint8((1 << self.width) - 1)
        return np.asarray(values.reshape(outputs, parts * size * 8 // self.width) ^ np.uint8(self.flip), np.uint8)


@dataclass(frozen=True)
class GroupwiseRows:
    """Rows as a reader yields them. The arrays may have any strides, and those that the form lacks are None."""

    form: Groupwise
    inputs: int
    # The lowest bits first. They may be wider than the form's bits, if the codes are not.
    planes: tuple[BitPlane, ...]
    # These three are `(outputs, blocks)`.
    scales: NDArray[Any]
    zero_points: NDArray[np.uint8] | None = None
    offsets: NDArray[Any] | None = None
    # Both are `(outputs, groups)`. Those of the offsets are not negative.
    multipliers: NDArray[np.int8] | None = None
    offset_multipliers: NDArray[np.int8] | None = None
    # `(outputs,)`.
    row_scales: NDArray[np.float32] | None = None
    # `(inputs,)`, if the blocks are scattered.
    block_indices: NDArray[np.int32] | None = None

    def __len__(self) -> int:
        return len(self.scales)

    def codes(self) -> NDArray[np.uint8]:
        """`(outputs, inputs)`."""
        codes, shift = np.zeros((len(self), self.inputs), np.uint8), 0
        for plane in self.planes:
            codes |= plane.unpacked()[:, : self.inputs] << np.uint8(shift)
            shift += plane.width
        return codes

    def take_outputs(self, rows: slice | NDArray[np.intp]) -> "GroupwiseRows":
        planes = tuple(replace(plane, data=plane.data[rows]) for plane in self.planes)
        changed = self._changed(lambda values: values[rows], *_BY_BLOCK, *_BY_GROUP, "row_scales")
        return replace(self, planes=planes, **changed)

    def take_inputs(self, part: range, form: Groupwise) -> "GroupwiseRows":
        """In `form`, which may have smaller blocks than these rows, so that one starts where `part` does."""
        if form == self.form and part.start == 0 and not form.scattered_blocks and len(part) == self.inputs:
            return self
        planes = (BitPlane(np.ascontiguousarray(self.codes()[:, None, part.start : part.stop]), 8),)
        if self.block_indices is not None:
            indices = self.block_indices[part.start : part.stop]
            return replace(self, inputs=len(part), planes=planes, block_indices=indices)
        starts = part.start + np.arange(form.blocks(len(part))) * form.block
        changed = self._changed(lambda values: values[:, starts // self.form.block], *_BY_BLOCK)
        if form.group:
            groups = np.arange(part.start, part.start + len(starts) * form.block, form.group) // form.group
            changed |= self._changed(lambda values: values.take(groups, 1, mode="clip"), *_BY_GROUP)
        return replace(self, form=form, inputs=len(part), planes=planes, **changed)

    def widened(self) -> NDArray[np.float32]:
        """The reference implementation of the form."""
        values, stretch = np.empty((len(self), self.inputs), np.float32), 64
        # In stretches, since indexing makes copies many times the size of the codes.
        for start in range(0, len(self), stretch):
            values[start : start + stretch] = self.take_outputs(slice(start, start + stretch))._widened()
        return values

    def _widened(self) -> NDArray[np.float32]:
        inputs = np.arange(self.inputs)
        blocks = inputs // self.form.block if self.block_indices is None else self.block_indices

        def by_input(by_block: NDArray[Any], by_group: NDArray[np.int8] | None = None) -> NDArray[np.float32]:
            values = by_block.astype(np.float32)[:, blocks]
            return values if by_group is None else values * by_group[:, inputs // (self.form.group or 1)]

        values = self.form.levels[self.codes()]
        if self.zero_points is not None:
            values -= by_input(self.zero_points)
        values *= by_input(self.scales, self.multipliers)
        if self.offsets is not None:
            values -= by_input(self.offsets, self.offset_multipliers)
        return values if self.row_scales is None else values * self.row_scales[:, None]

    def _changed(self, change: Callable[[NDArray[Any]], NDArray[Any]], *names: str) -> dict[str, Any]:
        return {name: change(values) for name in names if (values := getattr(self, name)) is not None}


_BY_BLOCK = ("scales", "zero_points", "offsets")
_BY_GROUP = ("multipliers", "offset_multipliers")
