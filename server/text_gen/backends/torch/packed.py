"""Weights in a `Groupwise` form, with the checkpoint's own codes and scales.

Products widen the weights to the type of the activations, which are not quantized.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.word_order import ROW_STEP, packed, split_bytes, unpacked
from text_gen.layers.groupwise import Groupwise, GroupwiseRows

# The most weights that are unpacked or widened at once.
STRETCH_VALUES = 4 << 20


def plane_widths(bits: int) -> tuple[int, int]:
    """The low and the high bits of a code. Each part is a power of two, so that no field crosses a word."""
    low = 1 << bits.bit_length() - 1
    return low, bits - low


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix, or a stack of them. It has the few methods of a tensor that weights need."""

    form: Groupwise
    inputs: int
    # Both are bytes in the order of `word_order`, with the bits that `plane_widths` gives them.
    codes: Tensor
    high_bits: Tensor | None
    # These three are `(..., outputs, blocks)`.
    scales: Tensor
    offsets: Tensor | None
    zero_points: Tensor | None
    # `(..., outputs, groups)`. With offsets, the upper half of each value is the offset's multiplier.
    multipliers: Tensor | None
    # `(..., outputs, 1)`.
    row_scales: Tensor | None
    # Both are `(..., inputs)`. `sorted_by_block` turns the first into the second, which has each column's input.
    block_indices: Tensor | None
    order: Tensor | None

    @staticmethod
    def empty(shape: tuple[int, ...], form: Groupwise, device: torch.device) -> "Packed":
        *rows, inputs = shape

        def by_row(width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(*rows, width, dtype=dtype, device=device)

        padded, blocks = -(-inputs // form.block) * form.block, form.blocks(inputs)
        (low, high), width = plane_widths(form.bits), -(-padded // ROW_STEP) * ROW_STEP
        floats = getattr(torch, form.scale_dtype)
        pairs = torch.int16 if form.offsets and form.multiplier_bits == 8 else torch.int8
        return Packed(
            form,
            inputs,
            by_row(width * low // 8, torch.uint8),
            by_row(width * high // 8, torch.uint8) if high else None,
            by_row(blocks, floats),
            by_row(blocks, floats) if form.offsets else None,
            by_row(blocks, torch.uint8) if form.zero_points else None,
            by_row(padded // form.group, pairs) if form.group else None,
            by_row(1, torch.float32) if form.row_scales else None,
            torch.empty(*rows[:-1], inputs, dtype=torch.int32, device=device) if form.scattered_blocks else None,
            None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    @property
    def changes_inputs(self) -> bool:
        """Whether `change_inputs` does anything."""
        return self.order is not None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice) -> Self:
        """Matrices of a stack, or rows of a matrix."""
        return self._changed(lambda values: values[index], _BY_ROW + _BY_INPUT * (self.codes.dim() > 2))

    def index_select(self, dim: int, rows: Tensor) -> Self:
        return self._changed(lambda values: values.index_select(dim, rows), _BY_ROW)

    def stretches(self) -> Iterator[slice]:
        """Of a matrix's rows."""
        stretch = max(STRETCH_VALUES // max(self.inputs, 1), 1)
        return (slice(start, start + stretch) for start in range(0, max(len(self), 1), stretch))

    def copy_rows(self, parts: Iterable[GroupwiseRows]) -> None:
        """Bytes travel as the file has them, and the device puts them in order."""
        first = 0
        for part in parts:
            own, first = self[first : first + len(part)], first + len(part)
            if self.block_indices is not None and part.block_indices is not None:
                self.block_indices.copy_(self._sent(part.block_indices, "int32"))
            for rows in own.stretches() if own.codes.numel() else ():
                own[rows]._copy(part.take_outputs(rows))

    def store_codes(self, codes: Tensor) -> None:
        """From a byte for each weight."""
        low, high = plane_widths(self.form.bits)
        codes = functional.pad(codes, (0, self.codes.shape[-1] * 8 // low - codes.shape[-1]))
        self.codes.copy_(packed(codes & (1 << low) - 1 if high else codes, low))
        if self.high_bits is not None:
            self.high_bits.copy_(packed(codes >> low, high))

    def sorted_by_block(self) -> Self:
        """Puts scattered blocks together in place, so that a product need not look up a scale for each weight.

        That takes blocks of the full size, which a rank with only some of the inputs does not have.
        """
        if self.block_indices is None or self.form.group or self.scales.shape[-1] != -(-self.inputs // self.form.block):
            return self
        blocks, order = self.block_indices.sort(stable=True)
        if not self._are_whole_blocks(blocks):
            return self
        form = replace(self.form, scattered_blocks=None)
        result = replace(self, form=form, block_indices=None, order=self.block_indices.copy_(order))
        for matrix in [result[index] for index in range(len(self))] if self.codes.dim() > 2 else [result]:
            assert matrix.order is not None
            for rows in matrix.stretches():
                matrix[rows].store_codes(matrix[rows]._unpacked().index_select(1, matrix.order))
        return result

    def to(self, dtype: torch.dtype) -> Tensor:
        """The weights that these stand for."""
        return self.as_stored(self.held()).to(dtype)

    def held(self) -> Tensor:
        """The weights in float32, to be multiplied with what `change_inputs` gives."""
        form, codes = self.form, self._unpacked()
        values = _table(form.table, codes.device)[codes.int()] if form.table else codes.float().sub_(form.zero)
        # Each term has a value for every `size` inputs.
        size = 1 if form.scattered_blocks else form.group or form.block
        count = -(-self.inputs // size)
        values = values.narrow(-1, 0, count * size).reshape(*values.shape[:-1], count, size)

        def spread(by_block: Tensor, by_group: Tensor | None = None) -> Tensor:
            terms = by_block.float()
            if self.block_indices is not None:
                terms = terms.take_along_dim(self.block_indices.long().unsqueeze(-2), -1)
            elif form.group:
                terms = terms.repeat_interleave(form.block // size, -1).narrow(-1, 0, count)
            if form.group and by_group is not None:
                terms = terms * by_group.repeat_interleave(form.group // size, -1).narrow(-1, 0, count)
            return terms.unsqueeze(-1)

        multipliers, offset_multipliers = self.multipliers, None
        if multipliers is not None and form.offsets:
            mask = (1 << form.multiplier_bits) - 1
            multipliers, offset_multipliers = (multipliers & mask).char(), multipliers >> form.multiplier_bits & mask
        if self.zero_points is not None:
            values.sub_(spread(self.zero_points))
        values.mul_(spread(self.scales, multipliers))
        if self.offsets is not None:
            values.sub_(spread(self.offsets, offset_multipliers))
        values = values.flatten(-2).narrow(-1, 0, self.held_inputs)
        return values if self.row_scales is None else values * self.row_scales

    @property
    def held_inputs(self) -> int:
        """The width of `held`."""
        return self.inputs

    def change_inputs(self, x: Tensor) -> Tensor:
        """Does to activations what was done to the columns of a matrix."""
        return x if self.order is None else x.index_select(-1, self.order)

    def as_stored(self, held: Tensor) -> Tensor:
        """Undoes that, in rows of `held`."""
        if self.order is None:
            return held
        return torch.empty_like(held).scatter_(-1, self.order.long().unsqueeze(-2).expand_as(held), held)

    def _are_whole_blocks(self, sorted_indices: Tensor) -> bool:
        return bool((sorted_indices == torch.arange(self.inputs, device=self.codes.device) // self.form.block).all())

    def _copy(self, rows: GroupwiseRows) -> None:
        codes, shift = self.codes.new_zeros(len(rows), self.inputs), 0
        for plane in rows.planes:
            values = split_bytes(self._sent(plane.data, "uint8").flatten(1), plane.width, plane.run)
            codes |= (values.narrow(1, 0, self.inputs) ^ plane.flip) << shift
            shift += plane.width
        self.store_codes(codes)
        multipliers: NDArray[Any] | None = rows.multipliers
        if multipliers is not None and rows.offset_multipliers is not None:
            multipliers = rows.offset_multipliers.astype(np.int16) << self.form.multiplier_bits | multipliers.view("u1")
        row_scales = None if rows.row_scales is None else rows.row_scales[:, None]
        for target, source in (
            (self.scales, rows.scales),
            (self.offsets, rows.offsets),
            (self.zero_points, rows.zero_points),
            (self.multipliers, multipliers),
            (self.row_scales, row_scales),
        ):
            if target is not None and source is not None:
                terms = self._sent(source, str(target.dtype).removeprefix("torch."))
                target.copy_(functional.pad(terms, (0, target.shape[1] - terms.shape[1])))

    def _sent(self, values: NDArray[Any], dtype: str) -> Tensor:
        # As integers, since torch does not take NumPy's bfloat16.
        own = np.array(values, dtype, order="C")
        return torch.from_numpy(own.view(f"i{own.itemsize}")).view(getattr(torch, dtype)).to(self.codes.device)

    def _unpacked(self) -> Tensor:
        low, high = plane_widths(self.form.bits)
        codes = unpacked(self.codes, low)
        return codes if self.high_bits is None else codes | unpacked(self.high_bits, high) << low

    def _changed(self, change: Callable[[Tensor], Tensor], names: tuple[str, ...]) -> Self:
        changed: dict[str, Any] = {name: change(own) for name in names if (own := vars(self).get(name)) is not None}
        return replace(self, **changed)


_BY_ROW = ("codes", "high_bits", "scales", "offsets", "zero_points", "multipliers", "row_scales")
_BY_INPUT = ("block_indices", "order", "input_scales")


@cache
def _table(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """It is filled on the device, since a step may be the first to ask for it, and a step must not wait for a copy."""
    return torch.stack([torch.full((), level, dtype=torch.float32, device=device) for level in levels])
