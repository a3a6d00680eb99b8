"""The calls that `verify` makes to its server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx

from text_gen.errors import Failure
from text_gen.private_server import private_server

_REPLY_SECONDS = 3600
# Is given a path and, for a POST, a body. Returns the reply's JSON.
Call = Callable[..., Any]


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[Call]:
    """Yields what calls a private server."""
    with (
        private_server(flags) as server,
        httpx.Client(base_url=server.url, headers=server.headers, timeout=_REPLY_SECONDS, trust_env=False) as client,
    ):
        yield partial(_call, client)


def _call(client: httpx.Client, path: str, body: object = None) -> Any:
    try:
        reply = client.get(path) if body is None else client.post(path, json=body)
    except httpx.TransportError as error:
        raise Failure("A request failed", str(error), "Look for the cause in the server's log above") from None
    if not reply.is_success:
        raise Failure("A request failed", reply.text or reply.reason_phrase, "Try other flags or prompts")
    return reply.json()
