"""Starts a launcher, and learns from it how that went."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from text_gen.errors import Failure
from text_gen.private_server import LAUNCHER
from text_gen.sdk.errors import StartError, refusal
from text_gen.sdk.options import Plan
from text_gen.sdk.processes import Process

# A start that takes longer shows its log, since it may be downloading for minutes.
_QUIET_SECONDS = 5
# Those of a script that was itself started once for each rank. The shards are no part of that group.
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


class Launch:
    """A server that is ready. It stops when this process ends, unless it is detached."""

    def __init__(self, plan: Plan, port: int, log: Path) -> None:
        self._link, theirs = socket.socketpair()
        flags = [*plan.flags, f"--port={port}", f"--owner-fd={theirs.fileno()}"]
        variables = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        with theirs, log.open("wb") as output:
            child = subprocess.Popen(
                [*LAUNCHER, *flags],
                env=variables | plan.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                # Away from the terminal's Ctrl-C and hang-up.
                start_new_session=True,
            )
        self.process = Process.of(child.pid)
        threading.Thread(target=child.wait, name="text-gen reaper", daemon=True).start()
        try:
            self.url = self._await_url(log, plan.port_option)
        except BaseException:
            self.stop()
            raise

    def detach(self) -> None:
        with self._link:
            self._link.sendall(b"!")

    def stop(self) -> None:
        # Unlike closing, this reaches the launcher also if a forked process holds a copy.
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self._link.close()
        self.process.stop()

    def _await_url(self, log: Path, port_option: str) -> str:
        began, waiting = time.monotonic(), select.poll()
        waiting.register(self._link, select.POLLIN)
        with log.open(errors="replace") as lines:
            while not waiting.poll(250):
                if time.monotonic() - began > _QUIET_SECONDS:
                    print(lines.read(), end="", file=sys.stderr, flush=True)
        with self._link.makefile("rb") as messages:
            message = json.loads(messages.readline() or "{}")
        if "url" in message:
            return str(message["url"])
        if "failures" in message:
            failures = [one | {"remedy": one["remedy"].replace("--port", port_option)} for one in message["failures"]]
            raise StartError([Failure(**failure) for failure in failures])
        # A bad flag is refused before the link is known.
        text = log.read_text(errors="replace").partition("\nUsage:")[0].partition("\nFor more information")[0]
        why = "\n".join(text.strip().splitlines()[-10:]).removeprefix("error: ") or "it was killed"
        raise refusal(
            "The launcher did not start", why, "Check the options; text-gen-launcher --help explains its flags"
        )
