"""Weights in FP8 (e4m3), held with the checkpoint's own bits and scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.word_order import packed, unpacked
from text_gen.layers.forms import FP8_BLOCK, Fp8, Fp8Rows

# The most weights that are widened at once.
_STRETCH_VALUES = 4 << 20


@dataclass(frozen=True)
class Float8:
    """A matrix, or a stack of them. It has the few methods of a tensor that weights need."""

    # The bits, since Triton has no e4m3 type before sm_89. Rows are padded, and in the order of `word_order`.
    codes: Tensor
    # float32, `(..., blocks of outputs, groups of inputs)`.
    scales: Tensor
    form: Fp8
    inputs: int

    @staticmethod
    def empty(shape: tuple[int, ...], form: Fp8, device: torch.device) -> "Float8":
        scales = torch.empty(*shape[:-2], *form.scale_shape(*shape[-2:]), dtype=torch.float32, device=device)
        codes = torch.empty(*shape[:-1], form.row_bytes(shape[-1]), dtype=torch.uint8, device=device)
        return Float8(codes, scales, form, shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def held_inputs(self) -> int:
        return self.inputs

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int) -> "Float8":
        """A matrix of a stack."""
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def index_select(self, dim: int, rows: Tensor) -> "Float8":
        scales = self.scales.index_select(dim, rows // self.form.block_outputs)
        return Float8(self.codes.index_select(dim, rows), scales, replace(self.form, block_outputs=1), self.inputs)

    def copy_rows(self, parts: Sequence[Fp8Rows]) -> None:
        for rows, part in zip(self.codes.split_with_sizes([len(part.codes) for part in parts]), parts, strict=True):
            stored = torch.from_numpy(np.require(part.codes, requirements="W")).to(rows.device)
            rows.copy_(packed(functional.pad(stored, (0, rows.shape[1] - self.inputs)), 8))
        scales = np.concatenate([part.scales for part in parts])
        self.scales.copy_(torch.from_numpy(scales[:: self.form.block_outputs]))

    def to(self, dtype: torch.dtype) -> Tensor:
        """The weights that these stand for."""
        outputs, inputs = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.form.block_outputs, -2).narrow(-2, 0, outputs)
        if self.form.grouped:
            scales = scales.repeat_interleave(FP8_BLOCK, -1).narrow(-1, 0, inputs)
        return (unpacked(self.codes, 8).narrow(-1, 0, inputs).view(torch.float8_e4m3fn).float() * scales).to(dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """In plain torch, and with the activations as they are."""
        stretch = max(_STRETCH_VALUES // max(self.inputs, 1) // FP8_BLOCK, 1) * FP8_BLOCK
        parts = zip(
            torch.split(self.codes, stretch), torch.split(self.scales, stretch // self.form.block_outputs), strict=True
        )
        biases = None if bias is None else torch.split(bias, stretch)
        products = [
            functional.linear(x, Float8(*part, self.form, self.inputs).to(x.dtype), biases[index] if biases else None)
            for index, part in enumerate(parts)
        ]
        return torch.cat(products, 1)
