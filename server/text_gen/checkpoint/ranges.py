"""Reads parts of a file on the Hub without downloading it."""

import io
import re
from typing import IO, Any

from huggingface_hub import get_session
from huggingface_hub.utils._headers import build_hf_headers

_SECONDS = 15
# Enough for most headers in one request.
_BUFFER_BYTES = 1 << 17


class NoRanges(Exception):
    """The server will not give parts of this file. A download either works or explains why not."""


def open_url(url: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_RemoteFile(url, size), _BUFFER_BYTES)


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
