"""The commands of Python children. Those of the launcher read their options from standard input, as one JSON object."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from text_gen import _native, events, host
from text_gen.errors import Failure
from text_gen.options import CheckOptions, ShardOptions, from_json


def main() -> None:
    with events.reporting():
        # Before the options are read, since those of another release may differ.
        _check_version()
        if parent := os.environ.pop("TEXT_GEN_PARENT", None):
            _die_with(int(parent))
        match sys.argv[1:]:
            case ["prepare"]:
                from text_gen.check.prepare import prepare

                prepare(from_json(CheckOptions, _read_options()))
            case ["serve", "--rank", rank]:
                from text_gen.shard import serve

                serve(from_json(ShardOptions, _read_options() | {"rank": int(rank)}))
            case ["encode-images", *descriptors]:
                from text_gen.vision import worker

                worker.serve(list(map(int, descriptors)))
            case ["cluster"]:
                from text_gen.cluster import command

                command.run(json.load(sys.stdin.buffer))
            case _:
                sys.exit("Only the launcher runs `python -m text_gen`. To serve a model, run text-gen-launcher")


def _read_options() -> dict[str, Any]:
    options: dict[str, Any] = json.load(sys.stdin.buffer)
    return options | {"on_gpu": host.uses_gpu(options["device"])}


def _die_with(parent: int) -> None:
    """For children of a Ray worker or a shard, whose threads make it unsafe to arrange this between fork and exec."""
    host.signal_at_parent_death(signal.SIGKILL)
    # No signal comes if the parent had died already.
    if os.getppid() != parent:
        sys.exit(1)


def _check_version() -> None:
    launcher = os.environ.get("TEXT_GEN_LAUNCHER_VERSION", _native.VERSION)
    if launcher != _native.VERSION:
        folder = Path(__file__).parent
        why = f"the launcher is version {launcher}, and the engine in {folder} is version {_native.VERSION}"
        remedy = "Start again if text-gen was just upgraded; else check PYTHONPATH, or install it afresh"
        raise Failure("The installation is mixed", why, remedy)
