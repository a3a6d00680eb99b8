"""The commands of the README and of the reference pages work as they are written."""

import json

import pytest
from agent_model import ANSWER, call, save_agent_model
from harness import SMOL
from pages import run_page

pytestmark = pytest.mark.thorough
SERVE = f"text-gen-launcher --model-id {SMOL}"


def test_readme(tmp_path):
    # This test runs in what make has installed, and `make test-install` tries the other ways.
    printed = run_page("README.md", tmp_path, skip=["make run"], replace={".venv/bin/": ""}, before=SERVE)
    assert "Paris" in printed and printed.count("Ready at") == 2


def test_api(tmp_path):
    # `make test-evaluation` installs and runs lm-eval and guidellm.
    printed = run_page("docs/api.md", tmp_path, skip=["lm-eval"], before=SERVE)
    assert printed.count('"object":"chat.completion"') == 2 and '"generated_text":" 4, 5,"' in printed
    assert '"content":"yes"' in printed or '"content":"no"' in printed


def test_agents(tmp_path):
    scripts = {"Say hi.": "Hello there.", "raining": call("weather", city="Oslo"), "Rain, 7": ANSWER}
    model = save_agent_model(tmp_path / "model", scripts)
    printed = run_page("docs/agents.md", tmp_path, replace={"HuggingFaceTB/SmolLM3-3B": model}, python=True)
    assert printed.splitlines()[-2:] == [ANSWER, "Hello there."]


def test_batch(tmp_path):
    run_page("docs/batch.md", tmp_path)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [(line["custom_id"], line["response"]["status_code"]) for line in results] == [("city", 200), ("count", 200)]
