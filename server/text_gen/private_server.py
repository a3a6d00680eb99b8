"""A server that is private to one command, such as `verify` or `run-batch`."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from text_gen.errors import Failure

LAUNCHER = (
    sys.executable,
    "-P",
    "-c",
    "import sys; sys.argv[0] = 'text-gen-launcher'; from text_gen.entry import launcher; launcher()",
)
# A deployment's flags may have these. Each takes one value.
_ACCESS_FLAGS = ("--hostname", "--host", "--port", "-p", "--api-key")


@dataclass(frozen=True)
class Address:
    url: str
    key: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}


def without_access_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags that a private server can use, and the names of the others."""
    kept, dropped, words = [], [], iter(flags)
    for word in words:
        name, equals, _ = word.partition("=")
        if name not in _ACCESS_FLAGS:
            kept.append(word)
            continue
        dropped.append(name)
        if not equals:
            next(words, None)
    return kept, dropped


@contextmanager
def private_server(flags: Sequence[str], default_variables: Mapping[str, str] | None = None) -> Iterator[Address]:
    """Its log goes to standard error. It stops when `link` closes, so also if this process is killed."""
    (link, theirs), key = socket.socketpair(), secrets.token_hex()
    command = [*LAUNCHER, *flags, "--hostname", "127.0.0.1", "--port", "0", f"--owner-fd={theirs.fileno()}"]
    variables = {**(default_variables or {}), **os.environ, "API_KEY": key}
    with theirs:
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=sys.stderr, pass_fds=[theirs.fileno()]
        )
    with process, link, link.makefile("rb") as messages:
        if not (url := json.loads(messages.readline() or "{}").get("url")):
            raise Failure("The server did not start", "it met the fault above", "Mend that, and run this again")
        yield Address(url, key)
