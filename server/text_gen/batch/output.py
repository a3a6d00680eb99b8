"""The output file, which is also the record of how far a job has come.

Results are appended as they arrive, so a kill can leave at most half a line. Any other change goes through a new file
that takes the old one's name.
"""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from text_gen.batch.index import Extent, Index
from text_gen.batch.lines import quoted
from text_gen.batch.results import ANY_BEGINNING, BEGINNING, Result, model_tag, result_id
from text_gen.errors import Failure

# Enough to tell a result from anything else, before a line of any length is read.
_HEAD_BYTES = 64


class Output:
    """Holds a lock on the file until `close`."""

    def __init__(self, path: Path, index: Index) -> None:
        self._name, self._index = path, index
        if path.exists() and not path.is_file():
            raise Failure(f"Cannot write {path}", "it is not a regular file, which resuming needs", "Give -o a file")
        # A link keeps pointing at the results.
        self._path = Path(os.path.realpath(path))
        self._is_new = not self._path.exists()
        with self._writing():
            self._file = self._locked(self._path)
        # Whether the file holds anything but the index's results and their line breaks.
        self._has_leftovers = False

    def close(self) -> None:
        with self._file, suppress(OSError):
            if self._is_new and not self._size():
                self._path.unlink()

    def resume(self, model: str, *, discard_stale: bool) -> int:
        """Enters the answers that still hold in the index, and counts the stale ones. Changes nothing in the file."""
        stale = 0
        for number, extent, fields in self._each_result():
            if fields["error"] is not None:
                continue
            found = self._index.find(fields["custom_id"])
            if not fields["id"].startswith(model_tag(model)):
                why = f"was not made by {model}"
            elif not found:
                why = "is for no request of the input"
            elif fields["id"] != result_id(model, found[1]):
                why = f"is for a request that has changed since, on line {found[0]} of the input"
            elif self._index.has_result(found[0]):
                why = "is there twice"
            else:
                self._index.add_result(found[0], extent)
                continue
            if not discard_stale:
                raise Failure(
                    f"{self._name} holds the answers of another job",
                    f"the answer to {quoted(fields['custom_id'])} on its line {number} {why}",
                    "Give -o another file, or pass --discard-stale to keep only the answers that still hold",
                )
            stale += 1
        kept = sum(extent.length + 1 for extent in self._index.each_result())
        ends_a_line = not kept or os.pread(self._file.fileno(), 1, kept - 1) == b"\n"
        self._has_leftovers = self._size() != kept or not ends_a_line
        return stale

    def drop_leftovers(self) -> None:
        """Removes errors, stale answers and half a line, whose requests are about to be tried again."""
        if self._has_leftovers:
            self.sort()

    def append(self, number: int, result: Result) -> None:
        line, start = result.line(), self._size()
        with self._writing():
            rest = memoryview(line + b"\n")
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        self._index.add_result(number, Extent(start, len(line)))

    def sort(self) -> None:
        """Leaves just the index's results, in the order of the input."""
        new_path = self._path.with_name(f".{self._path.name}.sorting")
        with self._writing():
            # An earlier run may have been killed here.
            new_path.unlink(missing_ok=True)
            new = self._locked(new_path)
            try:
                shutil.copymode(self._path, new_path)
                for extent in self._index.each_result():
                    new.write(os.pread(self._file.fileno(), extent.length, extent.start) + b"\n")
                new.flush()
                os.fsync(new.fileno())
                new_path.replace(self._path)
            except BaseException:
                new_path.unlink(missing_ok=True)
                new.close()
                raise
        self._file.close()
        self._file, self._has_leftovers = new, False
        self._index.pack_results()

    def _each_result(self) -> Iterator[tuple[int, Extent, dict[str, Any]]]:
        """With the number of its line."""
        self._file.seek(0)
        for number, head in enumerate(iter(lambda: self._file.readline(_HEAD_BYTES), b""), 1):
            line = head.removeprefix(codecs.BOM_UTF8)
            start = self._file.tell() - len(line)
            if not line.strip():
                continue
            is_ours = bool(ANY_BEGINNING.match(line))
            if is_ours and not line.endswith(b"\n"):
                line += self._file.readline()
            if is_ours and (fields := _fields(line)):
                yield number, Extent(start, len(line.rstrip())), fields
            elif not line.endswith(b"\n") and self._is_cut_off(line, is_ours, start):
                return
            else:
                raise Failure(
                    f"{self._name} holds something else",
                    f"its line {number} is not a result of run-batch",
                    "Give -o another file, or remove what does not belong",
                )

    def _is_cut_off(self, line: bytes, is_ours: bool, start: int) -> bool:
        """Whether a kill or a loss of power explains the rest of the file. The latter can leave zeros."""
        written = line.rstrip(b"\0")
        has_begun = is_ours or (BEGINNING.startswith(written) and bool(written or start))
        return has_begun and not any(piece.strip(b"\0") for piece in iter(lambda: self._file.read(1 << 16), b""))

    def _locked(self, path: Path) -> IO[bytes]:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have put a new file in its place just before the lock.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except BlockingIOError:
            pass
        except OSError:
            # Some network file systems have no locks.
            return file
        file.close()
        raise Failure(f"{self._name} is in use", "another run-batch is writing it", "Wait for that, or stop it")

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Check that its folder exists, may be written to and has room. Then run this again to resume"
            raise Failure(f"Cannot write {self._name}", error.strerror or str(error), remedy) from None


def _fields(line: bytes) -> dict[str, Any] | None:
    try:
        fields: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_whole = fields.keys() >= {"custom_id", "response", "error"} and isinstance(fields["id"], str)
    return fields if is_whole else None
