"""A server that is private to `verify`."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx

from text_gen.errors import Failure

_REPLY_SECONDS = 3600
# Is given a path and, for a POST, a body. Returns the reply's JSON.
Call = Callable[..., Any]


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[Call]:
    """Yields what calls a private server, whose log goes to standard error. It stops when `link` closes."""
    (link, theirs), key = socket.socketpair(), secrets.token_hex()
    launcher = [sys.executable, "-P", "-c", "from text_gen.entry import launcher; launcher()"]
    command = [*launcher, *flags, "--hostname", "127.0.0.1", "--port", "0", f"--owner-fd={theirs.fileno()}"]
    with theirs:
        variables = os.environ | {"API_KEY": key}
        process = subprocess.Popen(command, env=variables, stdout=sys.stderr, pass_fds=[theirs.fileno()])
    with process, link, link.makefile("rb") as messages:
        if not (url := json.loads(messages.readline() or "{}").get("url")):
            raise Failure("Nothing was compared", "the server did not start", "Mend the fault that it reports above")
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url=url, headers=headers, timeout=_REPLY_SECONDS, trust_env=False) as client:
            yield partial(_call, client)


def _call(client: httpx.Client, path: str, body: object = None) -> Any:
    try:
        reply = client.get(path) if body is None else client.post(path, json=body)
    except httpx.TransportError as error:
        raise Failure("A request failed", str(error), "Look for the cause in the server's log above") from None
    if not reply.is_success:
        raise Failure("A request failed", reply.text or reply.reason_phrase, "Try other flags or prompts")
    return reply.json()
