"""Command lines and requests that were written for vLLM or llama.cpp. The launcher's own tests cover each flag."""

import re

import pytest
from harness import CHECKOUT, Server

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
# No field takes this, so only one that is ignored lets it pass.
NONSENSE = [[[0.5]]]


def test_a_command_line_of_vllm_serves(tiny):
    line = "--host 127.0.0.1 -tp 2 --max-model-len 0.1k --max-num-seqs 200 --dtype half --gpu-memory-utilization 0.9"
    server = Server(*line.split(), "--enable-auto-tool-choice", "--tool-call-parser", "hermes", model=None)
    server.command[1:1] = ["serve", str(tiny)]
    with server:
        info = server.client.get("/info").json()
        assert server.generate("w5", max_new_tokens=1) and "shard 1" in server.children()
    expected = {
        "max_total_tokens": 100,
        "max_batch_size": 200,
        "max_concurrent_requests": 200,
        "model_dtype": "float16",
    }
    assert info.items() >= expected.items()
    assert re.findall(r"WARN .*Ignoring (\S+):", server.log) == ["--enable-auto-tool-choice", "--tool-call-parser"]


@pytest.mark.parametrize(
    ("flags", "env", "status", "words"),
    [
        ("--temp 0.7 -ctk q8_0", {}, 2, r"--temp is not supported: send.*\n +-ctk .*--kv-cache-dtype int8"),
        ("--max-total-token 5", {}, 2, r"similar argument.*--max-total-tokens"),
        ("--host 0.0.0.0", {"VLLM_API_KEY": "sesame"}, 2, r"VLLM_API_KEY is not read.*Set API_KEY"),
        ("-c 64 -np 2", {"LLAMA_API_KEY": "sesame", "LLAMA_ARG_CTX_SIZE": 9}, 0, r"LLAMA_API_KEY is not read"),
        ("--host 0.0.0.0", {"VLLM_API_KEY": "sesame", "API_KEY": "sesame"}, 0, r"\APlan for"),
    ],
)
def test_what_does_not_carry_over_is_named(tiny, flags, env, status, words):
    with Server("-m", tiny, *flags.split(), "--check", model=None, env=env, wait=False) as server:
        assert server.wait_for_exit() == status
    assert re.search(words, server.log) and "sesame" not in server.log


def test_the_manual_says_what_becomes_of_each_request_field(server):
    section = (CHECKOUT / "docs/migrating.md").read_text().partition("### Request fields")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (`.*`) \| .* \| (.*) \|$", section, re.MULTILINE)
    fields = {field: fate for names, fate in rows for field in re.findall(r"`(\w+)`", names)}
    assert len(fields) > 40
    schemas = server.client.get("/api-doc/openapi.json").json()["components"]["schemas"]
    found = {}
    for field in fields:
        reply = server.client.post("/v1/chat/completions", json=CHAT | {field: NONSENSE})
        message = "" if reply.is_success else reply.json()["error"]["message"]
        if refusal := re.search(rf"`{field}` is not supported\. (?:Use (`\w+`))?", message):
            found[field] = refusal[1] or "Refused"
        else:
            is_read = field in message and field in schemas["ChatRequest"]["properties"]
            found[field] = "Ignored" if reply.is_success else "Honoured" if is_read else message
    assert found == fields
