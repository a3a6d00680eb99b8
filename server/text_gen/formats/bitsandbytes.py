"""bitsandbytes: NF4 and FP4, whose blocks run over the flattened matrix, and LLM.int8()'s rows of 8 bits."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.formats import packing
from text_gen.formats.groups import Grouped, block_size, integers
from text_gen.formats.schemes import Scheme, Tensors, matrix_shape
from text_gen.formats.settings import choice, damaged, unsupported
from text_gen.layers.groupwise import SMALLEST_BLOCK, BitPlane, Groupwise, GroupwiseRows
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Linear, Piece, TensorSpec

_USUAL_BLOCK, _NESTED_BLOCK = 64, 256
_BLOCKS = [1 << power for power in range(5, 13)]
_MOST_STATE_BYTES = 1024


@dataclass(frozen=True)
class FourBits:
    form: Groupwise
    block: int = _USUAL_BLOCK
    # Whether the scales are themselves quantized, to 8 bits.
    nested: bool = False
    # The bytes may be stored as another type, so that FSDP can shard them.
    storage: str = "uint8"
    state_shape: tuple[int, ...] = ()

    @property
    def granularity(self) -> Granularity:
        return Granularity(inputs=self.form.block)

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        if (name := self._state_name(layer)) not in tensors:
            return None
        outputs, inputs = _read_state(name, tensors[name])["shape"]
        return outputs, inputs

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is None:
            return self
        name, state = f"{linear.name}.weight", tensors.get(self._state_name(linear.name))
        codes, scales, table = (tensors.get(name + part) for part in ("", ".absmax", ".quant_map"))
        if not (state or scales):
            return None
        sizes = (size for size in _BLOCKS if scales and scales.shape == (-(-linear.outputs * linear.inputs // size),))
        block = next(sizes, _USUAL_BLOCK)
        if (own := block_size(block, linear.inputs)) < SMALLEST_BLOCK:
            why = f"`{linear.name}` has {linear.inputs} inputs, and text-gen reads only multiples of {SMALLEST_BLOCK}"
            raise unsupported(why)
        # Before the download, the plan needs only the size.
        is_readable = table and table.source is not None and table.shape == (16,) and table.dtype in FLOATS
        levels = tuple(table.read().astype(np.float32).tolist()) if table and is_readable else None
        return FourBits(
            replace(self.form, block=own, table=levels),
            block,
            f"{name}.nested_absmax" in tensors or bool(scales and scales.dtype == "uint8"),
            codes.dtype if codes and codes.dtype in FLOATS else "uint8",
            state.shape[:1] if state else (),
        )

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        name, count = f"{linear.name}.weight", linear.outputs * linear.inputs
        blocks = -(-count // self.block)
        specs = {
            name: TensorSpec((count // self._per_item, 1), (self.storage,)),
            f"{name}.absmax": TensorSpec((blocks,), ("uint8",)) if self.nested else TensorSpec((blocks,)),
            f"{name}.quant_map": TensorSpec((16,)),
            self._state_name(linear.name): TensorSpec(self.state_shape, ("uint8",)),
        }
        if self.nested:
            specs[f"{name}.nested_absmax"] = TensorSpec((-(-blocks // _NESTED_BLOCK),))
            specs[f"{name}.nested_quant_map"] = TensorSpec((256,))
        return specs

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        self._nested_offset(linear, tensors)

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> GroupwiseRows:
        linear, outputs, inputs, form = piece.linear, piece.outputs, piece.inputs, piece.form
        assert isinstance(form, Groupwise)
        stored, items = tensors[f"{linear.name}.weight"], linear.inputs // self._per_item
        codes = np.empty((len(outputs), len(inputs) // 8), np.uint32)
        for part in packing.stretches(len(outputs), linear.inputs // 8):
            rows = outputs[part]
            flat = stored.read(range(rows.start * items, rows.stop * items), range(1)).reshape(-1)
            words = flat.view(np.uint32).reshape(len(rows), -1)[:, inputs.start // 8 : inputs.stop // 8]
            # The first of a byte's two codes is in its high half.
            codes[part] = (words >> 4) & 0x0F0F0F0F | (words & 0x0F0F0F0F) << 4
        firsts = np.arange(outputs.start, outputs.stop)[:, None] * linear.inputs
        blocks = (firsts + np.arange(inputs.start, inputs.stop, form.block)) // self.block
        own = range(blocks[0, 0], blocks[-1, -1] + 1) if blocks.size else range(0)
        scales = self._scales(linear, tensors, own)[blocks - own.start]
        return GroupwiseRows(form, len(inputs), (BitPlane(codes.view(np.uint8)[:, None], 4),), scales)

    @property
    def _per_item(self) -> int:
        return 2 * np.dtype(self.storage).itemsize

    def _state_name(self, layer: str) -> str:
        return f"{layer}.weight.quant_state.bitsandbytes__{self.form}"

    def _scales(self, linear: Linear, tensors: Tensors, blocks: range) -> NDArray[Any]:
        name, offset = f"{linear.name}.weight", self._nested_offset(linear, tensors)
        stored = tensors[f"{name}.absmax"].read(blocks)
        if not self.nested:
            return stored.astype(np.float32)
        levels, outer = (tensors[f"{name}.nested_{part}"].read().astype(np.float32) for part in ("quant_map", "absmax"))
        return np.asarray(levels[stored] * outer[np.arange(blocks.start, blocks.stop) // _NESTED_BLOCK] + offset)

    def _nested_offset(self, linear: Linear, tensors: Tensors) -> np.float32:
        """Also holds the rest of the state against what the shapes said."""
        state = _read_state(name := self._state_name(linear.name), tensors[name])
        expected = {"shape": [linear.outputs, linear.inputs], "blocksize": self.block}
        for key, value in (expected | ({"nested_blocksize": _NESTED_BLOCK} if self.nested else {})).items():
            if state.get(key) != value:
                raise damaged(name, f"has the {key} {json.dumps(state.get(key))[:80]}, where {value} is expected")
        offset = state.get("nested_offset") if self.nested else 0
        if not isinstance(offset, int | float) or not abs(offset) < 1e38:
            raise damaged(name, "has no number as its nested_offset")
        if not all(map(math.isfinite, self.form.table or ())):
            raise damaged(f"{linear.name}.weight.quant_map", "has values that are not finite")
        return np.float32(offset)


def _read_state(name: str, tensor: Tensor) -> dict[str, Any]:
    try:
        is_text = tensor.dtype == "uint8" and math.prod(tensor.shape) <= _MOST_STATE_BYTES
        state = json.loads(tensor.read().tobytes()) if is_text else None
    except (ValueError, RecursionError):
        state = None
    match state:
        case {"shape": [int(outputs), int(inputs)]} if min(outputs, inputs) > 0:
            return cast(dict[str, Any], state)
    raise damaged(name, "is not the JSON object of a matrix that bitsandbytes writes there")


@dataclass(frozen=True)
class EightBits(Grouped):
    """`SCB` is each row's largest weight."""

    has_layout: bool = False

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        return matrix_shape(tensors, f"{layer}.weight")

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> Scheme | None:
        if tensors is None:
            return self.fitted(linear, None)
        if not (codes := tensors.get(f"{linear.name}.weight")) or codes.dtype != "int8":
            return None
        return self.fitted(linear, None, has_layout=f"{linear.name}.weight_format" in tensors)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        return {
            f"{linear.name}.weight": TensorSpec((linear.outputs, linear.inputs), ("int8",)),
            f"{linear.name}.SCB": TensorSpec((linear.outputs,)),
        } | ({f"{linear.name}.weight_format": TensorSpec((), ("uint8",))} if self.has_layout else {})

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        if self.has_layout and tensors[name := f"{linear.name}.weight_format"].read().any():
            raise unsupported(f"`{name}` is not 0, so the weights are in a GPU's tiles and not in rows")

    def read(self, piece: Piece, tensors: Tensors, dtype: str) -> GroupwiseRows:
        name, form = piece.linear.name, piece.form
        assert isinstance(form, Groupwise)
        codes = np.ascontiguousarray(tensors[f"{name}.weight"].read(piece.outputs, piece.inputs)).view(np.uint8)
        largest = tensors[f"{name}.SCB"].read(piece.outputs).astype(np.float32)
        ones = np.ones((len(codes), form.blocks(len(piece.inputs))), np.float16)
        planes = (BitPlane(codes[:, None], 8, flip=0x80),)
        return GroupwiseRows(form, len(piece.inputs), planes, ones, row_scales=largest / np.float32(127))


def read(settings: Config) -> list[Scheme]:
    if settings.flag("load_in_8bit", False):
        return [EightBits(replace(integers("int8", 8, zero_points=False), row_scales=True), None)]
    return [FourBits(Groupwise(choice(settings, "bnb_4bit_quant_type", "fp4", "nf4"), 4, _USUAL_BLOCK, "float32"))]
