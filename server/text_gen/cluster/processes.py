"""An agent's children, none of which outlasts it, however it ends."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

# As in the launcher.
_LAST_LINES = 10
_LONGEST_LINE = 100_000
_LAST_OUTPUT_SECONDS = 0.5
_VMSTAT = Path("/proc/vmstat")
_VARIABLES = {"PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1"}


class Child:
    """A command of `text_gen.children`. The kernel kills it when the thread that made this object ends."""

    def __init__(
        self,
        arguments: Sequence[str],
        options: Mapping[str, object],
        variables: Mapping[str, str],
        folder: str,
        fds: Sequence[int],
    ) -> None:
        self._oom_kills = _count_oom_kills()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "text_gen", *arguments],
            env={**os.environ, **_VARIABLES, **variables, "TEXT_GEN_PARENT": str(os.getpid())},
            cwd=folder if os.access(folder, os.X_OK) else None,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=fds,
            encoding="utf-8",
            errors="replace",
        )
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            json.dump(options, stdin)
        self.last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    def follow(self, on_output: Callable[[str], None], on_error: Callable[[str], None]) -> int:
        """Passes on each line, and returns the exit status, or minus a signal."""

        def read_output() -> None:
            for line in _lines(self._process.stdout):
                on_output(line)

        def read_errors() -> None:
            for line in _lines(self._process.stderr):
                self.last_lines.append(line[:1000])
                on_error(line)

        readers = [threading.Thread(target=read, daemon=True) for read in (read_output, read_errors)]
        for reader in readers:
            reader.start()
        code = self._process.wait()
        for reader in readers:
            reader.join(_LAST_OUTPUT_SECONDS)
        return code

    def oom_evidence(self) -> str | None:
        """The sign that the host's kernel has killed for lack of memory since this child began."""
        count = _count_oom_kills()
        return f"oom_kill in {_VMSTAT} rose from {self._oom_kills} to {count}" if count > self._oom_kills else None


def _count_oom_kills() -> int:
    with suppress(OSError):
        return int(dict(map(str.split, _VMSTAT.read_text().splitlines())).get("oom_kill", 0))
    return 0


def _lines(stream: IO[str] | None) -> Iterator[str]:
    assert stream
    while line := stream.readline(_LONGEST_LINE):
        if line.strip():
            yield line.rstrip()
