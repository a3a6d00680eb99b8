"""`make test-gpu-kit`: the kit as a GPU host gets it, with the CPU standing in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CHECKOUT, STAND_IN_GPU

from benchmarks.gpu.stage import STAGES


@pytest.mark.timeout(3000)
def test_the_kit_is_small_and_runs_every_stage_from_its_own_files(tmp_path):
    kit, version = tmp_path / "kit", f"{sys.version_info.major}.{sys.version_info.minor}"
    subprocess.run(["make", "gpu-kit", f"KIT={kit}", f"KIT_PYTHON={version}"], cwd=CHECKOUT, check=True)
    assert sum(file.stat().st_size for file in kit.rglob("*") if file.is_file()) < 50 << 20

    # The checkout is installed too, and must not be what runs.
    variables = os.environ | STAND_IN_GPU | {"PYTHON": sys.executable}
    where = [sys.executable, "-c", "import text_gen._native as own; print(own.__file__)"]
    found = subprocess.check_output(where, env=variables | {"PYTHONPATH": str(kit)}, cwd=tmp_path, text=True)
    assert Path(found.strip()).is_relative_to(kit)

    subprocess.run([kit / "run", "--tiny"], cwd=tmp_path, env=variables, check=True)
    records = [json.loads(line) for line in (tmp_path / "gpu-results.jsonl").read_text().splitlines()]
    assert {record["stage"] for record in records if record["name"] != "the whole stage"} == STAGES.keys()
    assert any("share_of_limit" in record for record in records if record["stage"] == "throughput")
