"""Presents experts that are stored stacked, in tensors of three dimensions, as a layer for each expert."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from text_gen.checkpoint.tensors import Tensor, weights_mismatch
from text_gen.layers.decoder import Decoder
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.forms import FP8_BLOCK
from text_gen.layers.weights import find_all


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


def unstack(model: Decoder, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Reads no values. Any other tensor stays as it is."""
    all_layers = [experts.stored for experts in find_all(Experts, model)]
    stored_names = _stored_names({start: own for layers in all_layers for start, own in layers.aliases}, tensors)
    result = {name: tensors[stored] for name, stored in stored_names.items()}
    for layers in all_layers:
        names = f"{layers.name}.{'gate_up_proj' if len(layers.parts) == 3 else 'up_proj'}", f"{layers.name}.down_proj"
        if any(name in result for name in names):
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
    plain = {names[0]: (count, fused, width), names[1]: (count, width, inner)}
    turned = {names[0]: (count, width, fused), names[1]: (count, inner, width)}
    biases = {f"{name}_bias": shape[:2] for name, shape in plain.items() if layers.bias}

    def faults(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
        for name, shape in shapes.items():
            if name not in tensors:
                yield f"`{name}` is missing"
            elif tensors[name].shape != shape:
                yield f"`{stored_names[name]}` has shape {list(tensors[name].shape)}, not {list(shape)}"

    # Either tensor may be square, so both decide.
    as_plain, as_turned = list(faults(plain | biases)), list(faults(turned | biases))
    if as_plain and as_turned:
        raise weights_mismatch(min(as_plain, as_turned, key=len))
    transposed = bool(as_plain)

    def outputs_of(index: int) -> range:
        return range(index, fused, len(up_parts)) if layers.interleaved else range(index * inner, (index + 1) * inner)

    parts = [(part, names[0], outputs_of(index), width) for index, part in enumerate(up_parts)]
    stacks, found = {name: tensors.pop(name) for name in plain | biases}, []
    scales = {name: tensors.pop(f"{name}_scale_inv", None) for name in names}
    for part, name, outputs, inputs in [*parts, (down_part, names[1], range(width), inner)]:
        weight, bias, scale = stacks[name], stacks.get(f"{name}_bias"), scales[name]
        if scale:
            blocks, groups = _blocks_of(f"{name}_scale_inv", scale, plain[name], outputs, transposed)
        for expert in range(count):
            layer, source = f"{layers.name}.{expert}.{part}", _Part(weight, expert, outputs, transposed)
            found.append((f"{layer}.weight", Tensor(weight.dtype, (len(outputs), inputs), source)))
            if scale:
                source = _Part(scale, expert, blocks, transposed)
                found.append((f"{layer}.weight_scale_inv", Tensor(scale.dtype, (len(blocks), groups), source)))
            if bias:
                found.append(
                    (f"{layer}.bias", Tensor(bias.dtype, (len(outputs),), _Part(bias, expert, outputs, False)))
                )
    return found


def _blocks_of(name: str, scale: Tensor, shape: tuple[int, ...], outputs: range, transposed: bool) -> tuple[range, int]:
    """The rows of stacked FP8 scales that go with these of the weights' `outputs`, and how many scales a row has."""
    if len(scale.shape) == 3 and scale.shape[0] == shape[0]:
        rows, groups = scale.shape[:0:-1] if transposed else scale.shape[1:]
        if rows == 1 or len(outputs) == shape[1]:
            return range(rows), groups
        if rows * FP8_BLOCK == shape[1] and outputs.step == 1 and len(outputs) % FP8_BLOCK == 0:
            return range(outputs.start // FP8_BLOCK, outputs.stop // FP8_BLOCK), groups
    raise weights_mismatch([f"`{name}` has shape {list(scale.shape)}, which gives no whole blocks to each layer"])
