"""The tensors of a checkpoint. Opening a file reads its header, and a rank then reads only its own slices."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from text_gen.checkpoint import files, pickled
from text_gen.checkpoint.gguf.model import GgufModel
from text_gen.checkpoint.text import damaged, open_file
from text_gen.errors import Failure

# Importing ml_dtypes is also what lets safetensors make bfloat16 arrays without torch.
FLOATS = {dtype.name: dtype for dtype in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))}
FP8, FP8_EXPONENT = "float8_e4m3fn", "float8_e8m0fnu"
# safetensors looks for these two among NumPy's attributes, where ml_dtypes does not put them.
for _name in (FP8, FP8_EXPONENT):
    vars(np).setdefault(_name, getattr(ml_dtypes, _name))
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": FP8, "F8_E8M0": FP8_EXPONENT}
_DTYPE_NAMES |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
_BYTES_BETWEEN_MAPPINGS = 128 << 20


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    # Gives an array when it is sliced, and keeps the file mapped. None for a file that is not downloaded.
    source: Any = None

    @staticmethod
    def of_safetensors(dtype: str, shape: list[int], source: Any = None) -> "Tensor":
        return Tensor(_DTYPE_NAMES.get(dtype, dtype), tuple(shape), source)

    def read(self, *ranges: range) -> NDArray[Any]:
        """The given part of each dimension, or with no ranges the whole tensor."""
        ranges = ranges or tuple(map(range, self.shape))
        # safetensors refuses an empty slice at the end of a dimension, which a rank with no share asks for.
        if not all(ranges):
            return np.empty(tuple(map(len, ranges)), self.dtype)
        return np.asarray(self.source[tuple(slice(part.start, part.stop) for part in ranges)])


class _MappedFile:
    """Pages that were read count as resident while they stay mapped, so it maps the file afresh now and then."""

    def __init__(self, path: Path, through_torch: bool) -> None:
        self._path, self._status, self._bytes_read = path, path.stat(), 0
        self._framework = "pt" if through_torch else "numpy"
        self.opened: Any = safe_open(path, self._framework)

    def read(self, name: str, slices: tuple[slice, ...]) -> NDArray[Any]:
        part = self.opened.get_slice(name)[slices]
        values: NDArray[Any] = _as_array(part) if self._framework == "pt" else part
        self._bytes_read += values.nbytes
        if self._bytes_read > _BYTES_BETWEEN_MAPPINGS:
            self._bytes_read = 0
            # If the file has been replaced or removed, the rest still comes from the old mapping.
            with suppress(OSError, SafetensorError):
                fresh = safe_open(self._path, self._framework)
                if os.path.samestat(self._path.stat(), self._status):
                    self.opened = fresh
        return values


def _as_array(tensor: Any) -> NDArray[Any]:
    """By way of integers, since torch does not know NumPy's bfloat16 and FP8."""
    import torch

    bits: NDArray[Any] = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    return bits.view(str(tensor.dtype).removeprefix("torch."))


@dataclass(frozen=True, slots=True)
class _Source:
    file: _MappedFile
    name: str

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return self.file.read(self.name, slices)


def read_tensors(folder: Path, *, through_torch: bool = False) -> dict[str, Tensor]:
    """Reads headers only, and only those of the files in the index where there is one.

    safetensors copies each slice for NumPy, but gives torch a view of the file. That is worth its import to a GPU.
    """
    names = files.weight_files(str(folder), files.list_folder(folder), folder)
    if all(name.endswith(files.GGUF) for name in names):
        return gguf_tensors(GgufModel.open(folder / name for name in names))
    return {name: tensor for file in names for name, tensor in read_header(folder / file, through_torch).items()}


def gguf_tensors(model: GgufModel) -> dict[str, Tensor]:
    """A quantized one has the name of its type, and only `formats/gguf.py` can read it."""
    return {name: Tensor(view.dtype, view.shape, view) for name, view in model.views.items()}


def read_header(file: Path, through_torch: bool = False) -> dict[str, Tensor]:
    # Opened here first, since safetensors reports every file that it cannot open as missing.
    with open_file(file) as stream:
        if file.suffix != ".safetensors":
            return {name: Tensor(one.dtype, one.shape, one) for name, one in pickled.read_entries(file, stream).items()}
        try:
            mapped = _MappedFile(file, through_torch)
            slices = {name: mapped.opened.get_slice(name) for name in mapped.opened.offset_keys()}
        except SafetensorError as error:
            raise damaged(file, f"its {file.stat().st_size} bytes are not a whole safetensors file ({error})") from None
    return {
        name: Tensor.of_safetensors(one.get_dtype(), one.get_shape(), _Source(mapped, name))
        for name, one in slices.items()
    }


def weights_mismatch(faults: list[str]) -> Failure:
    why = "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")
    return Failure("The weights do not match config.json", why, "Check that both come from the same model")


def item_bytes(dtype: str) -> int:
    return FLOATS[dtype].itemsize
