"""Presents experts that are stored stacked, in tensors of three dimensions, as a layer for each expert."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from text_gen.checkpoint.tensors import Tensor, weights_mismatch
from text_gen.layers.decoder import Decoder
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.forms import FP8_BLOCK
from text_gen.layers.weights import find_all

# By how a stacked tensor's name ends, what it is called in a layer. The second and third are those of gpt-oss's MXFP4.
_PARTS = {"": "weight", "_blocks": "weight", "_scales": "weight_scale", "_bias": "bias"}
_PARTS |= {"_scale_inv": "weight_scale_inv", "_weight_scale": "weight_scale", "_weight_scale_2": "weight_scale_2"}
_MXFP4_BLOCK_BYTES = 16


@dataclass(frozen=True)
class _Part:
    """The source of one expert's weight or bias. It reads only the slice that is asked for."""

    stack: Tensor
    expert: int
    # Those of the stacked tensor that belong to this layer.
    outputs: range
    transposed: bool

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        outputs, inputs = self.outputs[slices[0]], [range(part.start, part.stop) for part in slices[1:]]
        expert, span = range(self.expert, self.expert + 1), range(outputs[0], outputs[-1] + 1)
        if self.transposed:
            return self.stack.read(expert, *inputs, span)[0, :, :: outputs.step].T
        values: NDArray[Any] = self.stack.read(expert, span, *inputs)[0, :: outputs.step]
        return values


