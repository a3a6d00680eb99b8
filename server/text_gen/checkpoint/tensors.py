"""The tensors of a checkpoint, as views of memory-mapped files.

The safetensors header is read here and not by that library, whose NumPy side has no bfloat16 and copies what it
slices. A view costs nothing, so a rank touches only the pages of its own slice, and torch need not be imported.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import read_json_object
from text_gen.errors import Failure

# NumPy has no bfloat16, so 16-bit values travel as their bits.
STORAGE: dict[str, type[np.generic]] = {"float32": np.float32, "float16": np.uint16, "bfloat16": np.uint16}
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    def view(self) -> NDArray[Any]:
        """The mapping lasts as long as the array."""
        return np.asarray(np.memmap(self.file, STORAGE[self.dtype], "r", self.offset, self.shape))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Reads headers only, and only those of the files in the index where there is one."""
    index = folder / "model.safetensors.index.json"
    names = set(read_json_object(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    return {name: tensor for file in sorted(names) for name, tensor in _read_header(folder / file).items()}


def _read_header(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > _MAX_HEADER_BYTES:
                raise ValueError("it does not start with a safetensors header")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        tensors, size = {}, file.stat().st_size
        for name, entry in header.items():
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            tensor = Tensor(_DTYPE_NAMES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"]), file, start)
            if end > size:
                raise ValueError(f"it has {size} bytes, but `{name}` ends at byte {end}")
            if tensor.dtype in STORAGE and end - start != math.prod(tensor.shape) * item_bytes(tensor.dtype):
                raise ValueError(f"the size of `{name}` does not match its shape")
            tensors[name] = tensor
    except OSError as error:
        raise Failure(f"Cannot read {file}", error.strerror or str(error), "Check that the model is complete") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Failure(f"{file} is damaged", str(error), "Download it again") from None
    return tensors


def weights_mismatch(faults: list[str]) -> Failure:
    why = "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")
    return Failure("The weights do not match config.json", why, "Check that both come from the same model")


def item_bytes(dtype: str) -> int:
    return np.dtype(STORAGE[dtype]).itemsize


def convert(values: NDArray[Any], source: str, target: str) -> NDArray[Any]:
    """Rounds to nearest, ties to even, as torch does."""
    if source == target:
        return values
    if source == "bfloat16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    elif source == "float16":
        values = values.view(np.float16).astype(np.float32)
    if target == "bfloat16":
        bits = values.view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
    if target == "float16":
        # An overflow shows as non-finite logits, whose message says what to do.
        with np.errstate(over="ignore"):
            return values.astype(np.float16).view(np.uint16)
    return values
