"""A client for streamed completions that costs next to nothing, since it may share the cores with the server.

httpx takes several times as long for each event, which a small model on few cores would feel.
"""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote, urlsplit

_CONNECT_SECONDS = 10
_DEADLINE_SECONDS = 1800
_ERROR_BYTES = 1000


class BenchmarkError(Exception):
    """The run cannot give a valid figure."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    """What comes before `/v1`."""
    model: str
    api_key: str | None = field(default=None, repr=False)
    chat: bool = False
    options: Mapping[str, object] = field(default_factory=dict)
    """As `Request.options`, for every request."""


@dataclass(frozen=True)
class Request:
    prompt: str
    tokens_out: int
    options: Mapping[str, object] = field(default_factory=dict)
    """More fields of the body. None leaves one out."""


@dataclass(frozen=True)
class Reply:
    sent: float
    arrivals: list[float]
    """Of the events that held a token. Never empty."""
    tokens_in: int | None
    """By the server's count, if it gave one."""
    tokens_out: int

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


async def complete(endpoint: Endpoint, request: Request, on_token: Callable[[int], None] | None = None) -> Reply:
    """`on_token` is told how many have arrived so far."""
    prompt = (
        {"messages": [{"role": "user", "content": request.prompt}]} if endpoint.chat else {"prompt": request.prompt}
    )
    fields = {
        "model": endpoint.model,
        **prompt,
        "max_tokens": request.tokens_out,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **endpoint.options,
        **request.options,
    }
    body = json.dumps({name: value for name, value in fields.items() if value is not None}).encode()
    path = "/v1/chat/completions" if endpoint.chat else "/v1/completions"
    sent, ended = time.perf_counter(), False
    arrivals: list[float] = []
    usage: dict[str, int] = {}
    async with aclosing(_fetch(endpoint, path, body)) as pieces:
        async for event in _events(pieces):
            if "error" in event:
                raise BenchmarkError(f"a stream ended with an error: {event['error']!r}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                ended = ended or bool(choice.get("finish_reason"))
                if _holds_token(choice) and len(arrivals) < request.tokens_out:
                    arrivals.append(time.perf_counter())
                    if on_token:
                        on_token(len(arrivals))
    if not arrivals or not (ended or usage):
        raise BenchmarkError(f"a stream from {path} closed unfinished, after {len(arrivals)} tokens")
    return Reply(sent, arrivals, usage.get("prompt_tokens"), usage.get("completion_tokens", len(arrivals)))


async def served_models(endpoint: Endpoint) -> list[str]:
    body = b"".join([piece async for piece in _fetch(endpoint, "/v1/models", None)])
    try:
        return [str(model["id"]) for model in json.loads(body)["data"]]
    except (ValueError, KeyError, TypeError):
        raise BenchmarkError(f"/v1/models gave no list of models, but {body[:100]!r}") from None


def _holds_token(choice: dict[str, Any]) -> bool:
    """A chat opens with an event that only names the role, and some servers close with an empty one."""
    if "delta" in choice:
        return any(value for name, value in (choice["delta"] or {}).items() if name != "role")
    return bool(choice.get("text")) or not choice.get("finish_reason")


async def _events(pieces: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    pending = b""
    async for piece in pieces:
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                try:
                    yield dict(json.loads(data))
                except (ValueError, TypeError):
                    raise BenchmarkError(f"an event is no JSON object: {data[:100]!r}") from None


async def _fetch(endpoint: Endpoint, path: str, body: bytes | None) -> AsyncGenerator[bytes]:
    """Yields the body of a successful reply as it arrives."""
    url = urlsplit(endpoint.url)
    secure = url.scheme == "https"
    head = [f"{'POST' if body else 'GET'} {quote(url.path, '/%')}{path} HTTP/1.1", f"Host: {url.netloc}"]
    head += ["Connection: close", *([f"Authorization: Bearer {endpoint.api_key}"] if endpoint.api_key else [])]
    head += ["Content-Type: application/json", f"Content-Length: {len(body)}"] if body else []
    try:
        connecting = asyncio.open_connection(url.hostname, url.port or (443 if secure else 80), ssl=secure and _tls())
        reader, writer = await asyncio.wait_for(connecting, _CONNECT_SECONDS)
        with closing(writer):
            deadline = asyncio.get_running_loop().call_later(_DEADLINE_SECONDS, reader.set_exception, TimeoutError())
            try:
                writer.write("\r\n".join([*head, "", ""]).encode() + (body or b""))
                status, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")
                pieces = _body(reader, {name: value.strip() for name, _, value in (h.partition(":") for h in headers)})
                if (code := status.partition(" ")[2][:3]) != "200":
                    said = (await anext(pieces, b""))[:_ERROR_BYTES].decode(errors="replace")
                    raise BenchmarkError(f"{path} answered {code}: {said!r}")
                async for piece in pieces:
                    yield piece
            finally:
                deadline.cancel()
    except (OSError, EOFError, ValueError, asyncio.LimitOverrunError) as error:
        raise BenchmarkError(f"the connection to {endpoint.url} failed: {str(error) or 'it timed out'}") from error


async def _body(reader: asyncio.StreamReader, headers: dict[str, str]) -> AsyncIterator[bytes]:
    if "chunked" in headers.get("transfer-encoding", ""):
        while size := int((await reader.readuntil(b"\r\n")).partition(b";")[0], 16):
            yield (await reader.readexactly(size + 2))[:-2]
    elif "content-length" in headers:
        yield await reader.readexactly(int(headers["content-length"]))
    else:
        while piece := await reader.read(1 << 16):
            yield piece


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
