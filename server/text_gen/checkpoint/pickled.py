"""Finds where each tensor lies in a PyTorch `.bin` file, so that it can be mapped like one in a safetensors file.

Both the zip format and the one before it keep each storage as plain bytes, described by a pickle. As with torch's
`weights_only`, that pickle can name nothing but tensors and dictionaries, so no code in a checkpoint ever runs.

`torch.load` cannot do this job. With `weights_only`, torch 2.16 refuses the older format, and importing it adds about
280 MiB and seconds to every shard. It also needs the whole file, so the check would have to wait for the download.
"""

import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.text import damaged
from text_gen.errors import Failure

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "DoubleStorage": ("float64", 8),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}
# What the parsers raise when they are given something else.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, EOFError, OverflowError, MemoryError)


class _NotOnlyTensors(Exception):
    """Its argument is the class or function that the file asks for."""


@dataclass(frozen=True)
class Entry:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    # These two are in bytes.
    offset: int
    strides: tuple[int, ...]

    def __getitem__(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        """A view, whose mapping lasts as long as it does."""
        return np.ndarray(self.shape, self.dtype, np.memmap(self.file, mode="r"), self.offset, self.strides)[slices]


class _Storage(NamedTuple):
    key: str
    dtype: str
    item_bytes: int
    length: int


class _View(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise _NotOnlyTensors(f"{module}.{name}")

    def persistent_load(self, saved: Any) -> _Storage:
        _, (dtype, item_bytes), key, _, length, *view = saved
        if any(view):
            raise ValueError("it has views of storages, which no torch since 0.4 writes")
        return self.storages.setdefault(key, _Storage(key, dtype, item_bytes, length))


def read_entries(file: Path, stream: IO[bytes]) -> dict[str, Entry]:
    """`stream` has the contents of `file`, which need not be there yet."""
    try:
        return _read_entries(file, stream)
    except _NotOnlyTensors as error:
        why = f"loading it would call `{error}`, and code in a checkpoint is never run"
        remedy = "If you trust the file, load it with torch and save the model with save_pretrained"
        raise Failure(f"{file} holds more than plain tensors", why, remedy) from None
    except (*_DAMAGE, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise damaged(file, str(error)) from None


def _read_entries(file: Path, stream: IO[bytes]) -> dict[str, Entry]:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    is_zip = stream.read(4) == b"PK\x03\x04"
    stream.seek(0)
    saved, starts = _read_zip(stream) if is_zip else _read_legacy(stream)
    entries = {}
    for name, view in saved.items():
        if not isinstance(view, _View):
            continue
        storage, first, shape, strides = view
        last = first + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if min(first, 0, *shape, *strides) < 0 or (all(shape) and last >= storage.length):
            raise ValueError(f"`{name}` lies outside its storage")
        if (end := starts[storage.key] + storage.length * storage.item_bytes) > size:
            raise ValueError(f"it has {size} bytes, but `{name}` ends at byte {end}")
        offset, steps = (
            starts[storage.key] + first * storage.item_bytes,
            (step * storage.item_bytes for step in strides),
        )
        entries[str(name)] = Entry(file, storage.dtype, tuple(shape), offset, tuple(steps))
    if not entries:
        raise ValueError(f"it has no tensors at its top, only {', '.join(map(str, saved))[:200] or 'nothing'}")
    return entries


def _read_zip(stream: IO[bytes]) -> tuple[Any, dict[str, int]]:
    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was written on a big-endian machine")
        with archive.open(members["data.pkl"]) as description:
            unpickler = _Unpickler(description)
            saved = unpickler.load()
        # A member's bytes end where the next begins. That saves a read for each, which over HTTP is a request.
        headers = sorted(member.header_offset for member in members.values())
        ends = dict(pairwise(headers))
    starts = {}
    for key, storage in unpickler.storages.items():
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < storage.length * storage.item_bytes:
            raise ValueError("its tensors are compressed or cut short, which torch.save never does")
        start = ends.get(member.header_offset, 0) - member.file_size - 16
        # torch aligns each to 64 bytes and follows it with a descriptor of 16. Any other layout is looked up.
        if start <= member.header_offset or start % 64 or not member.flag_bits & 8:
            stream.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
        starts[key] = start
    return saved, starts


def _read_legacy(stream: IO[bytes]) -> tuple[Any, dict[str, int]]:
    if _Unpickler(stream).load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _version, _system = _Unpickler(stream).load(), _Unpickler(stream).load()
    unpickler = _Unpickler(stream)
    saved, keys = unpickler.load(), _Unpickler(stream).load()
    starts, position = {}, stream.tell()
    for key in keys:
        # Each storage comes after its length, which takes eight bytes.
        starts[key] = position + 8
        position = starts[key] + unpickler.storages[key].length * unpickler.storages[key].item_bytes
    return saved, starts
