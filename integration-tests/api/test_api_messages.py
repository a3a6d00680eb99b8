"""Anthropic's Messages API, through its SDK with strict validation."""

import re

import anthropic
import pydantic
import pytest
from agent_model import ANSWER, CITY, THOUGHT, chat_call, chat_tool, post, same_prompt, user

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": CITY}
ADAPTIVE = {"type": "adaptive"}


@pytest.fixture(scope="module")
def client(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key="any", max_retries=0, _strict_response_validation=True) as one:
        yield one


def text(words, **more):
    return {"type": "text", "text": words, **more}


def blocks(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


def create(client, *messages, max_tokens=200, **fields):
    """The whole message, after checking that a stream builds the same one."""
    fields |= {"model": "any", "max_tokens": max_tokens, "messages": messages}
    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        names = " ".join(event.type for event in stream if event.type.startswith(("message_", "content_block_")))
        streamed = stream.get_final_message()
    block = "content_block_start( content_block_delta)+ content_block_stop"
    assert re.fullmatch(f"message_start( {block})* message_delta message_stop", names), names
    assert blocks(streamed) == blocks(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    totals = {(u.input_tokens + u.cache_read_input_tokens, u.output_tokens) for u in [streamed.usage, whole.usage]}
    assert len(totals) == 1 and streamed.usage.cache_read_input_tokens > 0
    return whole


@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({}, "One, two, three, four.", "end_turn", None),
        ({"max_tokens": 2}, "One, two", "max_tokens", None),
        ({"stop_sequences": ["five", "o, th", "four"]}, "One, tw", "stop_sequence", "o, th"),
    ],
)
def test_a_reply_says_why_it_ended(client, fields, words, reason, sequence):
    message = create(client, user("#words"), **fields)
    assert (blocks(message), message.stop_reason, message.stop_sequence) == ([text(words)], reason, sequence)
    assert (message.model, message.id) == ("first", f"msg_{message._request_id}")


def test_a_full_context_is_not_the_length_limit(agent):
    body = {"messages": [user("x" * 2800)], "max_tokens": 32_000, "ignore_eos": True}
    assert post(agent, PATH, body)["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_a_call_go_back_into_the_prompt(agent, client, display):
    fields = {"tools": [WEATHER], "thinking": ADAPTIVE | {"display": display}}
    first = create(client, user("#weather"), **fields)
    thinking, call = first.content
    assert thinking.thinking == (THOUGHT if display == "summarized" else "") and thinking.signature
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    assert first.usage.output_tokens_details.thinking_tokens >= 5

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "#result"}
    said = {"role": "assistant", "content": [block.model_dump() for block in first.content]}
    history = [user("#weather"), said, user([result])]
    messages = [
        user("#weather"),
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [chat_call(call.id, "weather", city="Oslo")]},
        {"role": "tool", "tool_call_id": call.id, "content": "#result"},
    ]
    same_prompt(agent, PATH, fields | {"messages": history}, messages=messages, tools=[chat_tool("weather")])
    assert create(client, *history, **fields).content[-1].text == ANSWER


def test_words_and_two_calls(client):
    words, *calls = create(client, user("#both"), tools=[WEATHER]).content
    assert (words.text, [call.input["city"] for call in calls]) == ("Let me look.", ["Oslo", "Lima"])
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    single = create(client, user("#both"), tools=[WEATHER], tool_choice=choice)
    assert [block.type for block in single.content].count("tool_use") == 1


def test_a_choice_forces_a_call_or_hides_the_tools(agent, client):
    other = {"name": "other", "input_schema": {"type": "object", "additionalProperties": False}}
    for tools, choice in [([other], {"type": "any"}), ([WEATHER, other], {"type": "tool", "name": "other"})]:
        _, call = create(client, user("#think"), tools=tools, tool_choice=choice, thinking=ADAPTIVE).content
        assert (call.name, call.input) == ("other", {})
    body = {"messages": [user("Hi.")], "tools": [WEATHER], "tool_choice": {"type": "none"}}
    same_prompt(agent, PATH, body, messages=[user("Hi.")], enable_thinking=False)


