"""Reads the header of a weight file on the Hub without downloading the file."""

import io
import re
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, get_session, hf_hub_url
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils._headers import build_hf_headers

from text_gen.checkpoint import pickled
from text_gen.checkpoint.tensors import Tensor
from text_gen.checkpoint.text import damaged, refuse_pointer

_SECONDS = 15
# Enough for most headers in one request.
_BUFFER_BYTES = 1 << 17


class NoRanges(Exception):
    """The server will not give parts of this file. A download either works or explains why not."""


def read_header(model: str, commit: str, name: str, size: int) -> dict[str, Tensor] | None:
    """None if the server will not give parts of the file."""
    file = Path(model, name)
    stream = io.BufferedReader(_RemoteFile(hf_hub_url(model, name, revision=commit), size), _BUFFER_BYTES)
    try:
        # This read comes first, since the client would take a whole file into memory from a server that ignores ranges.
        refuse_pointer(file, start := stream.peek())
        if file.suffix != ".safetensors":
            return {key: Tensor(entry.dtype, entry.shape) for key, entry in pickled.read_entries(file, stream).items()}
        tensors = HfApi().parse_safetensors_file_metadata(model, name, revision=commit, timeout=_SECONDS).tensors
    except (NoRanges, httpx.HTTPError):
        return None
    except (errors.SafetensorsParsingError, TypeError, AttributeError) as error:
        raise damaged(file, f"it does not start with a safetensors header ({error})") from None
    end = 8 + int.from_bytes(start[:8], "little") + max((info.data_offsets[1] for info in tensors.values()), default=0)
    if end != size:
        raise damaged(file, f"it has {size} bytes, but its tensors end at byte {end}")
    return {key: Tensor.of_safetensors(info.dtype, info.shape) for key, info in tensors.items()}


class HubFile:
    """A GGUF file, whose errors name it by its repository."""

    def __init__(self, model: str, commit: str, name: str, size: int) -> None:
        self.path, self.size = Path(model, name), size
        self._stream = io.BufferedReader(_RemoteFile(hf_hub_url(model, name, revision=commit), size))

    def read(self, start: int, count: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(count)


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        if start >= end:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET", self._url, headers=headers, timeout=_SECONDS, follow_redirects=True
            ) as reply:
                is_part = reply.status_code == 206 and re.match(f"bytes {start}-", reply.headers["Content-Range"])
                content = reply.read()[: end - start] if is_part else b""
        except Exception as error:
            raise NoRanges from error
        if not content:
            raise NoRanges
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
