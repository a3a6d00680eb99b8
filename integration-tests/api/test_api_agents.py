"""What agents need of chat completions, and what all three of their APIs share."""

import json
import uuid

import openai
import pytest
from agent_model import ANSWER, CITY, THOUGHT, chat_call, chat_tool, post, user

CHAT = "/v1/chat/completions"
LENGTH_FIELDS = {CHAT: "max_tokens", "/v1/responses": "max_output_tokens", "/v1/messages": "max_tokens"}


def request(path, text, max_tokens):
    return {"input" if path == "/v1/responses" else "messages": [user(text)], LENGTH_FIELDS[path]: max_tokens}


def prompt(agent, **fields):
    return post(agent, "/chat_tokenize", {"messages": [user("Hi.")], **fields})["templated_text"]


def test_the_served_names_are_listed_and_the_first_is_in_replies(agent):
    assert [model["id"] for model in agent.client.get("/v1/models").json()["data"]] == ["first", "org/second"]
    assert agent.client.get("/v1/models/org/second").json()["id"] == "org/second"
    assert agent.client.get("/v1/models/third").status_code == 404
    assert post(agent, CHAT, request(CHAT, "Hi.", 1) | {"model": "third"})["model"] == "first"
    assert agent.client.get("/info").json()["model_id"] in agent.command


def test_usage_counts_cached_tokens_once_a_prompt_and_reasoning_for_each_choice(agent):
    body = {"messages": [user("#think" + "x" * 100)], "cache_salt": uuid.uuid4().hex}
    first, second = (post(agent, CHAT, body | {"n": n})["usage"] for n in [1, 2])
    *_, last, _ = agent.stream(CHAT, body | {"n": 2, "stream": True, "stream_options": {"include_usage": True}})
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in [first, second]]
    assert cached == [0, (first["prompt_tokens"] - 1) // 32 * 32] and last["usage"] == second
    once, twice = (usage["completion_tokens_details"]["reasoning_tokens"] for usage in [first, second])
    assert twice == 2 * once >= 10


@pytest.mark.parametrize("path", LENGTH_FIELDS)
@pytest.mark.parametrize(("letters", "max_tokens", "most"), [(4200, 1, 4095), (50_000, 1, 4095), (3500, 2000, 3072)])
def test_too_long_a_prompt_is_told_in_the_words_that_agents_compact_on(agent, path, letters, max_tokens, most):
    response = agent.client.post(path, json=request(path, "x " * (letters // 2), max_tokens))
    error = response.json()["error"]
    assert response.status_code == 400
    if path == "/v1/messages":
        assert error["message"].startswith("prompt is too long: ") and f" tokens > {most} maximum" in error["message"]
    else:
        assert error["code"] == "context_length_exceeded" and "exceeds the context window" in error["message"]


def test_every_spelling_of_the_effort_reaches_the_template(agent):
    for fields in [{"reasoning_effort": "high"}, {"reasoning": {"effort": "high"}}, {"think": "high"}]:
        assert "Effort: high." in prompt(agent, **fields)
    for fields in [{"reasoning_effort": "none"}, {"reasoning": {"enabled": False}}, {"reasoning_budget": 0}]:
        assert "Do not think." in prompt(agent, **fields)
    response = agent.client.post(CHAT, json=request(CHAT, "Hi.", 1) | {"reasoning_effort": "low", "think": "high"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "think")


@pytest.mark.parametrize(
    "field", ["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens", "thinking_budget"]
)
def test_every_spelling_of_the_budget_closes_the_thought(agent, field):
    def thought(budget):
        reply = post(agent, CHAT, request(CHAT, "#think", 30) | {field: budget})
        return reply["choices"][0]["message"]["reasoning_content"]

    assert thought(-1) == THOUGHT != thought(3) and THOUGHT.startswith(thought(3))


def test_tools_go_together_with_a_response_format(agent):
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY, "strict": True}}
    fields = {"tools": [chat_tool("weather", strict=True)], "response_format": schema}
    call, answer = (post(agent, CHAT, request(CHAT, cue, 60) | fields)["choices"][0] for cue in ["#weather", "#json"])
    assert (call["finish_reason"], json.loads(answer["message"]["content"])) == ("tool_calls", {"city": "Oslo"})


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_a_request_as_opencode_sends_it(agent, name):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **CITY, "additionalProperties": False}
    messages = [
        {"role": "system", "content": "You are opencode."},
        user([{"type": "text", "text": "#weather"}, {"type": "text", "text": "A reminder."}]),
        {"role": "assistant", "content": None, name: THOUGHT, "tool_calls": [chat_call("a", "weather", city="Oslo")]},
        {"role": "tool", "tool_call_id": "a", "content": "#result"},
    ]
    fields = {
        "messages": messages,
        "tools": [chat_tool("weather", schema)],
        "tool_choice": "auto",
        "max_tokens": 32_000,
    }
    assert f"<think>{THOUGHT}</think>" in prompt(agent, **fields)
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="any", _strict_response_validation=True) as client:
        options = {"model": "first", "top_p": 1, "stream_options": {"include_usage": True}}
        with client.chat.completions.create(stream=True, **options, **fields) as stream:
            *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert last.usage.completion_tokens_details.reasoning_tokens > 0
