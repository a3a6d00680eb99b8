"""What a child process tells the launcher: one JSON object a line on standard output."""

import json
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from text_gen.errors import CaptureFailed, Failure, is_torch_missing, without_torch


def emit(event: str, **fields: object) -> None:
    sys.stdout.write(json.dumps({"event": event, **fields}) + "\n")
    sys.stdout.flush()


def progress(task: str, done: int, total: int) -> None:
    """Reports `done` bytes of `total`."""
    emit("progress", task=task, done=done, total=total)


def fail(failure: Failure) -> None:
    emit("failure", what=failure.what, why=failure.why, remedy=failure.remedy)


class _LogEvents(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        emit("log", level=record.levelname.lower(), message=self.format(record))


@contextmanager
def reporting() -> Iterator[None]:
    """Turns logs into events, and an exception into a `failure` event and exit status 1."""
    logging.basicConfig(handlers=[_LogEvents()], format="%(message)s", level=logging.WARNING)
    logging.getLogger("text_gen").setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    try:
        yield
    except Failure as failure:
        fail(failure)
        sys.exit(1)
    except CaptureFailed as error:
        # The launcher then starts the shards again, without graphs.
        emit("capture_failed")
        fail(
            Failure("A CUDA graph cannot be captured", str(error), "Pass --cuda-graphs 0 to start without them at once")
        )
        sys.exit(1)
    except Exception as error:
        if is_torch_missing(error):
            fail(without_torch())
            sys.exit(1)
        emit("log", level="error", message=traceback.format_exc())
        why = f"{type(error).__name__}: {error}"
        emit("failure", what="text-gen has a bug", why=why, remedy="Please report it, with the traceback above")
        sys.exit(1)
