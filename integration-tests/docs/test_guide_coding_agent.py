"""The guide to a coding agent, with a scripted model. `make test-agents` runs the agents themselves."""

import json
import tomllib

import pytest
from agent_model import call, save_agent_model
from pages import blocks_of, run_page

pytestmark = pytest.mark.thorough
PAGE = "docs/guides/coding-agent.md"


def test_the_tool_is_called_and_each_agent_is_told_the_servers_context(tmp_path):
    model = save_agent_model(tmp_path / "model", {"Oslo": call("get_temperature", city="Oslo")}, context=98_304)
    stand_ins = {"HuggingFaceTB/SmolLM3-3B": model, " claude\n": " printenv CLAUDE_CODE_MAX_CONTEXT_TOKENS\n"}
    *_, called, context, told_to_claude = run_page(PAGE, tmp_path, replace=stand_ins).splitlines()

    shown, opencode = (json.loads(block.content) for block in blocks_of(PAGE) if block.info == "json")
    [codex] = (tomllib.loads(block.content) for block in blocks_of(PAGE) if block.info == "toml")
    assert json.loads(called) == shown
    told_to_opencode = opencode["provider"]["text-gen"]["models"]["local"]["limit"]["context"]
    assert int(context) == int(told_to_claude) == codex["model_context_window"] == told_to_opencode
