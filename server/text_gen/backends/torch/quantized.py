"""Weights as small integers with a scale for each group and each input, rounded as the CPU's kernels round them.

Products widen the weights to the type of the activations, so only the weights lose precision.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.rounding import InputScales, levels_of, rotate, round_groups
from text_gen.backends.torch.word_order import halves, packed, unpacked
from text_gen.layers.forms import IntegerRows, Integers

# The most weights that are widened at once.
STRETCH_VALUES = 4 << 20


@dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them. It has the few methods of a tensor that weights need."""

    # Bytes, padded to whole groups and in the order of `word_order`. 4 bits are a code if they are rotated.
    levels: Tensor
    # bfloat16, `(..., outputs, groups)`.
    scales: Tensor
    # float32, `(..., inputs)`. They are 1 unless the weights are rotated.
    input_scales: Tensor
    form: Integers

    @staticmethod
    def empty(shape: tuple[int, ...], form: Integers, device: torch.device) -> "Quantized":
        *rows, inputs = shape
        levels = torch.empty(*rows, form.row_bytes(inputs), dtype=torch.int8, device=device)
        scales = torch.empty(*rows, form.row_scales(inputs), dtype=torch.bfloat16, device=device)
        return Quantized(levels, scales, torch.empty(*rows[:-1], inputs, dtype=torch.float32, device=device), form)

    @staticmethod
    def of(weights: Tensor, bits: int) -> "Quantized":
        quantized = Quantized.empty(weights.shape, Integers(bits), weights.device)
        quantized.fill(lambda: [(slice(0, weights.shape[-2]), weights)])
        return quantized

    @property
    def group(self) -> int:
        return self.form.group(self.inputs)

    @property
    def layout(self) -> tuple[str, int, int]:
        """As Triton's kernels take it: the encoding, and how many outputs and inputs share a scale."""
        return "table4" if self.form.rotated and self.form.bits == 4 else f"int{self.form.bits}", 1, self.group

    @property
    def inputs(self) -> int:
        return self.input_scales.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.levels.shape[:-1], self.inputs)

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, index: int | slice) -> "Quantized":
        """Matrices of a stack, or rows of a matrix."""
        input_scales = self.input_scales[index] if self.levels.dim() > 2 else self.input_scales
        return Quantized(self.levels[index], self.scales[index], input_scales, self.form)

    def index_select(self, dim: int, rows: Tensor) -> "Quantized":
        return replace(self, levels=self.levels.index_select(dim, rows), scales=self.scales.index_select(dim, rows))

    def fill(self, stretches: Callable[[], Iterable[tuple[slice, Tensor]]]) -> None:
        """It goes twice through the stretches of rows."""
        if not self.levels.numel():
            self.input_scales.fill_(1)
            return
        measured = InputScales(self.shape, self.levels.device)
        for rows, weights in stretches():
            measured.add(rows.start, weights)
        self.input_scales.copy_(measured.scales())
        # Rotating both sides multiplies their product by the size of the group.
        factors = (self.input_scales * self.group).reciprocal().unsqueeze(-2)
        for rows, weights in stretches():
            scales, codes = round_groups(self._grouped(weights.float() * factors), self.form.bits)
            self.levels[..., rows, :] = packed(codes.flatten(-2), self.form.bits)
            self.scales[..., rows, :] = scales

    def copy_rows(self, parts: Iterable[IntegerRows]) -> None:
        """Takes rows that are quantized already, one part after another."""
        first = 0
        for part in parts:
            rows = self[first : first + len(part.levels)]
            levels, stretch = torch.from_numpy(part.levels.view("int8")), max(STRETCH_VALUES // max(self.inputs, 1), 1)
            for source, target in zip(torch.split(levels, stretch), torch.split(rows.levels, stretch), strict=True):
                stored = source.to(target.device)
                target.copy_(packed(stored if self.form.bits == 8 else halves(stored), self.form.bits))
            rows.scales.view(torch.int16).copy_(torch.from_numpy(part.scales.view("int16")))
            first += len(rows)
        self.input_scales.fill_(1)

    def to(self, dtype: torch.dtype) -> Tensor:
        """The weights that these stand for. The rotation's sums have few enough bits to be exact."""
        weights = self.held()
        if self.form.rotated:
            weights = self._rotated(weights).narrow(-1, 0, self.inputs) * self.input_scales.unsqueeze(-2)
        return weights.to(dtype)

    def held(self) -> Tensor:
        """The weights in float32 and still rotated, to be multiplied with what `rotate` gives."""
        levels = unpacked(self.levels, self.form.bits)
        levels = levels_of(levels & 15) if self.form.rotated and self.form.bits == 4 else levels
        weights = (levels.view(*self.scales.shape, self.group) * self.scales.float().unsqueeze(-1)).flatten(-2)
        return weights if self.form.rotated else weights.narrow(-1, 0, self.inputs)

    def rotate(self, x: Tensor, matrices: Tensor | None = None) -> Tensor:
        """Changes activations as the weights were changed. In a stack, `matrices` says which one each row meets."""
        if not self.form.rotated:
            return x
        return self._rotated(x * (self.input_scales if matrices is None else self.input_scales[matrices])).to(x.dtype)

    def _grouped(self, values: Tensor) -> Tensor:
        padding = -values.shape[-1] % self.group
        padded = functional.pad(values, (0, padding)) if padding else values
        return padded.reshape(*values.shape[:-1], self.scales.shape[-1], self.group)

    def _rotated(self, values: Tensor) -> Tensor:
        return (self._grouped(values) @ _hadamard(self.group, values.dtype, values.device)).flatten(-2)


def multiply(x: Tensor, weight: Tensor | Quantized | Float8, bias: Tensor | None = None) -> Tensor:
    """In plain torch."""
    if isinstance(weight, Tensor):
        return functional.linear(x, weight, bias)
    if isinstance(weight, Float8):
        return weight.multiply(x, bias)
    x, stretch = weight.rotate(x), max(STRETCH_VALUES // max(weight.inputs, 1), 1)
    parts = [slice(start, start + stretch) for start in range(0, max(len(weight), 1), stretch)]
    return torch.cat(
        [multiply(x, weight[part].held().to(x.dtype), bias if bias is None else bias[part]) for part in parts], 1
    )


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return rotate(torch.eye(size, dtype=dtype, device=device))
