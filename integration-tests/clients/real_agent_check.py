"""`make test-agents`: through each API, a real model calls a tool, reads the result and answers from it.

AGENT_MODEL names another model, and AGENT_THINKING=1 lets it think, which takes several times as long.
"""

import json
import os

import anthropic
import openai
import pytest
from harness import Server

MODEL = os.environ.get("AGENT_MODEL", "HuggingFaceTB/SmolLM3-3B")
THINKS = os.environ.get("AGENT_THINKING") == "1"
MAX_TOKENS = 1024 if THINKS else 128
QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
TOOL = {"name": "get_temperature", "description": "Returns the current temperature in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# No model would guess it.
DEGREES = "-23"
RESULT = json.dumps({"celsius": int(DEGREES)})
CLIENT = {"api_key": "any", "max_retries": 0, "timeout": 1200, "_strict_response_validation": True}
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def real():
    with Server("--max-total-tokens", 4096, "--max-batch-total-tokens", 4096, model=MODEL, wait=False) as server:
        # The first start downloads several gigabytes.
        server.wait_for_log("Ready at", 1800)
        server.wait_until_ready()
        yield server


def check(name, arguments, answer, cached_tokens):
    print(f"\n{name}({arguments}) -> {RESULT} -> {answer!r}, with {cached_tokens} tokens from the cache")
    assert name == TOOL["name"] and "Oslo" in arguments["city"]
    assert DEGREES.removeprefix("-") in answer and cached_tokens > 0


def test_chat_completions(real):
    fields = {"model": MODEL, "temperature": 0, "max_tokens": MAX_TOKENS}
    fields |= {"reasoning_effort": "medium" if THINKS else "none"}
    fields["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    with openai.OpenAI(base_url=f"{real.url}/v1", **CLIENT) as client:
        said = client.chat.completions.create(messages=[QUESTION], **fields).choices[0].message
        assert said.tool_calls, said
        [call] = said.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        reply = client.chat.completions.create(messages=[QUESTION, said, result], **fields)
    [choice] = reply.choices
    assert choice.finish_reason == "stop", choice
    cached = reply.usage.prompt_tokens_details.cached_tokens
    check(call.function.name, json.loads(call.function.arguments), choice.message.content, cached)


def test_responses(real):
    fields = {"model": MODEL, "temperature": 0, "max_output_tokens": MAX_TOKENS}
    fields |= {"reasoning": {"effort": "medium" if THINKS else "none"}}
    fields["tools"] = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    with openai.OpenAI(base_url=f"{real.url}/v1", **CLIENT) as client:
        first = client.responses.create(input=[QUESTION], **fields)
        call = first.output[-1]
        assert call.type == "function_call", first.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        with client.responses.stream(input=[result], previous_response_id=first.id, **fields) as stream:
            reply = stream.get_final_response()
    assert reply.output[-1].type == "message", reply.output
    check(call.name, json.loads(call.arguments), reply.output_text, reply.usage.input_tokens_details.cached_tokens)


def test_messages(real):
    fields = {"model": MODEL, "extra_body": {"temperature": 0}, "max_tokens": MAX_TOKENS}
    fields |= {"thinking": {"type": "adaptive" if THINKS else "disabled"}, "tools": [TOOL | {"input_schema": SCHEMA}]}
    with anthropic.Anthropic(base_url=real.url, **CLIENT) as client:
        with client.messages.stream(messages=[QUESTION], **fields) as stream:
            first = stream.get_final_message()
        assert first.stop_reason == "tool_use", first
        call = first.content[-1]
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
        said = {"role": "assistant", "content": first.content}
        reply = client.messages.create(messages=[QUESTION, said, result], **fields)
    assert reply.stop_reason == "end_turn", reply
    check(call.name, call.input, reply.content[-1].text, reply.usage.cache_read_input_tokens)
