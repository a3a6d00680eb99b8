"""On the PYTHONPATH, this gives every shard faults that a prompt of the tiny model sets off."""

import ctypes
import itertools
import os
import resource
import signal
import sys
import time
from pathlib import Path

# A prompt that starts with two of these crashes the shard.
CRASH = 13
# With two of these, it is killed as if by another process, once for each file in the folder that KILLS names.
# KILL_FROM puts that off until a row starts at that position or later.
KILL = 14

if "--rank" in sys.orig_argv:
    # A shard does not start to load while the file that HOLD names exists.
    while "HOLD" in os.environ and Path(os.environ["HOLD"]).exists():
        time.sleep(0.01)

    from text_gen.engine.engine import Engine

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    launch, admitted = Engine.launch, {}

    def kill_once():
        if left := list(Path(os.environ["KILLS"]).iterdir()):
            left[0].unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def launch_with_faults(self, step, *rest):
        admitted.update({admit.slot: admit.tokens.tolist() for admit in step.admissions})
        for slot, start in zip(step.slots.tolist(), step.starts.tolist(), strict=True):
            if admitted[slot][:2] == [CRASH] * 2:
                ctypes.string_at(0)
            if admitted[slot][:2] == [KILL] * 2 and start >= int(os.environ.get("KILL_FROM", 0)):
                kill_once()
        return launch(self, step, *rest)

    Engine.launch = launch_with_faults

    if "STEADY_CLOCK" in os.environ:
        from text_gen.shard import wire

        write_result, steps_with_drafts = wire.write_result, itertools.count(1)

        # Every step claims to take a minute. The real time is nothing beside that, so the router's choice of drafts
        # does not depend on how busy the machine is.
        def write_steady_result(*arguments):
            result = write_result(*arguments)
            result.device_nanoseconds = 60 * 10**9
            # With KILLS, each file also kills the shard within three steps with drafts.
            if result.token_counts and next(steps_with_drafts) % 3 == 0 and "KILLS" in os.environ:
                kill_once()
            return result

        wire.write_result = write_steady_result
