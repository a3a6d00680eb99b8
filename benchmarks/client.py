"""A client for streamed `/v1/completions` that costs next to nothing, since it shares the cores with the server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

_DEADLINE_SECONDS = 1800


class BenchmarkError(Exception):
    """The run cannot give a valid figure."""


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    model: str


@dataclass(frozen=True)
class Request:
    prompt: str
    tokens_in: int
    tokens_out: int


async def complete(endpoint: Endpoint, request: Request, on_token: Callable[[int], None] | None = None) -> list[float]:
    """Returns the time at which each token arrived. `on_token` is told how many have so far."""
    body = {
        "model": endpoint.model,
        "prompt": request.prompt,
        "max_tokens": request.tokens_out,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals: list[float] = []
    usage: dict[str, int] = {}
    async with asyncio.timeout(_DEADLINE_SECONDS):
        async for event in _events(_post(endpoint, "/v1/completions", json.dumps(body).encode())):
            if "error" in event:
                raise BenchmarkError(f"a stream ended with an error: {event['error']}")
            usage = event.get("usage") or usage
            # Some servers close with an empty choice, which is no token.
            if event.get("choices") and len(arrivals) < request.tokens_out:
                arrivals.append(time.perf_counter())
                if on_token:
                    on_token(len(arrivals))

    # A server that did other work than the rest cannot be compared with them.
    counted = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if counted != (request.tokens_in, request.tokens_out) or not arrivals:
        raise BenchmarkError(f"asked for {request.tokens_in} tokens in and {request.tokens_out} out, but got {counted}")
    return arrivals


async def _events(pieces: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    pending = b""
    async for piece in pieces:
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield json.loads(data)


async def _post(endpoint: Endpoint, path: str, body: bytes) -> AsyncIterator[bytes]:
    """Yields the body of a successful reply as it arrives."""
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    with closing(writer):
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {endpoint.host}:{endpoint.port}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        status, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")
        if status.split()[1] != "200":
            raise BenchmarkError(f"the server answered {status}: {(await reader.read(2000)).decode(errors='replace')}")
        if any(header.startswith("transfer-encoding:") and "chunked" in header for header in headers):
            while size := int(await reader.readuntil(b"\r\n"), 16):
                yield (await reader.readexactly(size + 2))[:-2]
        else:
            while piece := await reader.read(1 << 16):
                yield piece
