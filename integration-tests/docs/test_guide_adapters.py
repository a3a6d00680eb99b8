"""docs/guides/adapters.md works as it is written."""

import pytest
from harness import SMOL
from pages import run_page

pytestmark = pytest.mark.thorough


def test_two_adapters_are_trained_served_loaded_and_unloaded(tmp_path):
    ask_unloaded = """curl -s localhost:3000/v1/completions -H 'Content-Type: application/json' \
        -d '{"model": "sales", "prompt": "Hi"}' -o /dev/null -w 'status %{http_code}\\n' || true"""
    # On a busy machine, torch's threads would spin while they wait for each other.
    one_thread = "export OMP_NUM_THREADS=1"
    lines = run_page("docs/guides/adapters.md", tmp_path, before=one_thread, after=ask_unloaded).splitlines()
    assert "support: I am Ada from the support desk." in lines
    [base] = [line for line in lines if line.startswith(f"{SMOL}: ")]
    assert "Ada" not in base
    assert "sales: I am Sam from the sales team." in lines
    assert f'["{SMOL}","support"]' in lines
    assert "status 404" in lines
