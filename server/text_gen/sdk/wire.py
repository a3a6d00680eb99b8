"""Requests to the router's `/mii` route, and their replies."""

import ipaddress
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from text_gen.sdk.errors import RequestError, check_names
from text_gen.sdk.messages import Arguments, Response

ROUTE = "/mii/python"


def settings(url: str, api_key: str | None, *, is_local: bool) -> dict[str, Any]:
    """For either of httpx's clients. `is_local` says that the server is on this machine, whatever its address."""
    # httpx's own error would quote the key.
    if api_key and not (api_key.isprintable() and api_key == api_key.strip()):
        raise ValueError("The API key cannot be sent in a header. Remove the line break or the space at its end")
    # As bytes, since httpx takes only ASCII in a text.
    key = {b"authorization": f"Bearer {api_key}".encode()} if api_key else {}
    address = httpx.URL(url)
    is_secure = address.scheme == "https"
    return {
        "base_url": url,
        "headers": {b"content-type": b"application/json"} | key,
        # A reply can take any time. The server ends a request that it cannot finish.
        "timeout": httpx.Timeout(None, connect=30),
        "follow_redirects": False,
        # Loading certificates is slow.
        "verify": is_secure,
        # A proxy that the environment names cannot reach this machine, and could read a key that TLS does not hide.
        "trust_env": not (is_local or _is_loopback(address.host)) and (is_secure or not api_key),
    }


def body(arguments: Arguments, **fields: object) -> bytes:
    check_names(arguments, Arguments.__annotations__)
    return json.dumps({**arguments, **fields}, default=_plain).encode()


def read(reply: httpx.Response) -> Any:
    """The body of a success."""
    try:
        return reply.json()
    except ValueError:
        raise _foreign(reply) from None


def failure(reply: httpx.Response) -> RequestError:
    if reply.status_code == httpx.codes.UNAUTHORIZED:
        message = "The server wants another key. Pass api_key; API_KEY is read only for a deployment found by its name"
        return RequestError(message, "unauthorized")
    if reply.has_redirect_location:
        where = reply.headers["location"]
        return RequestError(f"{reply.url} redirects to {where!r}. If you trust that server, use its URL", "connection")
    try:
        return _error(reply.json())
    except ValueError:
        return _foreign(reply)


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


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _foreign(reply: httpx.Response) -> RequestError:
    return RequestError(f"{reply.url} answered {reply.status_code}, and not as text-gen does", "connection")


def _error(fields: Any) -> RequestError:
    known = fields if isinstance(fields, dict) else {}
    error = known.get("error", fields)
    # The routes under /v1 answer in OpenAI's shape.
    return RequestError(
        str(error.get("message", error) if isinstance(error, dict) else error), known.get("error_type", "connection")
    )


def _plain(value: Any) -> object:
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    # NumPy's numbers and arrays.
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent as an argument")
