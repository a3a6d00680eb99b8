"""The GPU kit ends in time, whatever its stages do."""

import io
import json
import sys

import pytest

from benchmarks.gpu import __main__ as kit
from benchmarks.gpu.report import Report
from benchmarks.gpu.stage import STAGES

# Its child inherits its output, as the workers of a pool do.
STAGE = """
import json, os, signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
subprocess.Popen(["sleep", "60"], process_group=0)
print(json.dumps({"name": "a result"}), flush=True)
"""


@pytest.mark.parametrize(("ending", "words"), [("time.sleep(60)", "passed its deadline"), ("os._exit(3)", "status 3")])
def test_what_a_failed_stage_leaves_behind_does_not_hold_up_the_next(tmp_path, monkeypatch, ending, words):
    monkeypatch.setattr(kit, "_GRACE_SECONDS", 0.1)
    kit.run_stage("stage", [sys.executable, "-c", STAGE + ending], tmp_path, 2, Report(file := io.StringIO()))
    result, whole = map(json.loads, file.getvalue().splitlines())
    assert result["name"] == "a result"
    assert words in whole["error"] and whole["seconds"] < 30


def test_stages_that_all_hang_each_get_a_turn_within_the_total():
    names, left = list(STAGES), 570
    for index, name in enumerate(names):
        deadline = kit.deadline_of(name, names[index + 1 :], left)
        assert 0 < deadline <= STAGES[name].deadline_seconds
        left -= deadline + kit._GRACE_SECONDS
    assert left >= -1e-6
