"""Reads a GGUF file's header: its metadata and its table of tensors.

The `gguf` library's reader makes several arrays for each token, which takes seconds on any real vocabulary.
"""

import math
import mmap
import os
import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.gguf.tensor_types import TYPES, TensorType, unsupported_type
from text_gen.checkpoint.text import cannot_read, damaged, refuse_pointer
from text_gen.errors import Failure

MAGIC = b"GGUF"
# The forerunners of GGUF.
OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Each is many times what any published model has.
_MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS, _MOST_HEADER_BYTES = 1 << 14, 1 << 17, 1 << 22, 128 << 20
_MOST_DIMENSIONS = 4
# Less than this is quicker to copy than to map, and a mapping takes a file descriptor.
_LEAST_MAPPED_BYTES = 1 << 20


class File(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def size(self) -> int: ...

    def read(self, start: int, count: int) -> bytes | memoryview: ...


class LocalFile:
    """Stays open, so the same content is read even if the name is given to another file."""

    def __init__(self, path: Path) -> None:
        try:
            # Opening a pipe would otherwise wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise cannot_read(path, error) from None
        weakref.finalize(self, os.close, self._descriptor)
        self.path, self.size = path, os.fstat(self._descriptor).st_size

    def read(self, start: int, count: int) -> bytes | memoryview:
        """A large part gets a mapping of its own, whose pages stop counting as resident with the last view of it."""
        try:
            if os.fstat(self._descriptor).st_size < start + count:
                raise damaged(self.path, "it was cut short while it was being read")
            if count < _LEAST_MAPPED_BYTES:
                return os.pread(self._descriptor, count, start)
            before, flags = start % mmap.ALLOCATIONGRANULARITY, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            mapped = mmap.mmap(self._descriptor, before + count, flags, mmap.PROT_READ, offset=start - before)
        except OSError as error:
            raise cannot_read(self.path, error) from None
        return memoryview(mapped)[before:]


@dataclass(frozen=True)
class Strings:
    """An array of strings, which is decoded only if it is asked for."""

    data: bytes
    # Where each one's length stands, and then where the last ends.
    edges: list[int]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def decoded(self) -> list[str]:
        """With the lengths zeroed, all are decoded in one call, unless some have zeros of their own."""
        data, starts = np.frombuffer(self.data, np.uint8)[: self.edges[-1]].copy(), np.array(self.edges[:-1], np.intp)
        for place in range(4):
            data[starts + place] = 0
        if np.count_nonzero(own := data[self.edges[0] :]) == len(own) - 8 * len(self):
            return own.tobytes().decode(errors="replace").split("\0" * 8)[1:]
        return [self.data[start + 8 : end].decode(errors="replace") for start, end in pairwise(self.edges)]


class Stored(NamedTuple):
    """A tensor in a file. Its shape is in NumPy's order, which is the reverse of GGUF's."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    file: File
    start: int

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block * self.type.block_bytes

    def rows(self, index: range | NDArray[np.intp]) -> NDArray[np.uint8]:
        """`(rows, row_bytes)`, counted through all dimensions but the last. A range is not copied."""
        if not len(index):
            return np.empty((0, self.row_bytes), np.uint8)
        first, last = (index[0], index[-1]) if isinstance(index, range) else (int(index.min()), int(index.max()))
        data = self.file.read(self.start + first * self.row_bytes, (last + 1 - first) * self.row_bytes)
        span = np.frombuffer(data, np.uint8).reshape(-1, self.row_bytes)
        return span if isinstance(index, range) else span.take(index - first, 0)


@dataclass(frozen=True)
class Header:
    path: Path
    # Arrays are NumPy's or `Strings`.
    metadata: dict[str, Any]
    tensors: dict[str, Stored]


def read_set(files: Sequence[File]) -> Header:
    """The metadata of the first file, and the tensors of all."""
    headers = list(map(_read_header, files))
    first, tensors = headers[0], dict[str, Stored]()
    for index, header in enumerate(headers):
        number, count = (_whole(header, f"split.{name}", 0) for name in ("no", "count"))
        if (number, count or 1) != (index, len(files)):
            why = f"it is part {number + 1} of {count or 1} by its header, and {index + 1} of {len(files)} by its name"
            remedy = "Give all parts the names that they were published with, such as NAME-00001-of-00003.gguf"
            raise Failure(f"{header.path} is not the part of a split set that it should be", why, remedy)
        tensors |= header.tensors
    listed = sum(len(header.tensors) for header in headers)
    if not len(tensors) == listed == _whole(first, "split.tensors.count", listed):
        why = "some tensors are in none of them, or in two"
        raise Failure(f"The parts of {first.path} do not belong together", why, "Copy or download all of them again")
    return Header(first.path, first.metadata, tensors)


def _whole(header: Header, key: str, default: int) -> int:
    if not isinstance(value := header.metadata.get(key, default), int):
        raise damaged(header.path, f"`{key}` is not a whole number")
    return value


def _read_header(file: File) -> Header:
    reader = _Reader(file)
    _require_gguf(file.path, reader.data)
    reader.skip(8)
    tensor_count, key_count = reader.count("tensors", _MOST_TENSORS), reader.count("keys", _MOST_KEYS)
    header = Header(file.path, {reader.string(): reader.value() for _ in range(key_count)}, {})
    entries = [reader.tensor() for _ in range(tensor_count)]
    if (alignment := _whole(header, "general.alignment", 32)) < 1 or alignment & (alignment - 1):
        raise damaged(file.path, f"`general.alignment` is {alignment}, which is no power of two")
    data_start = end = reader.position + -reader.position % alignment
    for entry in sorted(entries, key=lambda entry: entry.start):
        if entry.name in header.tensors or data_start + entry.start < end:
            raise damaged(file.path, f"the tensor `{entry.name}` has the name or the bytes of another")
        header.tensors[entry.name] = entry._replace(start=data_start + entry.start)
        end = data_start + entry.start + entry.row_count * entry.row_bytes
    if entries and end > file.size:
        raise _cut_short(file, f"its tensors end at byte {end}")
    return header


def _require_gguf(path: Path, start: bytes) -> None:
    refuse_pointer(path, start)
    remedy = "Download a newer file, or convert the model again with today's llama.cpp"
    if start.startswith(OLDER_MAGICS):
        raise Failure(f"{path} is not a GGUF file", "it is in one of the GGML formats that came before GGUF", remedy)
    if not start.startswith(MAGIC) or len(start) < 8:
        raise damaged(path, f"it starts with {start[:16]!r}, and not as a GGUF file does" if start else "it is empty")
    if (version := int.from_bytes(start[4:8], "little")) in (2, 3):
        return
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        why = "it was made for big-endian machines, such as IBM Z"
        raise Failure(f"{path} is big-endian", why, "Download the usual file, or run: gguf-convert-endian FILE little")
    why = "text-gen reads versions 2 and 3"
    raise Failure(f"{path} has version {version} of GGUF", why, remedy if version < 2 else "Upgrade text-gen")


def _cut_short(file: File, why: str) -> Failure:
    return Failure(f"{file.path} is cut short", f"it has {file.size} bytes, but {why}", "Copy or download it again")


class _Reader:
    """Holds the start of the file, and fetches more of it as the header goes on."""

    def __init__(self, file: File) -> None:
        self._file, self.position = file, 0
        self.data = bytes(file.read(0, min(file.size, 1 << 16)))

    def skip(self, count: int) -> int:
        """Returns where those bytes start."""
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            if self.position > _MOST_HEADER_BYTES:
                raise damaged(self._file.path, f"its header claims to be longer than {_MOST_HEADER_BYTES >> 20} MiB")
            if self.position > self._file.size:
                raise _cut_short(self._file, "its header goes on")
            end = min(max(self.position, 4 * len(self.data)), self._file.size, _MOST_HEADER_BYTES)
            self.data += self._file.read(len(self.data), end - len(self.data))
        return start

    def number(self, code: str) -> Any:
        start = self.skip(struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{code}", self.data, start)[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > most:
            raise damaged(self._file.path, f"its header claims {count} {what}, and the limit is {most}")
        return count

    def string(self) -> str:
        start = self.skip(self.number("Q"))
        return self.data[start : self.position].decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.number("I")) == _STRING:
            return self.string()
        if kind != _ARRAY:
            value = self.number(code := self._code(kind))
            # The shortest decimal, since 1e-05 is what the model's config had.
            return float(str(np.float32(value))) if code == "f" else value
        kind, count = self.number("I"), self.count("items in an array", _MOST_ITEMS)
        if kind == _STRING:
            return self._strings(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        start = self.skip(count * dtype.itemsize)
        return np.frombuffer(self.data[start : self.position], dtype)

    def tensor(self) -> Stored:
        name = self.string()
        shape = tuple([self.number("Q") for _ in range(self.count("dimensions", _MOST_DIMENSIONS, "I"))][::-1]) or (1,)
        if (kind := TYPES.get(number := self.number("I"))) is None:
            raise unsupported_type(self._file.path, name, number)
        if not all(shape) or shape[-1] % kind.block:
            raise damaged(self._file.path, f"`{name}` has the shape {list(shape)}, which {kind.name} cannot have")
        return Stored(name, kind, shape, self._file, self.number("Q"))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._file.path, f"a value before byte {self.position} is of the unknown type {kind}")
        return _NUMBERS[kind]

    def _strings(self, count: int) -> Strings:
        """A vocabulary has up to a million, so the loop does as little as it can."""
        edges, length_at = [self.position], _LENGTH.unpack_from
        while len(edges) <= count:
            at, data = edges[-1], self.data
            try:
                for _ in range(count + 1 - len(edges)):
                    edges.append(at := at + 8 + length_at(data, at)[0])
            except (struct.error, OverflowError):
                self.skip(at + 8 - self.position)
        self.skip(edges[-1] - self.position)
        return Strings(self.data, edges)
