"""Text and JSON files as editors and Windows tools save them."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import rapidjson

from text_gen.errors import Failure

_LFS_POINTER = b"version https://git-lfs."


def refuse_pointer(path: Path, start: bytes) -> None:
    """`start` is the file's first bytes."""
    if start.startswith(_LFS_POINTER):
        remedy = f"Run `git lfs install && git lfs pull` in {path.parent}, or give the model's Hub id instead"
        raise Failure(f"{path} is a Git LFS pointer", "the folder was cloned without its large files", remedy)


def cannot_read(path: Path, error: OSError) -> Failure:
    return Failure(
        f"Cannot read {path}", error.strerror or str(error), "Check that the model is complete and may be read"
    )


def damaged(path: Path, why: str) -> Failure:
    return Failure(f"{path} is damaged", why, "Copy or download it again")


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens one of a model's files, and explains why it cannot be read."""
    try:
        with path.open("rb") as stream:
            refuse_pointer(path, stream.peek())
            yield stream
    except OSError as error:
        raise cannot_read(path, error) from None


def read_text(path: Path) -> str:
    """Takes UTF-8, UTF-16 and UTF-32, with or without a byte order mark, and any line ending."""
    with open_file(path) as stream:
        content = stream.read()
    encoding = json.detect_encoding(content)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        why = f"byte {error.start} is not valid {encoding.upper()}"
        raise Failure(f"Cannot read {path}", why, "Save the file as UTF-8, or download it again") from None


def read_json(path: Path) -> tuple[dict[str, Any], str]:
    """The object in a file, and its text as Python's own parser takes it. Trailing commas are forgiven."""
    text = read_text(path)
    try:
        value, text = _parse(text)
    except (ValueError, RecursionError) as error:
        why = str(error) if text.strip() else "it is empty"
        raise Failure(f"{path} is not valid JSON", why, "Correct the file, or download it again") from None
    if not isinstance(value, dict):
        raise Failure(f"{path} is not a JSON object", f"it holds a {type(value).__name__}", "Download it again")
    return value, text


def _parse(text: str) -> tuple[Any, str]:
    """Strict text is returned as it is, so that the file itself can go to the router and to transformers."""
    try:
        return json.loads(text), text
    except ValueError:
        # If this fails too, Python's message is the one to show, since it has a line and a column.
        with suppress(ValueError):
            value = rapidjson.loads(text, parse_mode=rapidjson.PM_TRAILING_COMMAS)
            return value, json.dumps(value)
        raise


def read_json_object(path: Path) -> dict[str, Any]:
    return read_json(path)[0]


def read_finite_json(path: Path) -> str:
    """The text with null for each `Infinity` and `NaN`. Python writes those, but they are not JSON."""
    value, text = read_json(path)
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return text
