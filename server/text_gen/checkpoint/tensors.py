"""The tensors of a checkpoint, as views of memory-mapped files.

The safetensors header is read here and not by that library, whose NumPy side has no bfloat16 and copies what it
slices. A view costs nothing, so a rank touches only the pages of its own slice, and torch need not be imported.
"""

import json
import math
import os
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint import files, pickled
from text_gen.checkpoint.text import cannot_read, refuse_pointer
from text_gen.errors import Failure

# NumPy has no bfloat16, so 16-bit values travel as their bits.
STORAGE: dict[str, type[np.generic]] = {"float32": np.float32, "float16": np.uint16, "bfloat16": np.uint16}
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100_000_000
# What the parsers raise when they are given something else.
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    OverflowError,
    MemoryError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    # In bytes. Only a `.bin` file can hold a tensor whose values are out of order.
    strides: tuple[int, ...] | None = None

    def view(self) -> NDArray[Any]:
        """The mapping lasts as long as the array."""
        storage = STORAGE[self.dtype]
        if self.strides is None:
            return np.asarray(np.memmap(self.file, storage, "r", self.offset, self.shape))
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        span = np.memmap(self.file, np.uint8, "r", self.offset, last + item_bytes(self.dtype))
        return np.ndarray(self.shape, storage, span, strides=self.strides)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Reads headers only, and only those of the files in the index where there is one."""
    names = files.weight_files(str(folder), files.list_folder(folder), folder)
    return {name: tensor for file in names for name, tensor in read_header(folder / file).items()}


def read_header(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as stream:
            return parse_header(file, stream)
    except OSError as error:
        raise cannot_read(file, error) from None


def parse_header(file: Path, stream: IO[bytes]) -> dict[str, Tensor]:
    """`stream` has the contents of `file`, which need not be there yet."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    refuse_pointer(file, stream.read(64))
    stream.seek(0)
    try:
        if file.suffix == ".safetensors":
            return _parse_safetensors(file, stream, size)
        entries = pickled.read_entries(stream, size).items()
        return {name: Tensor(dtype, shape, file, offset, strides) for name, (dtype, shape, offset, strides) in entries}
    except pickled.NotOnlyTensors as error:
        why = f"loading it would call `{error}`, and code in a checkpoint is never run"
        remedy = "If you trust the file, load it with torch and save the model with save_pretrained"
        raise Failure(f"{file} holds more than plain tensors", why, remedy) from None
    except _DAMAGE as error:
        raise Failure(f"{file} is damaged", str(error), "Copy or download it again") from None


def _parse_safetensors(file: Path, stream: IO[bytes], size: int) -> dict[str, Tensor]:
    length = int.from_bytes(stream.read(8), "little")
    if not 0 < length <= min(_MAX_HEADER_BYTES, size - 8):
        raise ValueError("it does not start with a whole safetensors header" if size else "it is empty")
    header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        tensor = Tensor(_DTYPE_NAMES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"]), file, start)
        if end > size:
            raise ValueError(f"it has {size} bytes, but `{name}` ends at byte {end}")
        if tensor.dtype in STORAGE and end - start != math.prod(tensor.shape) * item_bytes(tensor.dtype):
            raise ValueError(f"the size of `{name}` does not match its shape")
        tensors[name] = tensor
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
