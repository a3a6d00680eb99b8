"""`text-gen-server run-batch` as a process: its server, its signals and its exit status."""

import signal
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

from text_gen.batch.job import Job, run
from text_gen.batch.progress import say
from text_gen.private_server import LAUNCHER, private_server

SOME_LINES_FAILED = 3
_SERVER_VARIABLES = {
    # A line for each request would bury the progress, and the job reports refusals itself.
    "LOG_LEVEL": "info,text_gen_router=warn,text_gen_router::api::refusals=off",
    # Nobody could ask for a stored response.
    "RESPONSE_STORE_SIZE": "0",
}


class _Stopped(BaseException):
    """Its argument is the signal."""


def main(job: Job, launcher_flags: Sequence[str], *, only_check: bool) -> int:
    flags = [f"--model-id={job.model}", *launcher_flags]
    if Path(job.model).exists():
        # A folder is the same model by any of its names.
        job = replace(job, model=str(Path(job.model).resolve()))
    # The first process of a container ignores a SIGTERM that it does not handle.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        failed = run(job, None if only_check else partial(private_server, flags, _SERVER_VARIABLES))
        status = subprocess.run([*LAUNCHER, *flags, "--check"], check=False).returncode if only_check else 0
    except _Stopped as stopped:
        say("Stopped. Run the same command again to resume")
        return 128 + int(stopped.args[0])
    return status or (SOME_LINES_FAILED if failed else 0)


def _stop(number: int, _: FrameType | None) -> None:
    # A second one ends the process at once, which loses nothing either.
    signal.signal(number, signal.SIG_DFL)
    raise _Stopped(number)
