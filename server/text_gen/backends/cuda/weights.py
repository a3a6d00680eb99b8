"""A rank's weights on its device."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from text_gen.backends.loading import STRETCH_VALUES, Loader, MatrixValues
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Mixture
from text_gen.layers.weights import Activation, Matrix, Norm, find_all


class Product(Protocol):
    """All that the operations know of a matrix, and so all that a quantized format has to provide."""

    def load(self, values: MatrixValues) -> None: ...

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """With the bias, and before any activation. It must not wait for the device, since graphs capture it."""

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """For an embedding."""


@dataclass(frozen=True)
class Dense:
    weight: torch.Tensor
    bias: torch.Tensor | None = None

    def load(self, values: MatrixValues) -> None:
        first, stretch = 0, max(STRETCH_VALUES // max(self.weight.shape[1], 1), 1)
        for part in values.parts:
            for start in range(0, len(part), stretch):
                rows = part[start : start + stretch]
                _fill(self.weight[first : first + len(rows)], rows, values.dtype)
                first += len(rows)
        _fill(self.bias, values.bias)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weight, self.bias)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self.weight.index_select(0, indices)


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
    up: torch.Tensor
    down: torch.Tensor
    activation: Activation


class Weights:
    def __init__(self, model: Decoder, dtype: torch.dtype, device: torch.device) -> None:
        """Takes all the memory first, so that a model that does not fit says so before any file is read."""
        self.dtype, self.device = dtype, device
        self.products: dict[Matrix, Product] = {}
        self.experts = {mixture: self._stack(mixture) for mixture in find_all(Mixture, model)}
        for matrix in find_all(Matrix, model):
            if matrix not in self.products:
                bias = self._empty(matrix.outputs) if matrix.has_bias else None
                self.products[matrix] = Dense(self._empty(matrix.outputs, matrix.inputs), bias)
        self.norms = {norm: self._norm(norm) for norm in find_all(Norm, model)}

    def load(self, loader: Loader) -> None:
        for matrix, values in loader.matrices():
            self.products[matrix].load(values)
        for norm, stored in loader.norms():
            _fill(self.norms[norm].weight, stored.weight)
            _fill(self.norms[norm].bias, stored.bias)

    def _stack(self, mixture: Mixture) -> ExpertWeights:
        """Each expert's matrices are slices of the two that the grouped product reads."""
        ups, downs = zip(*mixture.experts, strict=True)
        if not all(up.gated for up in ups) or any(matrix.has_bias for matrix in ups + downs):
            raise NotImplementedError("the grouped product is for gated experts with no bias")
        stacks = [self._empty(len(group), group[0].outputs, group[0].inputs) for group in (ups, downs)]
        for group, stack in zip((ups, downs), stacks, strict=True):
            self.products |= {matrix: Dense(weight) for matrix, weight in zip(group, stack, strict=True)}
        return ExpertWeights(stacks[0], stacks[1], ups[0].activation)

    def _norm(self, norm: Norm) -> NormWeights:
        weight = torch.empty(norm.width, dtype=torch.float32, device=self.device)
        return NormWeights(weight, torch.empty_like(weight) if norm.bias else None, float(norm.epsilon), norm.centered)

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def _fill(target: torch.Tensor | None, values: NDArray[Any] | None, stored: str = "float32") -> None:
    if target is not None and values is not None and values.size:
        # Moved as stored, so that the device does any conversion.
        target.copy_(torch.from_numpy(np.array(values)).view(getattr(torch, stored)).to(target.device))
