"""On the PYTHONPATH, this gives every shard faults that a prompt of the tiny model sets off."""

import ctypes
import os
import resource
import signal
import sys
import time
from pathlib import Path

# A prompt that starts with two of these crashes the shard.
CRASH = 13
# With two of these, it is killed as if by another process, once for each file in the folder that KILLS names.
KILL = 14

if "--rank" in sys.orig_argv:
    # A shard does not start to load while the file that HOLD names exists.
    while "HOLD" in os.environ and Path(os.environ["HOLD"]).exists():
        time.sleep(0.01)

    from text_gen.engine.engine import Engine

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    launch, admitted = Engine.launch, {}

    def launch_with_faults(self, step, *rest):
        admitted.update({admit.slot: admit.tokens.tolist() for admit in step.admissions})
        for slot in step.slots.tolist():
            if admitted[slot][:2] == [CRASH] * 2:
                ctypes.string_at(0)
            if admitted[slot][:2] == [KILL] * 2 and (left := list(Path(os.environ["KILLS"]).iterdir())):
                left[0].unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return launch(self, step, *rest)

    Engine.launch = launch_with_faults
