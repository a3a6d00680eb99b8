"""A rank's weights on its device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends import loading
from text_gen.backends.loading import (
    Fp8Values,
    GroupwiseValues,
    LoadedValues,
    Loader,
    MatrixValues,
    MixedValues,
)
from text_gen.backends.torch import packed
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.matrices import (
    HeldMatrix,
    MixedMatrix,
    empty_matrix,
    empty_stack,
    parts_of,
    sorted_by_block,
)
from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.quantized import Quantized
from text_gen.layers.blocks import AddPositions
from text_gen.layers.decoder import Decoder, Vocabulary
from text_gen.layers.latent import HeadLinear
from text_gen.layers.moe import MoE
from text_gen.layers.ops import Operation
from text_gen.layers.per_layer_inputs import PerLayerInput
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Activation, Matrix, Norm, Stack, find_all


@dataclass(frozen=True)
class LinearWeights:
    weight: HeldMatrix
    bias: torch.Tensor | None = None

    def load(self, values: LoadedValues) -> None:
        _load(self.weight, values)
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
        self._view_experts()
        self.head_stacks = {own: self._heads(own) for own in find_all(HeadLinear, model) if own.matrices}
        for matrix in find_all(Matrix, model):
            if matrix not in self.linears:
                self.linears[matrix] = self._linear(matrix)
        self.norms = {norm: self._norm(norm) for norm in find_all(Norm, model)}
        self.vectors = {
            own: torch.empty(own.size, dtype=torch.float32, device=device) for own in find_all(Vector, model)
        }
        self.operations = find_all(Operation, model)
        vocabularies = find_all(Vocabulary, model)
        self.output_heads = [own.head for own in vocabularies]
        sources: list[AddPositions | PerLayerInput] = [
            *find_all(AddPositions, model),
            *find_all(PerLayerInput, model),
        ]
        # Those that rows are looked up in.
        self.tables = [own.embedding for own in vocabularies] + [own.table for own in sources]

    def load(self, loader: Loader) -> None:
        for matrix, values in loader.matrices():
            self.linears[matrix].load(values)
        for norm, stored in loader.norms():
            _fill(self.norms[norm].weight, stored.weight)
            _fill(self.norms[norm].bias, stored.bias)
        for vector, floats in loader.vectors():
            _fill(self.vectors[vector], floats)
        self.sort_by_block()

    def sort_by_block(self) -> None:
        """A stack is sorted whole or not at all, since its experts share a kernel."""
        stacked = {matrix for moe in self.experts for stack in (moe.up, moe.down) for matrix in stack.matrices}
        for matrix in self.linears.keys() - stacked:
            self.linears[matrix] = replace(own := self.linears[matrix], weight=sorted_by_block(own.weight))
        parts = (part for own in self.experts.values() for part in (*parts_of(own.up), *parts_of(own.down)))
        if any(isinstance(part.weight, Packed) and part.weight.form.scattered_blocks for part in parts):
            for moe, experts in self.experts.items():
                self.experts[moe] = replace(experts, up=sorted_by_block(experts.up), down=sorted_by_block(experts.down))
            self._view_experts()

    def _linear(self, matrix: Matrix) -> LinearWeights:
        dtype = torch.float32 if matrix.exact else self.dtype
        bias = torch.empty(matrix.outputs, dtype=dtype, device=self.device) if matrix.has_bias else None
        return LinearWeights(empty_matrix(matrix.form, (matrix.outputs, matrix.inputs), dtype, self.device), bias)

    def _experts(self, moe: MoE) -> ExpertWeights:
        up, down, first = self._stack(moe.up), self._stack(moe.down), moe.up.first
        return ExpertWeights(up.weight, down.weight, first.activation, first.gated, up.bias, down.bias)

    def _stack(self, stack: Stack) -> LinearWeights:
        first = stack.first
        forms = [matrix.form for matrix in stack.matrices] if stack.other_weights else [first.form] * stack.count
        bias = torch.empty(stack.count, first.outputs, dtype=self.dtype, device=self.device) if first.has_bias else None
        return LinearWeights(empty_stack(forms, (first.outputs, first.inputs), self.dtype, self.device), bias)

    def _view_experts(self) -> None:
        """Each expert's matrix is a slice of the one that the grouped product reads."""
        for moe, own in self.experts.items():
            for stack, weight, bias in ((moe.up, own.up, own.up_bias), (moe.down, own.down, own.down_bias)):
                for index, matrix in enumerate(stack.matrices):
                    self.linears[matrix] = LinearWeights(weight[index], None if bias is None else bias[index])

    def _heads(self, linear: HeadLinear) -> torch.Tensor:
        shape = len(linear.matrices), linear.matrices[0].outputs, linear.matrices[0].inputs
        stack = torch.empty(shape, dtype=self.dtype, device=self.device)
        self.linears |= {matrix: LinearWeights(stack[index]) for index, matrix in enumerate(linear.matrices)}
        return stack

    def _norm(self, norm: Norm) -> NormWeights:
        weight = torch.empty(norm.width, dtype=torch.float32, device=self.device)
        return NormWeights(weight, torch.empty_like(weight) if norm.bias else None, float(norm.epsilon), norm.centered)


def _load(weight: HeldMatrix, values: LoadedValues) -> None:
    if isinstance(values, MixedValues):
        assert isinstance(weight, MixedMatrix)
        for part, own in zip(weight.parts, values.parts, strict=True):
            _load(part.weight, own)
    elif isinstance(values, Fp8Values):
        assert isinstance(weight, Float8)
        weight.copy_rows(values.parts)
    elif isinstance(values, GroupwiseValues):
        assert isinstance(weight, Packed)
        weight.copy_rows(values.parts)
    elif isinstance(weight, Quantized):
        weight.fill(partial(_stretches, values, packed.STRETCH_VALUES, weight.codes.device))
    else:
        assert isinstance(weight, torch.Tensor)
        for rows, floats in _stretches(values, loading.STRETCH_VALUES, weight.device):
            weight[rows].copy_(floats)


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