def test_a_call_that_is_cut_off_has_an_empty_input(client):
    whole = client.messages.create(model="any", max_tokens=200, messages=[user("#weather")], tools=[WEATHER])
    most = whole.usage.output_tokens - 4
    cut = client.messages.create(model="any", max_tokens=most, messages=[user("#weather")], tools=[WEATHER])
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {})


def test_a_budget_closes_the_thought(client):
    [thinking, *_] = create(client, user("#think"), thinking={"type": "enabled", "budget_tokens": 3}).content
    assert thinking.thinking and THOUGHT.startswith(thinking.thinking) and thinking.thinking != THOUGHT


def test_a_last_turn_of_the_assistant_is_continued(agent):
    messages = [user("Hi."), {"role": "assistant", "content": "Well, as far as I can tell from here, it is"}]
    same_prompt(agent, PATH, {"messages": messages}, messages=messages, continue_final_message=True, think=False)


def test_structured_output(client):
    class Place(pydantic.BaseModel):
        city: str

    parsed = client.messages.parse(model="any", max_tokens=50, messages=[user("#json")], output_format=Place)
    assert parsed.parsed_output == Place(city="Oslo")
    config = {"format": {"type": "json_schema", "schema": {"enum": [1]}}}
    assert blocks(create(client, user("#words"), output_config=config)) == [text("1")]


def test_tokens_are_counted_as_the_prompt_has_them_even_past_the_context(client):
    fields = {"model": "any", "system": "Be brief.", "tools": [WEATHER]}
    usage = client.messages.create(max_tokens=1, messages=[user("x")], **fields).usage
    counts = [client.messages.count_tokens(messages=[user("x" * n)], **fields).input_tokens for n in [1, 10_001]]
    assert counts == [usage.input_tokens + usage.cache_read_input_tokens, counts[0] + 10_000]


def test_a_request_as_claude_code_sends_it(agent):
    cached = {"cache_control": {"type": "ephemeral"}}
    search = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
    found = [{"type": "tool_reference", "tool_name": "late"}]
    results = [
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": found},
        {"type": "tool_result", "tool_use_id": "toolu_2", "content": [text("No file.")], "is_error": True},
    ]
    deferred = [WEATHER | {"name": name, "defer_loading": True} for name in ["unused", "late"]]
    body = {
        "model": "local",
        "system": [text("x-anthropic-billing-header: cc_version=2.1.358.79a;"), text("A.", **cached), text("B.")],
        "messages": [
            user([text("A reminder."), text("Hi.")]),
            {"role": "system", "content": [text("The environment.", **cached)]},
            {"role": "system", "content": "Only for now.", "clear_at": "next_user_message"},
            {
                "role": "assistant",
                "content": [{"type": "redacted_thinking", "data": "a"}, search, search | {"id": "toolu_2"}],
            },
            user([*results, text("Go on.")]),
        ],
        "tools": [WEATHER | cached, *deferred, {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": '{"session_id": "1"}'},
        "thinking": ADAPTIVE | {"display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    messages = [
        {"role": "system", "content": "A.\n\nB."},
        user("A reminder.\n\nHi."),
        {"role": "system", "content": "The environment."},
        {"role": "assistant", "tool_calls": [chat_call(f"toolu_{n}", "weather", city="Oslo") for n in [1, 2]]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "The tool late can now be called."},
        {"role": "tool", "tool_call_id": "toolu_2", "content": "Error: No file."},
        user("Go on."),
    ]
    tools = [chat_tool("weather"), chat_tool("late")]
    same_prompt(agent, PATH, body, messages=messages, tools=tools, reasoning_effort="high")
    assert agent.client.post(PATH, params={"beta": "true"}, json=body | {"max_tokens": 32_000}).status_code == 200
    agent.wait_for_log(r"Left out the tools that text-gen does not host.*web_search_20250305")


def test_blocks_add_and_remove_tools_and_a_text_document_is_read(agent):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "new"}}},
    ]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rains."}}
    body = {"messages": [user([document]), {"role": "system", "content": changes}], "tools": [WEATHER]}
    same_prompt(agent, PATH, body, messages=[user("Notes\n\nIt rains.")], tools=[chat_tool("new")], think=False)


