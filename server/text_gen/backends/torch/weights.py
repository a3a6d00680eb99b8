"""A rank's weights on its device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.loading import STRETCH_VALUES, Fp8Values, IntegerValues, LoadedValues, Loader, MatrixValues
from text_gen.backends.torch import quantized
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.quantized import Quantized
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import Fp8, Integers
from text_gen.layers.latent import HeadLinear
from text_gen.layers.moe import MoE
from text_gen.layers.ops import Operation
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Activation, Matrix, Norm, Stack, find_all

HeldMatrix = torch.Tensor | Quantized | Float8


@dataclass(frozen=True)
class LinearWeights:
    weight: HeldMatrix
    bias: torch.Tensor | None = None

    def load(self, values: LoadedValues) -> None:
        if isinstance(values, Fp8Values):
            assert isinstance(self.weight, Float8)
            self.weight.copy_rows(values.parts)
        elif isinstance(values, IntegerValues):
            assert isinstance(self.weight, Quantized)
            self.weight.copy_rows(values.parts)
        elif isinstance(self.weight, Quantized):
            self.weight.fill(partial(_stretches, values, quantized.STRETCH_VALUES, self.weight.levels.device))
        else:
            assert isinstance(self.weight, torch.Tensor)
            for rows, weights in _stretches(values, STRETCH_VALUES, self.weight.device):
                self.weight[rows].copy_(weights)
        _fill(self.bias, values.bias)


@dataclass(frozen=True)
class NormWeights:
    # Both are float32.
    weight: torch.Tensor
    bias: torch.Tensor | None
    epsilon: float
    centered: bool


@dataclass(frozen=True)
class ExpertWeights:
    # Both are `(experts, outputs, inputs)`.
    up: HeldMatrix
    down: HeldMatrix
    activation: Activation
    gated: bool = True
    # Both are `(experts, outputs)`.
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None


class Weights:
    def __init__(self, model: Decoder, dtype: torch.dtype, device: torch.device) -> None:
        """Takes all the memory first, so that a model that does not fit says so before any file is read."""
        self.dtype, self.device = dtype, device
        self.linears: dict[Matrix, LinearWeights] = {}
        self.experts = {moe: self._experts(moe) for moe in find_all(MoE, model)}
        self.head_stacks = {own: self._heads(own) for own in find_all(HeadLinear, model) if own.matrices}
        for matrix in find_all(Matrix, model):
            if matrix not in self.linears:
                self.linears[matrix] = self._linear(matrix)
        self.norms = {norm: self._norm(norm) for norm in find_all(Norm, model)}
        self.vectors = {
            own: torch.empty(own.size, dtype=torch.float32, device=device) for own in find_all(Vector, model)
        }
        self.operations = find_all(Operation, model)

    def load(self, loader: Loader) -> None:
        for matrix, values in loader.matrices():
            self.linears[matrix].load(values)
        for norm, stored in loader.norms():
            _fill(self.norms[norm].weight, stored.weight)
            _fill(self.norms[norm].bias, stored.bias)
        for vector, floats in loader.vectors():
            _fill(self.vectors[vector], floats)

    def _linear(self, matrix: Matrix, *stack: int) -> LinearWeights:
        shape, form = (*stack, matrix.outputs, matrix.inputs), matrix.form
        empty = partial(torch.empty, dtype=torch.float32 if matrix.exact else self.dtype, device=self.device)
        bias = empty(shape[:-1]) if matrix.has_bias else None
        if isinstance(form, Fp8):
            return LinearWeights(Float8.empty(shape, form, self.device), bias)
        if isinstance(form, Integers):
            return LinearWeights(Quantized.empty(shape, form, self.device), bias)
        return LinearWeights(empty(shape), bias)

    def _experts(self, moe: MoE) -> ExpertWeights:
        up, down, first = self._stack(moe.up), self._stack(moe.down), moe.up.first
        return ExpertWeights(up.weight, down.weight, first.activation, first.gated, up.bias, down.bias)

    def _stack(self, stack: Stack) -> LinearWeights:
        """Each expert's matrix is a slice of the one that the grouped product reads."""
        own = self._linear(stack.first, stack.count)
        for index, matrix in enumerate(stack.matrices):
            self.linears[matrix] = LinearWeights(own.weight[index], None if own.bias is None else own.bias[index])
        return own

    def _heads(self, linear: HeadLinear) -> torch.Tensor:
        shape = len(linear.matrices), linear.matrices[0].outputs, linear.matrices[0].inputs
        stack = torch.empty(shape, dtype=self.dtype, device=self.device)
        self.linears |= {matrix: LinearWeights(stack[index]) for index, matrix in enumerate(linear.matrices)}
        return stack

    def _norm(self, norm: Norm) -> NormWeights:
        weight = torch.empty(norm.width, dtype=torch.float32, device=self.device)
        return NormWeights(weight, torch.empty_like(weight) if norm.bias else None, float(norm.epsilon), norm.centered)


def _stretches(values: MatrixValues, most: int, device: torch.device) -> Iterator[tuple[slice, torch.Tensor]]:
    """Moved as stored, so that the device does any conversion."""
    first = 0
    for part in values.parts:
        stretch = max(most // max(part.shape[1], 1), 1)
        for start in range(0, len(part) if part.size else 0, stretch):
            own = np.require(part[start : start + stretch], requirements="W")
            rows = torch.from_numpy(own).view(getattr(torch, values.dtype))
            if device.type == "cuda":
                # From pinned memory, one stretch travels while the next is read.
                rows = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)
            yield slice(first, first + len(rows)), rows.to(device, non_blocking=True)
            first += len(rows)


def _fill(target: torch.Tensor | None, values: NDArray[np.float32] | None) -> None:
    if target is not None and values is not None and values.size:
        target.copy_(torch.from_numpy(np.array(values)).to(target.device))
