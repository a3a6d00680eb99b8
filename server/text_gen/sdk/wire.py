"""Requests to the router's `/mii` route, and their replies."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from text_gen.sdk.errors import RequestError, check_names
from text_gen.sdk.messages import Arguments, Response

ROUTE = "/mii/python"
# The pause before a request that found the server full is sent again.
RETRY_SECONDS = 0.25


def settings(url: str, api_key: str | None) -> dict[str, Any]:
    """For either of httpx's clients."""
    # As bytes, since httpx takes only ASCII in a text.
    key = {b"authorization": f"Bearer {api_key}".encode()} if api_key else {}
    return {
        "base_url": url,
        "headers": {b"content-type": b"application/json"} | key,
        # A reply can take any time. The server ends a request that it cannot finish.
        "timeout": httpx.Timeout(None, connect=30),
        # Loading certificates is slow, and a proxy cannot reach this machine's own address.
        "verify": url.startswith("https:"),
        "trust_env": httpx.URL(url).host not in ("127.0.0.1", "::1", "localhost"),
    }


def body(arguments: Arguments, **fields: object) -> bytes:
    check_names(arguments, Arguments.__annotations__)
    return json.dumps({**arguments, **fields}, default=_plain).encode()


def is_full(reply: httpx.Response) -> bool:
    return reply.status_code == httpx.codes.TOO_MANY_REQUESTS


def read(reply: httpx.Response) -> Any:
    if reply.status_code == httpx.codes.UNAUTHORIZED:
        raise RequestError("The server wants another key. Pass api_key, or set API_KEY", "unauthorized")
    try:
        value = reply.json()
    except ValueError:
        raise RequestError(
            f"{reply.url} answered {reply.status_code}, and not as text-gen does", "connection"
        ) from None
    if not reply.is_success:
        raise _error(value)
    return value


class Events:
    """Reads a stream. httpx's own lines would also end at separators that a text may hold."""

    def __init__(self) -> None:
        self._pending, self._has_ended = b"", False

    def feed(self, chunk: bytes) -> Iterator[Response]:
        *lines, self._pending = (self._pending + chunk).split(b"\n")
        for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data:")):
            if "error" in event:
                raise _error(event)
            self._has_ended = event["finish_reason"] != "none"
            yield Response.from_msg_dict(event)

    def close(self) -> None:
        if not self._has_ended:
            raise RequestError("The stream broke off before its end", "connection")


@contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise RequestError(f"The server at {url} cannot be reached, or has gone: {error!r}", "connection") from error


def _error(fields: Any) -> RequestError:
    known = fields if isinstance(fields, dict) else {}
    return RequestError(str(known.get("error", fields)), known.get("error_type", "connection"))


def _plain(value: Any) -> object:
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    # NumPy's numbers and arrays.
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent as an argument")