def test_a_result_keeps_the_text_of_its_documents_and_search_results(agent):
    found = [
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rains."}},
        {"type": "search_result", "title": "Oslo", "source": "almanac", "content": [text("Cold."), text("Wet.")]},
    ]
    body = {"messages": [user([{"type": "tool_result", "tool_use_id": "a", "content": found}])]}
    said = "Notes\n\nIt rains.\n\nOslo\n\nalmanac\n\nCold.\n\nWet."
    same_prompt(agent, PATH, body, messages=[{"role": "tool", "tool_call_id": "a", "content": said}], think=False)


@pytest.mark.parametrize("schema", [True, {"type": "string"}], ids=str)
def test_a_tool_that_is_not_strict_may_have_any_schema(client, schema):
    tools = [WEATHER | {"input_schema": schema}]
    assert create(client, user("#weather"), tools=tools).content[-1].input == {"city": "Oslo"}


@pytest.mark.parametrize("kind", ["dict", "OBJECT", ["object", "null"]], ids=str)
def test_the_type_of_a_tools_schema_may_have_another_spelling(client, kind):
    tools = [WEATHER | {"input_schema": CITY | {"type": kind}}]
    assert create(client, user("#weather"), tools=tools, tool_choice={"type": "any"}).content[-1].input == {
        "city": "Oslo"
    }


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "`max_tokens`"),
        ({"messages": []}, "`messages` must hold at least one"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "`messages[0].role`"),
        ({"messages": [user([{"type": "image", "source": {}}])]}, "neither `base64` nor `url`"),
        ({"messages": [user([{"type": "image", "source": {"type": "base64", "data": ""}}])]}, "takes none"),
        ({"messages": [user([{"type": "document", "source": {"type": "base64", "data": "a"}}])]}, "not plain text"),
        ({"messages": [user([{"type": "tool_use", "id": "a", "name": "b", "input": {}}])]}, "the assistant's"),
        ({"system": [{"type": "image"}]}, "`system` has a block of type `image`"),
        ({"tools": [{"name": "f"}]}, "item 0: `input_schema`"),
        ({"tools": [{"type": "bash_1", "name": "bash"}], "tool_choice": {"type": "tool", "name": "bash"}}, "not host"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "not among `tools`"),
        ({"stop_sequences": [""]}, "`stop_sequences` cannot hold an empty string"),
        ({"stop": ["a"]}, "Use `stop_sequences`"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "`thinking` must set a budget"),
        ({"temperature": -1}, "`temperature`"),
        ({"thread": {"id": "a"}}, "`thread` is not supported"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(agent, fields, cause):
    response = agent.client.post(PATH, json={"messages": [user("Hi.")], "max_tokens": 5, "stream": True} | fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json())
    assert (response.status_code, error.error.type) == (400, "invalid_request_error")
    assert cause in error.error.message and error.request_id == response.headers["request-id"]


def test_errors_from_outside_the_handlers_have_its_shape_too(agent):
    replies = [
        agent.client.post(PATH, json={"messages": [user("x" * 600_000)]}),
        agent.client.post(f"{PATH}/count_tokens", content="{}"),
        agent.client.post(f"{PATH}/batches", json={}),
        agent.client.get(PATH),
        agent.client.post(PATH, json={}, headers={"Host": "pages.example"}),
    ]
    assert [(reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) for reply in replies] == [
        (413, "error", "request_too_large"),
        (415, "error", "invalid_request_error"),
        (404, "error", "not_found_error"),
        (405, "error", "invalid_request_error"),
        (403, "error", "permission_error"),
    ]
