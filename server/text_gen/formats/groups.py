"""What the formats share that have a scale for each group of a row's inputs."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.formats.settings import damaged, unsupported_setting
from text_gen.layers.groupwise import SMALLEST_BLOCK, Groupwise
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Linear, Piece

# Larger groups repeat their scale. That adds little, and lets ranks have nearly equal shares.
_LARGEST_BLOCK = 128
_RAGGED_BLOCK = 32


@dataclass(frozen=True)
class Grouped:
    form: Groupwise
    # None if a whole row has one scale.
    group_size: int | None

    @property
    def granularity(self) -> Granularity:
        return Granularity(inputs=_RAGGED_BLOCK if self.form.scattered_blocks else self.form.block)

    def groups(self, linear: Linear) -> int:
        return -(-linear.inputs // (self.group_size or linear.inputs))

    def fitted(self, linear: Linear, scales: Tensor | None, *, scattered: bool = False, **changes: Any) -> Self:
        """With the form of this layer, whose scales stay in the type that they are stored in."""
        dtype = scales.dtype if scales and scales.dtype in FLOATS else self.form.scale_dtype
        size = self.group_size if self.groups(linear) > 1 else None
        return replace(self, form=_form(self.form, str(self.form), size, linear.inputs, dtype, scattered), **changes)

    def stored_groups(self, piece: Piece) -> range:
        """Those that the piece's inputs may belong to."""
        if self.form.scattered_blocks:
            return range(self.groups(piece.linear))
        size = self.group_size or piece.linear.inputs
        return range(piece.inputs.start // size, -(-piece.inputs.stop // size)) if piece.inputs else range(0)

    def by_block(self, values: NDArray[Any], piece: Piece) -> NDArray[Any]:
        """From a column for each of `stored_groups` to one for each block."""
        form, size = piece.form, self.group_size or piece.linear.inputs
        assert isinstance(form, Groupwise)
        if form.block == size:
            return values
        inputs = range(piece.linear.inputs) if form.scattered_blocks else piece.inputs
        return values.take(np.arange(inputs.start, inputs.stop, form.block) // size - inputs.start // size, axis=1)

    def block_indices(self, name: str, groups: NDArray[Any], linear: Linear) -> NDArray[np.int32]:
        """For all inputs, from the group of each. Act-order sorts the inputs, and then cuts them into groups."""
        order, places = np.argsort(groups, kind="stable"), np.arange(linear.inputs, dtype=np.int32)
        if not np.array_equal(groups[order], places // (size := self.group_size or linear.inputs)):
            raise damaged(name, f"does not put {size} inputs into each group from 0 to {self.groups(linear) - 1}")
        indices = np.empty_like(places)
        indices[order] = places // self.form.block
        return indices


def block_size(*sizes: int) -> int:
    """The largest that divides them all."""
    return math.gcd(_LARGEST_BLOCK, *sizes)


def group_size(settings: Config, name: str = "group_size") -> int | None:
    if settings.fields.get(name) == -1:
        return None
    if (size := settings.count(name)) % SMALLEST_BLOCK:
        raise unsupported_setting(settings, name, f"multiples of {SMALLEST_BLOCK}")
    return size


def integers(name: str, bits: int, *, zero_points: bool) -> Groupwise:
    """Unsigned codes. Without zero points, zero is in the middle of their range."""
    zero = 0 if zero_points else 1 << bits - 1
    return Groupwise(name, bits, _LARGEST_BLOCK, "float16", zero, zero_points=zero_points)


# A model may have 50,000 layers, with a few forms among them. Forms compare equal whatever their names.
@cache
def _form(form: Groupwise, name: str, size: int | None, inputs: int, dtype: str, scattered: bool) -> Groupwise:
    block = block_size(size) if size else max(block_size(inputs), _RAGGED_BLOCK)
    count = -(-inputs // block) if scattered and size else None
    return replace(form, block=block, scale_dtype=dtype, scattered_blocks=count)
