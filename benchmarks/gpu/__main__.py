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
from contextlib import suppress
from pathlib import Path
from threading import Timer

from benchmarks.gpu.report import Report
from benchmarks.gpu.shape import LLAMA_3_8B, TINY
from benchmarks.gpu.stage import STAGES
from benchmarks.random_model import save

# The interpreter is that much slower at tiny sizes than a GPU at full ones.
_STAND_IN_SLOWNESS = 5


def run_stage(name: str, folder: Path, tiny: bool, report: Report) -> None:
    command = [sys.executable, "-m", "benchmarks.gpu.stage", name, str(folder), *["--tiny"] * tiny]
    variables = {"TRITON_CACHE_DIR": str(folder / "kernels"), **({"TRITON_INTERPRET": "1"} if tiny else {})}
    began, deadline = time.monotonic(), STAGES[name].deadline_seconds * (_STAND_IN_SLOWNESS if tiny else 1)
    with (
        (folder / f"{name}.log").open("w+", errors="replace") as log,
        subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        # An interrupt lets the stage end its server. One that waits for a hung GPU does not hear it.
        timers = [Timer(deadline, process.send_signal, [signal.SIGINT]), Timer(deadline + 20, process.kill)]
        try:
            for timer in timers:
                timer.start()
            for line in process.stdout or ():
                # A library may write there too.
                with suppress(json.JSONDecodeError):
                    report.add(name, json.loads(line))
            status, seconds = process.wait(), time.monotonic() - began
        finally:
            for timer in timers:
                timer.cancel()
        log.seek(0)
        ending = f"It passed its deadline of {deadline} s" if seconds > deadline else f"It ended with status {status}"
        error = {"error": f"{ending}:\n{log.read()[-4000:]}"} if status else {}
    report.add(name, {"name": "the whole stage", "passed": not status, "seconds": seconds, **error})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--output", type=Path, default=Path("gpu-results.jsonl"), help="gets a line for each result")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, whose times mean nothing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, arguments.output.open("w") as file:
        folder, report = Path(temporary), Report(file)
        for name in [name for name in STAGES if name in {"hardware", *arguments.stages}]:
            if STAGES[name].serves and not (folder / "config.json").exists():
                try:
                    save(folder, (TINY if arguments.tiny else LLAMA_3_8B).config)
                except Exception as error:
                    report.add(name, {"name": "writing the model", "passed": False, "error": str(error)})
            run_stage(name, folder, arguments.tiny, report)
    print(f"Failed: {'; '.join(report.failures)}" if report.failures else "All checks passed")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
