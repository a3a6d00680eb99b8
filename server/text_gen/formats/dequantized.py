"""Presents a quantized checkpoint as one in float32, for transformers. Each matrix is widened when it is read."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.tensors import FP8, Tensor, weights_mismatch
from text_gen.formats.schemes import Scheme, Tensors, fits
from text_gen.formats.settings import unsupported
from text_gen.layers.forms import Fp8Rows
from text_gen.layers.groupwise import GroupwiseRows
from text_gen.layers.stacked_experts import by_expert, take_stack
from text_gen.layers.weights import Linear

# Gives a layer's `(outputs, inputs)` weights.
Widen = Callable[[Scheme, Linear, Tensors], NDArray[np.float32]]
_CODE_NAMES = ("weight", "weight_packed", "qweight")
_CODE_TYPES = (FP8, "uint8", "int8")


def widen(scheme: Scheme, linear: Linear, tensors: Tensors) -> NDArray[np.float32]:
    rows = scheme.read(replace(linear, weight=scheme).whole(), tensors, "float32")
    assert isinstance(rows, GroupwiseRows | Fp8Rows)
    return rows.widened()


@dataclass(frozen=True)
class _Widened:
    """The source of a matrix, or of a stack of them."""

    layers: Sequence[tuple[Scheme, Linear]]
    tensors: Tensors
    transposed: bool
    how: Widen

    def tensor(self, *stack: int) -> Tensor:
        linear = self.layers[0][1]
        return Tensor("float32", (*stack, *(linear.outputs, linear.inputs)[:: -1 if self.transposed else 1]), self)

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        def matrix(layer: tuple[Scheme, Linear]) -> NDArray[Any]:
            values = self.how(*layer, self.tensors)
            return (values.T if self.transposed else values)[slices[-2:]]

        return matrix(self.layers[0]) if len(slices) == 2 else np.stack(list(map(matrix, self.layers[slices[0]])))


def dequantized(
    schemes: Sequence[Scheme], stored: Tensors, transposed: Collection[str] = (), how: Widen = widen
) -> dict[str, Tensor]:
    """`transposed` has the last parts of the names of the layers that the model holds as (inputs, outputs)."""
    result = dict(stored)
    for name, tensor in stored.items():
        layer, _, last = name.rpartition(".")
        if last in _CODE_NAMES and len(tensor.shape) == 2 and (found := _layer(layer, schemes, stored)):
            for used in found[0].tensors(found[1]).keys() - {f"{layer}.bias"}:
                del result[used]
            result[f"{layer}.weight"] = _Widened([found], stored, layer.rpartition(".")[2] in transposed, how).tensor()
        elif _is_stack(name, tensor):
            stack = name.removesuffix("_blocks")
            result[stack] = _stack(stack, schemes, take_stack(stack, result, bias=False), how)
    # transformers would take such codes for the weights themselves.
    for name, tensor in result.items():
        if len(tensor.shape) > 1 and tensor.dtype in _CODE_TYPES and name.endswith(("weight", "_proj")):
            raise unsupported(f"`{name}` is {tensor.dtype}, which the model's quantization settings do not provide for")
    return result


def _layer(name: str, schemes: Sequence[Scheme], tensors: Tensors) -> tuple[Scheme, Linear] | None:
    sized = [(scheme, size) for scheme in schemes if (size := scheme.size(name, tensors))]
    linears = [(scheme, Linear(name, *size, bias=f"{name}.bias" in tensors)) for scheme, size in sized]
    candidates = [(own, linear) for scheme, linear in linears if (own := scheme.as_stored(linear, tensors))]
    for scheme, linear in candidates:
        if fits(scheme, linear, tensors):
            scheme.check_values(linear, tensors)
            return scheme, linear
    if not candidates:
        return None
    raise weights_mismatch(list(_faults(*candidates[0], tensors)))


def _faults(scheme: Scheme, linear: Linear, tensors: Tensors) -> Iterator[str]:
    for name, spec in scheme.tensors(linear).items():
        if not (tensor := tensors.get(name)):
            yield f"`{name}` is missing"
        elif tensor.shape != spec.shape or tensor.dtype not in spec.dtypes:
            yield f"`{name}` is {tensor.dtype} {list(tensor.shape)}, not {spec.dtypes[0]} {list(spec.shape)}"


def _is_stack(name: str, tensor: Tensor) -> bool:
    dimensions = 3 if name.endswith("_proj") else 4 if name.endswith("_proj_blocks") else None
    return tensor.dtype in _CODE_TYPES and len(tensor.shape) == dimensions and all(tensor.shape)


def _stack(name: str, schemes: Sequence[Scheme], stack: Tensors, how: Widen) -> Tensor:
    """It stays the way round that it is stored, but for gpt-oss's blocks, which transformers holds transposed."""
    codes, scales = stack.get(""), stack.get("_weight_scale")
    transposed = bool(codes and scales and len(scales.shape) == 3 and scales.shape[1] != codes.shape[1])
    parts = by_expert(name, stack, None, transposed=transposed)
    tensors = {f"{name}.{index}.{own}": one for own, experts in parts.items() for index, one in enumerate(experts)}
    count = len(parts["weight"])
    layers = [layer for index in range(count) if (layer := _layer(f"{name}.{index}", schemes, tensors))]
    if len(layers) < count:
        raise unsupported(f"`{name}` is stored in a way that the model's quantization settings do not provide for")
    return _Widened(layers, tensors, transposed or "_blocks" in stack, how).tensor(count)
