"""Weights as small integers with a scale for each group and each input, rounded as the CPU's kernels round them.

Products widen the weights to the type of the activations, so only the weights lose precision.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.layers.forms import GROUP, IntegerRows, groups

# The most weights that are widened at once.
STRETCH_VALUES = 4 << 20
# Anything smaller counts as this large, so that its reciprocal stays finite.
_TINY = 1e-30
# The levels, negated, at which the search tries to put a 4-bit group's largest weight.
_REACHES = (8.0, 6.8, 7.0, 7.2, 7.4, 7.6, 7.8, 8.2, 8.4, 8.6, 8.8, 9.0)


@dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them. It has the few methods of a tensor that weights need."""

    # int8, padded to whole groups. With 4 bits, the low half of a byte comes first.
    levels: Tensor
    # bfloat16, `(..., outputs, groups)`.
    scales: Tensor
    # float32, `(..., inputs)`. With 8 bits they are 1.
    input_scales: Tensor
    bits: int

    @staticmethod
    def empty(shape: tuple[int, ...], bits: int, device: torch.device) -> "Quantized":
        *rows, inputs = shape
        levels = torch.empty(*rows, groups(inputs) * GROUP * bits // 8, dtype=torch.int8, device=device)
        scales = torch.empty(*rows, groups(inputs), dtype=torch.bfloat16, device=device)
        return Quantized(levels, scales, torch.empty(*rows[:-1], inputs, dtype=torch.float32, device=device), bits)

    @staticmethod
    def of(weights: Tensor, bits: int) -> "Quantized":
        quantized = Quantized.empty(weights.shape, bits, weights.device)
        quantized.fill(lambda: [(slice(None), weights)])
        return quantized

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
        return Quantized(self.levels[index], self.scales[index], input_scales, self.bits)

    def index_select(self, dim: int, rows: Tensor) -> "Quantized":
        return replace(self, levels=self.levels.index_select(dim, rows), scales=self.scales.index_select(dim, rows))

    def fill(self, stretches: Callable[[], Iterable[tuple[slice, Tensor]]]) -> None:
        """With 4 bits it goes twice through the stretches of rows."""
        if self.bits == 4:
            sums = torch.zeros_like(self.input_scales, dtype=torch.float64)
            for _, weights in stretches():
                sums += weights.abs().sum(-2, dtype=torch.float64)
            self.input_scales.copy_((sums / self.shape[-2]).float().clamp(min=_TINY).bfloat16())
        else:
            self.input_scales.fill_(1)
        for rows, weights in stretches():
            self[rows]._round(weights.float() / self.input_scales.unsqueeze(-2))

    def copy_rows(self, parts: Iterable[IntegerRows]) -> None:
        """Takes rows that are quantized already, one part after another."""
        first = 0
        for part in parts:
            rows = self[first : first + len(part.levels)]
            rows.levels.copy_(torch.from_numpy(part.levels.view("int8")))
            rows.scales.view(torch.int16).copy_(torch.from_numpy(part.scales.view("int16")))
            first += len(rows)
        self.input_scales.fill_(1)

    def to(self, dtype: torch.dtype) -> Tensor:
        levels = self.levels if self.bits == 8 else torch.stack([self.levels << 4 >> 4, self.levels >> 4], -1)
        grouped = levels.view(*self.scales.shape, GROUP) * self.scales.float().unsqueeze(-1)
        return (grouped.flatten(-2).narrow(-1, 0, self.inputs) * self.input_scales.unsqueeze(-2)).to(dtype)

    def _round(self, weights: Tensor) -> None:
        grouped = functional.pad(weights, (0, -self.inputs % GROUP)).reshape(*self.scales.shape, GROUP)
        largest = grouped.abs().amax(-1, keepdim=True).clamp(min=_TINY)
        scales = (largest / 127 if self.bits == 8 else _search_scales(grouped, largest)).bfloat16()
        top = 2 ** (self.bits - 1) - 1
        levels = (grouped * scales.float().reciprocal()).clamp_(-top - 1, top).round_().to(torch.int8).flatten(-2)
        self.levels.copy_(levels if self.bits == 8 else levels[..., ::2] & 15 | levels[..., 1::2] << 4)
        self.scales.copy_(scales[..., 0])


def multiply(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
    """In plain torch."""
    if isinstance(weight, Tensor):
        return functional.linear(x, weight, bias)
    stretch = max(STRETCH_VALUES // max(weight.inputs, 1), 1)
    parts = [slice(start, start + stretch) for start in range(0, max(len(weight), 1), stretch)]
    return torch.cat([multiply(x, weight[part].to(x.dtype), bias if bias is None else bias[part]) for part in parts], 1)


def _search_scales(grouped: Tensor, largest: Tensor) -> Tensor:
    """The reference of `search_scale` in the CPU's kernels, which gives the reasons."""
    peaks = torch.where((grouped == largest).any(-1, keepdim=True), -largest, largest)
    units = grouped / peaks
    importance = 0.25 + units.abs()
    best_gain, best_scale = torch.zeros_like(peaks), torch.full_like(peaks, 1 / _REACHES[0])
    for reach in _REACHES:
        levels = (units * reach).clamp_(-8, 7).round_()
        weighted = importance * levels
        cross = _sum(weighted * units)
        scale = cross / _sum(weighted * levels)
        is_better = cross * scale > best_gain
        best_gain, best_scale = (cross * scale).where(is_better, best_gain), scale.where(is_better, best_scale)
    return best_scale * peaks


def _sum(values: Tensor) -> Tensor:
    """In the CPU's order, so that near ties fall the same way."""
    while values.shape[-1] > 1:
        values = torch.add(*values.chunk(2, -1))
    return values
