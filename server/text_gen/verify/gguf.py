"""Writes a GGUF out as a checkpoint in float32, for transformers to be the reference.

The `gguf` library finds and dequantizes the tensors, so nothing of our own reading of blocks is in the result. The
config and the tensors' names are ours: transformers' own reading of GGUF lacks most families, and drops RoPE scaling.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, quants
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from text_gen import models
from text_gen.check.gguf import reworded, tensor_faults
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.gguf.container import Stored
from text_gen.checkpoint.gguf.folder import Unpacked
from text_gen.checkpoint.gguf.views import Index
from text_gen.checkpoint.overlay import overlay
from text_gen.checkpoint.tensors import gguf_tensors
from text_gen.errors import Failure
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.layout import arrange
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all

_Named = tuple[str, NDArray[Any]]


def write_dequantized(found: Unpacked, target: Path) -> Path:
    """A file for each tensor, so that only one is in memory."""
    assert found.model
    config = {name: value for name, value in found.model.config.items() if name != "quantization_config"}
    # The defaults of some families lie beyond a small vocabulary.
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    generation = "generation_config.json"
    overlay(None, target, {files.CONFIG: json.dumps(config).encode(), generation: found.folder / generation})
    index: dict[str, str] = {}
    try:
        for name, values in _tensors(found):
            index[name] = f"{len(index)}.safetensors"
            save_file({name: np.ascontiguousarray(values, np.float32)}, target / index[name], {"format": "pt"})
        (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    except (OSError, SafetensorError) as error:
        remedy = "Make room there for 4 bytes a weight, or set TMPDIR to another folder"
        raise Failure(f"Cannot write the dequantized weights to {target}", str(error), remedy) from None
    return target


def _tensors(found: Unpacked) -> Iterator[_Named]:
    assert found.model
    views, model = found.model.views, models.describe(config := Config.read(found.folder), Rank())
    any_type = {name: (view.dtype,) for name, view in views.items()}
    if faults := list(
        tensor_faults(config, model.tensors(), any_type, arrange(model, gguf_tensors(found.model)).tensors)
    ):
        raise reworded(faults, found)[0]
    paths = (found.source.folder / name for name in found.weight_files())
    theirs = {tensor.name: tensor for path in paths for tensor in GGUFReader(path).tensors}

    @lru_cache(maxsize=2)
    def whole(name: str) -> NDArray[np.float32]:
        values = quants.dequantize(theirs[name].data, theirs[name].tensor_type)
        return np.asarray(values.reshape(-1, values.shape[-1]), np.float32)

    def dequantize(stored: Stored, rows: Index) -> NDArray[np.float32]:
        return whole(stored.name)[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]

    def read(name: str) -> NDArray[Any]:
        values = views[name].floats(range(len(views[name].rows)), dequantize)
        return values.T if views[name].is_transposed else values

    all_experts = [experts.stored for experts in find_all(Experts, model)]
    in_experts = tuple(f"{layers.name}." for layers in all_experts)
    yield from ((name, read(name)) for name in model.tensors() if not name.startswith(in_experts))
    for layers in all_experts:
        for suffix in ("weight", "bias")[: 1 + layers.bias]:
            names = (
                [f"{layers.name}.{index}.{part}.{suffix}" for index in range(layers.count)] for part in layers.parts
            )
            yield from _stacked(layers, [np.stack(list(map(read, own))) for own in names], suffix)


def _stacked(layers: ExpertLayers, parts: list[NDArray[Any]], suffix: str) -> Iterator[_Named]:
    """As transformers holds experts in memory, which it loads in every family."""
    *ups, down = parts
    up = np.stack(ups, 2 if layers.interleaved else 1).reshape(layers.count, -1, *ups[0].shape[2:])
    for name, values in (("gate_up_proj" if len(ups) == 2 else "up_proj", up), ("down_proj", down)):
        if suffix == "bias":
            yield f"{layers.name}.{name}_bias", values
        else:
            # The one family that interleaves, gpt-oss, also transposes.
            yield f"{layers.name}.{name}", values.swapaxes(1, 2) if layers.interleaved else values
