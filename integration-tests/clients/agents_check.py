"""`make test-agents`: frameworks for agents, Codex CLI and Claude Code, each through a call and its result.

They need an environment of their own, so the file's name keeps it out of `make test`. Each gets an empty home, a dummy
key and only the server's address, and the make target gives them a network with nothing but loopback.
"""

import json
import subprocess
from pathlib import Path

import pytest
from agent_model import ANSWER, SCRIPTS, THOUGHT, call, save_agent_model
from harness import Server

FOLDER = Path(__file__).with_name("agents")
VENV = FOLDER / ".venv"
KEY = "dummy"
CONTEXT = 98_304
QUIET = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
}
NOTE = "note.txt"
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+Hello.\n*** End Patch\n"


def run(*command, home, **env):
    env |= QUIET | {"HOME": str(home), "PATH": "/usr/bin:/bin"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 240}
    return subprocess.run(command, cwd=home, env=env, check=False, **options)


def program(path):
    [found] = VENV.glob(f"lib/*/site-packages/{path}")
    return found


@pytest.mark.parametrize(
    ("framework", "api"),
    [
        (framework, api)
        for framework in ["openai-agents", "pydantic-ai", "langchain"]
        for api in ["chat", "responses", "messages"]
        if (framework, api) != ("openai-agents", "messages")
    ],
)
def test_a_frameworks_agent_calls_a_tool_and_answers(agent, tmp_path, framework, api):
    done = run(VENV / "bin/python", FOLDER / "frameworks.py", agent.url, framework, api, home=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [{"cities": ["Oslo"], "answer": ANSWER}] * 2


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It reads a file with each agent's own tool, and answers only if the file's text comes back."""
    scripts = {
        "#codex": f"<think>{THOUGHT}</think>{call('exec_command', cmd=f'cat {NOTE}', login=False)}",
        "#patch": call("apply_patch", input=PATCH),
        "#claude": f"<think>{THOUGHT}</think>{call('Read', file_path=NOTE)}",
        "#result": SCRIPTS["#result"],
        "A new.txt": "Patched.",
    }
    folder = save_agent_model(tmp_path_factory.mktemp("coder"), scripts, CONTEXT)
    with Server("--api-key", KEY, "--max-batch-prefill-tokens", 4096, model=folder) as server:
        yield server


@pytest.fixture
def home(tmp_path):
    (tmp_path / NOTE).write_text("#result\n")
    return tmp_path


def codex(server, home, *arguments):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(f"""
        model = "local"
        model_provider = "text-gen"
        model_context_window = {CONTEXT}
        sandbox_mode = "workspace-write"
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false

        [model_providers.text-gen]
        name = "text-gen"
        base_url = "{server.url}/v1"
        env_key = "API_KEY"
    """)
    return run(program("codex_cli_bin/bin/codex"), "exec", "--skip-git-repo-check", *arguments, home=home, API_KEY=KEY)


def claude(server, home, prompt):
    env = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": "local"}
    env |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT)}
    return run(program("claude_agent_sdk/_bundled/claude"), "--print", prompt, home=home, **env)


def test_codex_reads_a_file_and_answers(coder, home):
    done = codex(coder, home, "#codex")
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr


def test_codex_applies_a_patch_with_its_custom_tool(coder, home):
    # It has that tool only for the models that it knows.
    done = codex(coder, home, "--model", "gpt-5.5", "#patch")
    assert (done.returncode, done.stdout.strip()) == (0, "Patched."), done.stderr
    assert (home / "new.txt").read_text() == "Hello.\n"


def test_claude_code_reads_a_file_and_answers(coder, home):
    done = claude(coder, home, "#claude")
    assert (done.returncode, done.stdout.strip()) == (0, ANSWER), done.stderr


def test_both_understand_that_a_prompt_is_too_long(agent, home):
    assert "ran out of room in the model's context window" in codex(agent, home, "Hi.").stderr
    assert "Prompt is too long" in claude(agent, home, "Hi.").stdout
