"""The weights of `--quantize`: rotated, with a scale for each group and each input, and rounded as on the CPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.rounding import LEVELS, InputScales, rotate, round_groups
from text_gen.layers.forms import Integers
from text_gen.layers.groupwise import Groupwise


@dataclass(frozen=True, eq=False)
class Quantized(Packed):
    """Each block is held as its Hadamard transform."""

    # float32, `(..., inputs)`.
    input_scales: Tensor

    @staticmethod
    def unfilled(shape: tuple[int, ...], form: Integers, device: torch.device) -> "Quantized":
        zero, table = (0, LEVELS) if form.bits == 4 else (128, None)
        held = Packed.empty(
            shape, Groupwise(str(form), form.bits, form.group(shape[-1]), "bfloat16", zero, table), device
        )
        input_scales = torch.empty(*shape[:-2], shape[-1], dtype=torch.float32, device=device)
        return Quantized(**vars(held), input_scales=input_scales)

    @staticmethod
    def of(weights: Tensor, bits: int) -> "Quantized":
        quantized = Quantized.unfilled(weights.shape, Integers(bits), weights.device)
        quantized.fill(lambda: [(slice(0, weights.shape[-2]), weights)])
        return quantized

    @property
    def changes_inputs(self) -> bool:
        return True

    @property
    def held_inputs(self) -> int:
        return self.scales.shape[-1] * self.form.block

    def fill(self, stretches: Callable[[], Iterable[tuple[slice, Tensor]]]) -> None:
        """It goes twice through the stretches of rows."""
        if not self.codes.numel():
            self.input_scales.fill_(1)
            return
        measured = InputScales(self.shape, self.codes.device)
        for rows, weights in stretches():
            measured.add(rows.start, weights)
        self.input_scales.copy_(measured.scales())
        # Rotating both sides multiplies their product by the size of the group.
        factors = (self.input_scales * self.form.block).reciprocal().unsqueeze(-2)
        for rows, weights in stretches():
            scales, codes = round_groups(self._grouped(weights.float() * factors), self.form.bits)
            own = self._changed(lambda values: values[..., rows, :], ("codes", "scales"))  # noqa: B023
            own.store_codes(codes.flatten(-2).view(torch.uint8) ^ self.form.zero)
            own.scales.copy_(scales)

    def change_inputs(self, x: Tensor) -> Tensor:
        return self._rotated(x * self.input_scales).to(x.dtype)

    def as_stored(self, held: Tensor) -> Tensor:
        """The rotation's sums have few enough bits to be exact."""
        return self._rotated(held).narrow(-1, 0, self.inputs) * self.input_scales.unsqueeze(-2)

    def _grouped(self, values: Tensor) -> Tensor:
        padding = self.held_inputs - values.shape[-1]
        padded = functional.pad(values, (0, padding)) if padding else values
        return padded.reshape(*values.shape[:-1], self.scales.shape[-1], self.form.block)

    def _rotated(self, values: Tensor) -> Tensor:
        return (self._grouped(values) @ _hadamard(self.form.block, values.dtype, values.device)).flatten(-2)


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return rotate(torch.eye(size, dtype=dtype, device=device))
