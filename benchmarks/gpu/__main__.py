"""Checks the server on this GPU, and times it on Llama-3-8B's shape with random weights.

Each stage has a process of its own, so one that fails or hangs does not stop the others. The exit status is 1 if any
failed. It needs 16 GB in the temporary folder.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from benchmarks.gpu.report import Report
from benchmarks.gpu.shape import LLAMA_3_8B, TINY
from benchmarks.gpu.stage import STAGES
from benchmarks.random_model import save

# The interpreter is that much slower at tiny sizes than a GPU at full ones.
_STAND_IN_SLOWNESS = 5
_GRACE_SECONDS = 15


def deadline_of(name: str, later: Sequence[str], seconds_left: float) -> float:
    """A stage may use what earlier ones have saved, but leaves each later one a third of its own deadline."""
    kept = _GRACE_SECONDS + sum(STAGES[own].deadline_seconds for own in later) / 3
    return max(min(STAGES[name].deadline_seconds, seconds_left - kept), 0)


def run_stage(name: str, command: Sequence[str], folder: Path, deadline: float, report: Report) -> None:
    began = time.monotonic()
    with (
        (folder / f"{name}.log").open("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, start_new_session=True) as process,
    ):
        Thread(target=_watch, args=(process, deadline), daemon=True).start()
        try:
            for line in process.stdout or ():
                # A library may write there too.
                with suppress(json.JSONDecodeError):
                    report.add(name, json.loads(line))
            status, seconds = process.wait(), time.monotonic() - began
        finally:
            _kill_session(process.pid)
        log.seek(0)
        ending = f"passed its deadline of {deadline:.0f} s" if seconds > deadline else f"ended with status {status}"
        error = {"error": f"It {ending}:\n{log.read()[-4000:]}"} if status else {}
    report.add(name, {"name": "the whole stage", "passed": not status, "seconds": seconds, **error})


def _watch(process: subprocess.Popen[bytes], deadline: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(deadline)
    # An interrupt lets the stage end its server and print its log. One that waits for a hung GPU does not hear it.
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    _kill_session(process.pid)


def _kill_session(leader: int) -> None:
    """What a stage leaves behind would keep its output open, and the GPU's memory from the next."""
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--output", type=Path, default=Path("gpu-results.jsonl"), help="gets a line for each result")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, whose times mean nothing")
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together (default: %(default)s)")
    arguments = parser.parse_args()
    names = [name for name in STAGES if name in {"hardware", *arguments.stages}]
    began, slowness = time.monotonic(), _STAND_IN_SLOWNESS if arguments.tiny else 1
    with tempfile.TemporaryDirectory() as temporary, arguments.output.open("w") as file:
        folder, report = Path(temporary), Report(file)
        os.environ["TRITON_CACHE_DIR"] = str(folder / "kernels")
        if arguments.tiny:
            os.environ["TRITON_INTERPRET"] = "1"
        for index, name in enumerate(names):
            if STAGES[name].serves and not (folder / "config.json").exists():
                try:
                    save(folder, (TINY if arguments.tiny else LLAMA_3_8B).config)
                except Exception as error:
                    report.add(name, {"name": "writing the model", "passed": False, "error": str(error)})
            command = [sys.executable, "-m", "benchmarks.gpu.stage", name, str(folder), *["--tiny"] * arguments.tiny]
            deadline = deadline_of(name, names[index + 1 :], arguments.seconds - (time.monotonic() - began) / slowness)
            run_stage(name, command, folder, deadline * slowness, report)
    print(f"Failed: {'; '.join(report.failures)}" if report.failures else "All checks passed")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
