"""A process, told apart from any later one that gets its id."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

_PROC = Path("/proc")


@dataclass(frozen=True)
class Process:
    pid: int
    # Only for comparing. It does not move when the clock is set.
    start_time: str

    @staticmethod
    def of(pid: int) -> "Process":
        return Process(pid, _start_time(pid) or "")

    def is_running(self) -> bool:
        return _start_time(self.pid) == self.start_time

    def stop(self) -> None:
        """Returns when it has gone. The launcher's own grace period bounds that."""
        with contextlib.suppress(ProcessLookupError):
            if self.is_running():
                os.kill(self.pid, signal.SIGTERM)
        while self.is_running():
            time.sleep(0.02)


def _start_time(pid: int) -> str | None:
    """None if it has ended, reaped or not."""
    try:
        fields = (_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    boot = (_PROC / "sys/kernel/random/boot_id").read_text().strip()
    return None if fields[0] == "Z" else f"{boot}/{fields[19]}"