@dataclass(frozen=True)
class _JoinedBlocks:
    """The source of a stacked tensor whose rows are stored with a further dimension, for their blocks."""

    stack: Tensor

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        (experts, rows, columns), size = (range(part.start, part.stop) for part in slices), self.stack.shape[3]
        blocks, first = range(columns.start // size, -(-columns.stop // size)), columns.start % size
        values = self.stack.read(experts, rows, blocks, range(size))
        return values.reshape(len(experts), len(rows), -1)[..., first : first + len(columns)]


@dataclass(frozen=True)
class _Entry:
    """The source of an expert's one scale."""

    stack: Tensor
    expert: int

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return self.stack.read(range(self.expert, self.expert + 1))


def unstack(model: Decoder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Reads no values. Any other tensor stays as it is."""
    all_layers = [experts.stored for experts in find_all(Experts, model)]
    stored_names = _stored_names({start: own for layers in all_layers for start, own in layers.aliases}, tensors)
    result = {name: tensors[stored] for name, stored in stored_names.items()}
    for layers in all_layers:
        names = f"{layers.name}.{'gate_up_proj' if len(layers.parts) == 3 else 'up_proj'}", f"{layers.name}.down_proj"
        if any(name in result or f"{name}_blocks" in result for name in names):
            result.update(_take_apart(layers, names, result, stored_names))
    return result


def _stored_names(aliases: Mapping[str, str], stored: Collection[str]) -> dict[str, str]:
    """By the name that the family knows."""
    starts = tuple(aliases)

    def known_as(name: str) -> str:
        if not name.startswith(starts):
            return name
        start = next(filter(name.startswith, starts))
        own = aliases[start] + name.removeprefix(start)
        return name if own in stored else own

    return {known_as(name): name for name in stored}


def _take_apart(
    layers: ExpertLayers, names: tuple[str, str], tensors: dict[str, Tensor], stored_names: Mapping[str, str]
) -> list[tuple[str, Tensor]]:
    """Removes the stacked tensors from `tensors`."""
    (*up_parts, down_part), count, width, inner = layers.parts, layers.count, layers.width, layers.inner
    fused = len(up_parts) * inner
    sizes = {names[0]: (fused, width), names[1]: (width, inner)}

    def shapes(transposed: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
        for name, (outputs, inputs) in sizes.items():
            if f"{name}_blocks" in tensors:
                yield f"{name}_blocks", (count, outputs, -(-inputs // (2 * _MXFP4_BLOCK_BYTES)), _MXFP4_BLOCK_BYTES)
            else:
                # A byte holds two weights of 4 bits.
                columns = inputs // 2 if name in tensors and tensors[name].dtype == "uint8" else inputs
                yield name, (count, columns, outputs) if transposed else (count, outputs, columns)
            if layers.bias:
                yield f"{name}_bias", (count, outputs)

    def faults(transposed: bool) -> Iterator[str]:
        for name, shape in shapes(transposed):
            if name not in tensors:
                yield f"`{name}` is missing"
            elif tensors[name].shape != shape:
                yield f"`{stored_names[name]}` has shape {list(tensors[name].shape)}, not {list(shape)}"

    # Either tensor may be square, so both decide.
    as_plain, as_turned = list(faults(False)), list(faults(True))
    if as_plain and as_turned:
        raise weights_mismatch(min(as_plain, as_turned, key=len))

    def outputs_of(index: int) -> range:
        return range(index, fused, len(up_parts)) if layers.interleaved else range(index * inner, (index + 1) * inner)

    stacks, found = {name: take_stack(name, tensors, bias=layers.bias) for name in names}, []
    parts = [(part, names[0], outputs_of(index)) for index, part in enumerate(up_parts)]
    for part, name, outputs in [*parts, (down_part, names[1], range(width))]:
        for own, experts in by_expert(name, stacks[name], outputs, transposed=bool(as_plain)).items():
            found += [(f"{layers.name}.{index}.{part}.{own}", tensor) for index, tensor in enumerate(experts)]
    return found


def take_stack(name: str, tensors: dict[str, Tensor], *, bias: bool) -> dict[str, Tensor]:
    """Removes the tensors of one stacked matrix, and returns them by how their names end."""
    return {end: tensors.pop(name + end) for end in _PARTS if name + end in tensors and (bias or end != "_bias")}


def by_expert(
    name: str, stack: Mapping[str, Tensor], outputs: range | None, *, transposed: bool
) -> dict[str, list[Tensor]]:
    """Each expert's tensors for some `outputs` of a stacked matrix, or for all, by what they are called in a layer."""
    if blocks := stack.get("_blocks"):
        shape = *blocks.shape[:2], blocks.shape[2] * blocks.shape[3]
        weight, transposed = Tensor(blocks.dtype, shape, _JoinedBlocks(blocks)), False
    else:
        weight = stack[""]
    count, total, result = weight.shape[0], weight.shape[2 if transposed else 1], {}
    outputs = range(total) if outputs is None else outputs
    for end, stored in stack.items():
        own, tensor = _PARTS[end], weight if _PARTS[end] == "weight" else stored
        if own == "bias":
            experts = [Tensor(tensor.dtype, (len(outputs),), _Part(tensor, at, outputs, False)) for at in range(count)]
        elif len(tensor.shape) < 3 and math.prod(tensor.shape) == 1:
            experts = [tensor] * count
        elif tensor.shape == (count,):
            experts = [Tensor(tensor.dtype, (1,), _Entry(tensor, at)) for at in range(count)]
        else:
            rows, columns = _rows_of(name + end, tensor, count, total, outputs, transposed)
            sources = (_Part(tensor, at, rows, transposed) for at in range(count))
            experts = [Tensor(tensor.dtype, (len(rows), columns), source) for source in sources]
        # A file that is not downloaded yet gives no values.
        result[own] = experts if stored.source is not None else [replace(experts[0], source=None)] * count
    return result


def _rows_of(name: str, tensor: Tensor, count: int, total: int, outputs: range, transposed: bool) -> tuple[range, int]:
    """The rows of stacked weights or scales that go with some `outputs` of the `total`, and the length of a row."""
    if len(tensor.shape) == 3 and tensor.shape[0] == count:
        rows, columns = tensor.shape[:0:-1] if transposed else tensor.shape[1:]
        if rows == total:
            return outputs, columns
        if rows == 1 or len(outputs) == total:
            return range(rows), columns
        if rows * FP8_BLOCK == total and outputs.step == 1 and len(outputs) % FP8_BLOCK == 0:
            return range(outputs.start // FP8_BLOCK, outputs.stop // FP8_BLOCK), columns
    raise weights_mismatch([f"`{name}` has shape {list(tensor.shape)}, which gives no whole blocks to each layer"])
