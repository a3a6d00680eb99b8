"""Console scripts that enter Rust. They import nothing heavy, so `--help` is instant."""

import signal
import sys

from text_gen import _native


def launcher() -> None:
    _hand_over_signals()
    sys.exit(_native.run_launcher(sys.executable, sys.argv))


def router() -> None:
    _hand_over_signals()
    sys.exit(_native.run_router(sys.argv))


def _hand_over_signals() -> None:
    # Python's own handler would turn a Ctrl-C that Rust has dealt with into a traceback at exit.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
