"""Reads the input file, one line at a time."""

import hashlib
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from text_gen.errors import Failure

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
MAX_LINE_CHARACTERS = 64 << 20
# Files that were joined have a byte order mark inside, and DOS tools end a file with Ctrl-Z.
_PADDING = " \t\n\f\ufeff\x1a\x00"
# What decides whether two requests can share cached blocks, in the order in which templates write it.
_PREFIX_FIELDS = ("model", "adapter_id", "cache_salt", "tools", "instructions", "messages", "input", "prompt")
# About half a block of the KV cache.
_PREFIX_PIECE_BYTES = 64
_PREFIX_BYTES = 1 << 20
_LIST = "It begins a JSON list, but each line must hold one object. jq -c '.[]' turns a list into such lines"

CustomId = str | int


@dataclass(frozen=True)
class Request:
    number: int
    custom_id: CustomId
    route: str
    body: bytes
    sequences: int
    """How many of the server's permits it takes."""
    prefix: bytes
    """Requests that begin alike are neighbours when they are sorted by this."""
    digest: str
    """The same for the same request, however it is spelled as JSON."""


@dataclass(frozen=True)
class BadLine:
    number: int
    custom_id: CustomId | None
    code: str
    message: str


def read_lines(path: Path) -> Iterator[Request | BadLine]:
    """All but the empty lines. Takes UTF-8, UTF-16 and UTF-32, a byte order mark, and any line ending."""
    try:
        with path.open("rb") as stream:
            # An invalid byte spoils only its own line.
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek()[:4]), errors="surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    while (line := text.readline(1 << 20)) and not line.endswith("\n"):
                        pass
                    message = f"It has more than {MAX_LINE_CHARACTERS:,} characters. Put one request on each line"
                    yield BadLine(number, None, "line_too_long", message)
                elif line := line.strip(_PADDING):
                    yield _parse(number, line)
    except OSError as error:
        raise Failure(f"Cannot read {path}", error.strerror or str(error), "Give -i a file on this machine") from None
    except UnicodeError as error:
        raise Failure(f"Cannot read {path}", str(error), "Save it as UTF-8") from None


def _parse(number: int, line: str) -> Request | BadLine:
    try:
        line.encode()
        return _request(number, json.loads(line))
    except UnicodeEncodeError as error:
        message = f"It is not UTF-8 at column {error.start + 1}. Save the file as UTF-8, and uncompressed"
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        message = f"It is not valid JSON: {reason} at column {error.colno}. Each line must hold one whole object"
        message = _LIST if line.startswith("[") else message
    except RecursionError:
        message = "It is nested too deeply. The server takes 127 levels"
    except ValueError:
        message = "It has a number with too many digits"
    return BadLine(number, None, "invalid_json_line", message)


def _request(number: int, fields: Any) -> Request | BadLine:
    if not isinstance(fields, dict):
        return BadLine(number, None, "invalid_json_line", _LIST if isinstance(fields, list) else "It is no JSON object")
    custom_id, method, url, body = (fields.get(name) for name in ("custom_id", "method", "url", "body"))
    if not isinstance(custom_id, str | int) or isinstance(custom_id, bool):
        message = f"`custom_id` must be a string that names the request. Given: {quoted(custom_id)}"
        return BadLine(number, None, "invalid_custom_id", message)
    if method is not None and str(method).upper() != "POST":
        return BadLine(number, custom_id, "invalid_method", f"`method` must be POST. Given: {quoted(method)}")
    # Azure's batches leave out the version.
    route = "/v1/" + str(url).strip("/").removeprefix("v1/")
    if route not in ROUTES:
        message = f"`url` must be one of {', '.join(ROUTES)}. Given: {quoted(url)}"
        return BadLine(number, custom_id, "invalid_url", message)
    if not isinstance(body, dict):
        return BadLine(number, custom_id, "invalid_body", f"`body` must be an object. Given: {quoted(body)}")
    # A result is a whole reply, with the same text that a stream would have.
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    digest = hashlib.sha256(json.dumps([custom_id, route, body], sort_keys=True).encode()).hexdigest()
    return Request(number, custom_id, route, _compact(body), _sequences(body), _prefix(body), digest)


def quoted(value: object) -> str:
    """Short, and safe to show on a terminal."""
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def _compact(value: object) -> bytes:
    """Half a surrogate pair gets its escape back, for the server to judge."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _sequences(body: dict[str, Any]) -> int:
    choices, prompt = body.get("n"), body.get("prompt")
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = len(body["prompt"]) if is_several else 1
    # The server refuses any other `n`.
    return prompts * (choices if isinstance(choices, int) and 0 < choices < 1 << 16 else 1)


def _prefix(body: dict[str, Any]) -> bytes:
    """A checksum for each piece of the text, which groups the texts as sorting them would, in less room."""
    text = b"".join(_compact(body[name]) for name in _PREFIX_FIELDS if name in body)[:_PREFIX_BYTES]
    ends = range(_PREFIX_PIECE_BYTES, len(text) + 1, _PREFIX_PIECE_BYTES)
    return b"".join(zlib.crc32(text[end - _PREFIX_PIECE_BYTES : end]).to_bytes(4) for end in ends)
