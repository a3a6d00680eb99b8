"""Joins a Ray cluster, or says in seconds why not. Ray by itself goes on trying for many minutes."""

import logging
import os
import re
import socket
import sys
import threading
from urllib.parse import urlsplit

from text_gen import events
from text_gen.errors import Failure

_CONNECT_SECONDS = 3
_JOIN_SECONDS = 20
_VARIABLES = {
    # Also how long Ray looks for a node on this machine.
    "RAY_gcs_server_request_timeout_seconds": "5",
    # Under `uv run`, Ray would otherwise upload the working folder and build an environment on each host.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's notices, such as that of a dead node, go into the launcher's log.
    "RAY_COLOR_PREFIX": "0",
}


def join(address: str) -> None:
    os.environ.update(_VARIABLES | dict(os.environ))
    try:
        import ray
    except ImportError as error:
        remedy = "Install text-gen with its ray extra, here and on every host: see docs/ray.md"
        raise Failure("--ray-address needs Ray", f"{sys.executable} cannot import it ({error})", remedy) from None

    what = f"Cannot join the Ray cluster at {address}"
    if address != "auto":
        _probe(what, address)
    elif re.search("://|^local$", os.environ.get("RAY_ADDRESS", "")):
        raise Failure(
            what, "RAY_ADDRESS names Ray's client, its job server or a new cluster", "Pass the head's HOST:PORT"
        )
    why = f"Ray has had no usable answer for {_JOIN_SECONDS} s"
    remedy = "Give the port of `ray start --head --port`, by default 6379, and check `ray status`"
    deadline = threading.Timer(_JOIN_SECONDS, _give_up, [Failure(what, why, remedy)])
    deadline.start()
    # Ray puts the working folder first in its workers' path, where a user's file could shadow a module.
    os.chdir("/")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise _explain(what, address, error) from None
    finally:
        deadline.cancel()


def _probe(what: str, address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        why = str(getattr(error, "strerror", None) or error).lower()
        raise Failure(what, why, "Check the address, and that `ray start --head` runs there") from None


def _explain(what: str, address: str, error: BaseException) -> Failure:
    why = str(error.__cause__ or error).strip()
    if "No node info found" in why:
        remedy = (
            f"Run `ray start --address {address} --num-cpus 0 --num-gpus 0` here, or start the launcher on the head"
        )
        return Failure(what, "this machine is not one of its nodes", remedy)
    if why.startswith("Could not find any running Ray"):
        # The rest names flags of Ray's own.
        return Failure(what, why.partition(". ")[0], "Run `ray start` on this machine, as the head or with --address")
    return Failure(what, why, "Check `ray status`, Ray's token, and that every node has the same Ray and Python")


def _give_up(failure: Failure) -> None:
    events.fail(failure)
    os._exit(1)
