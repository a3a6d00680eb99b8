"""A matrix or a stack of them on a device, in any form or in several, and its product in plain torch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.quantized import Quantized
from text_gen.layers.forms import Form, Fp8, Integers, Mixed
from text_gen.layers.groupwise import Groupwise

UniformMatrix = Tensor | Packed | Float8


@dataclass(frozen=True)
class Part:
    """Some rows of a matrix. In a stack, those rows of all the experts that have them in one form."""

    weight: UniformMatrix
    rows: slice
    # Each expert's index in `weight`, or -1, on the host and on the device. Both are None if all experts are there.
    indices: tuple[int, ...] | None = None
    device_indices: Tensor | None = None


@dataclass(frozen=True)
class MixedMatrix:
    """A matrix or a stack whose parts have different forms. Each is multiplied on its own."""

    # In the order of their first rows.
    parts: tuple[Part, ...]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.weight.nbytes for part in self.parts)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: int) -> "HeldMatrix":
        """A matrix of a stack."""
        indices = (part.indices[expert] if part.indices else expert for part in self.parts)
        own = [Part(part.weight[at], part.rows) for part, at in zip(self.parts, indices, strict=True) if at >= 0]
        return MixedMatrix(tuple(own), self.shape[1:]) if len(own) > 1 else own[0].weight

    def to(self, dtype: torch.dtype) -> Tensor:
        """The weights that a matrix stands for."""
        return torch.cat([part.weight.to(dtype) for part in self.parts])


HeldMatrix = UniformMatrix | MixedMatrix


def empty_matrix(form: Form, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> HeldMatrix:
    """Floats get `dtype`."""
    if not isinstance(form, Mixed):
        return _empty(form, shape, dtype, device)
    parts = (
        Part(_empty(own, (rows.stop - rows.start, shape[1]), dtype, device), rows) for own, rows in _runs(form, shape)
    )
    return MixedMatrix(tuple(parts), shape)


def empty_stack(forms: Sequence[Form], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> HeldMatrix:
    """`forms` has each expert's, and `shape` is that of one matrix."""
    members: dict[tuple[int, int, int, Form], list[int]] = defaultdict(list)
    for expert, form in enumerate(forms):
        for place, (own, rows) in enumerate(_runs(form, shape)):
            members[rows.start, place, rows.stop, own].append(expert)
    parts = []
    for (start, _, stop, form), experts in sorted(members.items(), key=lambda item: item[0][:2]):
        part = Part(_empty(form, (len(experts), stop - start, shape[1]), dtype, device), slice(start, stop))
        if len(experts) < len(forms):
            places = {expert: index for index, expert in enumerate(experts)}
            indices = tuple(places.get(expert, -1) for expert in range(len(forms)))
            part = replace(part, indices=indices, device_indices=torch.tensor(indices, dtype=torch.int32).to(device))
        parts.append(part)
    return MixedMatrix(tuple(parts), (len(forms), *shape)) if len(parts) > 1 else parts[0].weight


def parts_of(weight: HeldMatrix) -> tuple[Part, ...]:
    return weight.parts if isinstance(weight, MixedMatrix) else (Part(weight, slice(0, weight.shape[-2])),)


def sorted_by_block(weight: HeldMatrix) -> HeldMatrix:
    """See `Packed.sorted_by_block`. The result shares its memory with `weight`, which is of no more use."""
    if not isinstance(weight, MixedMatrix):
        return _sorted(weight)
    return replace(weight, parts=tuple(replace(part, weight=_sorted(part.weight)) for part in weight.parts))


def kind_of_matrix(weight: HeldMatrix) -> Hashable:
    """Matrices of one kind take the same kernels, and so do stacks of them."""
    if isinstance(weight, MixedMatrix):
        return frozenset((part.rows.start, part.indices is None, kind_of_matrix(part.weight)) for part in weight.parts)
    if isinstance(weight, Tensor):
        return tuple(weight.shape[-2:])
    return weight.shape[-2:], weight.form, type(weight).__name__, isinstance(weight, Packed) and weight.changes_inputs


def multiply(x: Tensor, weight: HeldMatrix, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Tensor):
        return functional.linear(x, weight, bias)
    if isinstance(weight, Float8):
        return weight.multiply(x, bias)
    if isinstance(weight, MixedMatrix):
        return torch.cat([multiply(x, part.weight, some_of(bias, part.rows)) for part in weight.parts], 1)
    x = weight.change_inputs(x)
    return torch.cat(
        [functional.linear(x, weight[rows].held().to(x.dtype), some_of(bias, rows)) for rows in weight.stretches()], 1
    )


def some_of(bias: Tensor | None, rows: slice) -> Tensor | None:
    return None if bias is None else bias[..., rows]


def _empty(form: Form, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> UniformMatrix:
    if isinstance(form, Fp8):
        return Float8.empty(shape, form, device)
    if isinstance(form, Groupwise):
        return Packed.empty(shape, form, device)
    if isinstance(form, Integers):
        return Quantized.unfilled(shape, form, device)
    return torch.empty(shape, dtype=dtype, device=device)


def _runs(form: Form, shape: tuple[int, ...]) -> list[tuple[Form, slice]]:
    runs, first = [], 0
    for own, count in form.parts if isinstance(form, Mixed) else [(form, shape[0])]:
        runs.append((own, slice(first, first := first + count)))
    return runs


def _sorted(weight: UniformMatrix) -> UniformMatrix:
    return weight.sorted_by_block() if isinstance(weight, Packed) else weight
