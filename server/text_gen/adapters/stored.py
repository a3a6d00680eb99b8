"""An adapter's files, read once and whole.

A trainer may overwrite them at any time. So the fingerprint is that of the very bytes that are used, and nothing is
mapped, since a mapped file that shrinks would kill the shard.
"""

import hashlib
import io
import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from text_gen import host
from text_gen.adapters.config import LoraConfig
from text_gen.checkpoint import files, pickled
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import list_or_refuse
from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.checkpoint.text import damaged, open_file, read_json_object
from text_gen.errors import Failure
from text_gen.units import size

Array = NDArray[Any]

_GIVE_FOLDER = "Give the folder that peft's save_pretrained wrote"
# By type, an unsigned type of its size and the bits of infinity.
_INFINITIES = {"float32": (np.uint32, 0x7F80_0000), "float16": (np.uint16, 0x7C00), "bfloat16": (np.uint16, 0x7F80)}


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    config: LoraConfig
    # Finite floats, in their stored type.
    tensors: dict[str, Array]
    fingerprint: str

    @staticmethod
    def read(folder: Path) -> "StoredAdapter":
        present = list_or_refuse(folder, _GIVE_FOLDER)
        config = read_config(folder, present)
        lora, path = LoraConfig(config), folder / _weights_name(folder, present)
        with open_file(path) as stream:
            # The file's bytes, and its tensors apart from them.
            require_memory(folder, 2 * os.fstat(stream.fileno()).st_size)
            content = stream.read()
        digest = hashlib.sha256(json.dumps(config.fields).encode())
        digest.update(content)
        tensors = _from_safetensors(path, content) if path.suffix == ".safetensors" else _from_pickle(path, content)
        if not tensors:
            remedy = "Save it again. Under DeepSpeed's ZeRO-3 or FSDP, gather the parameters first"
            raise Failure(f"The adapter in {folder} is empty", f"{path.name} has no tensors", remedy)
        if spoilt := [f"`{name}`" for name, values in tensors.items() if not _is_finite(values)]:
            why = f"there is NaN or infinity in {files.some(sorted(spoilt), 2)}"
            remedy = "Its training has probably diverged. Take an earlier checkpoint"
            raise Failure(f"The adapter in {folder} has values that are not finite", why, remedy)
        return StoredAdapter(folder, lora, tensors, digest.hexdigest())


def require_memory(folder: Path, needed: int) -> None:
    """Running out would end every request, and not only those of this adapter."""
    if needed > (available := host.available_memory()):
        why = f"loading it takes {size(needed)}, and {size(available)} is available"
        remedy = "Lower --max-loras or --max-batch-total-tokens, or give the server more memory"
        raise Failure(f"The adapter in {folder} does not fit in memory", why, remedy)


def read_config(folder: Path, present: Collection[str]) -> Config:
    if files.ADAPTER_CONFIG not in present:
        inside = sorted(name.rpartition("/")[0] for name in present if name.endswith(f"/{files.ADAPTER_CONFIG}"))
        remedy = _GIVE_FOLDER + (f", such as its folder {inside[-1]}" if inside else "")
        if files.has_weights(present) and not inside:
            remedy = "This is a whole model, so give it as --model-id"
        why = f"it has no {files.ADAPTER_CONFIG}; {files.contents(present)}"
        raise Failure(f"There is no adapter in {folder}", why, remedy)
    return Config(folder / files.ADAPTER_CONFIG, read_json_object(folder / files.ADAPTER_CONFIG))


def _weights_name(folder: Path, present: Collection[str]) -> str:
    if name := files.adapter_weights(present):
        return name
    why = f"it has {files.ADAPTER_CONFIG}, but neither {' nor '.join(files.ADAPTER_WEIGHTS)}"
    remedy = "Copy or download it again"
    if files.has_weights(present):
        remedy += f". If the model's own weights have it merged in already, remove {files.ADAPTER_CONFIG}"
    raise Failure(f"The adapter in {folder} has no weights", why, remedy)


def _from_safetensors(path: Path, content: bytes) -> dict[str, Array]:
    try:
        entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise damaged(path, f"its {len(content)} bytes are not a whole safetensors file ({error})") from None
    tensors = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        header = Tensor.of_safetensors(entry["dtype"], entry["shape"])
        tensors[name] = np.frombuffer(entry["data"], _float_type(path, name, header.dtype)).reshape(header.shape)
    return tensors


def _from_pickle(path: Path, content: bytes) -> dict[str, Array]:
    return {
        name: np.ndarray(entry.shape, _float_type(path, name, entry.dtype), content, entry.offset, entry.strides)
        for name, entry in pickled.read_entries(path, io.BytesIO(content)).items()
    }


def _float_type(path: Path, name: str, dtype: str) -> np.dtype[Any]:
    if dtype not in FLOATS:
        remedy = f"Save the adapter in one of {', '.join(FLOATS)}"
        raise Failure(f"{path} has a tensor of an unsupported type", f"`{name}` is {dtype}", remedy)
    return FLOATS[dtype]


def _is_finite(values: Array) -> bool:
    """By the bits, since NumPy widens 16-bit floats one at a time."""
    unsigned, infinity = _INFINITIES[values.dtype.name]
    return bool((values.view(unsigned) << 1).max(initial=0) < infinity << 1)
