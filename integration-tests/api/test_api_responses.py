"""OpenAI's Responses API, through its SDK with strict validation."""

import json
import re

import openai
import pydantic
import pytest
from agent_model import ANSWER, CITY, PATCH, THOUGHT, chat_call, chat_tool, post, same_prompt, user

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
MAPS = {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER | {"name": "find"}]}
RESULT = {"type": "function_call_output", "call_id": "call_1", "output": "#result"}
CALL = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'}


@pytest.fixture(scope="module")
def client(agent):
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{agent.url}/v1", **options) as client:
        yield client


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]


def create(client, **fields):
    """The whole response, after checking that a stream builds the same one, event by event."""
    whole = client.responses.create(model="any", **fields)
    events = list(client.responses.create(model="any", stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = " ".join(event.type.removeprefix("response.") for event in events)
    text = r"content_part.added( (\w+_text).delta)+ \3.done content_part.done"
    call = r"((function_call_arguments|custom_tool_call_input).delta )+\5.done"
    item = rf"output_item.added (?:{text}|{call}) output_item.done"
    assert re.fullmatch(rf"created in_progress( {item})* {whole.status}", names), names

    last = events[-1].response
    assert last.id == events[0].response.id != whole.id
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    assert (without_ids(last.output), last.usage.total_tokens) == (without_ids(whole.output), whole.usage.total_tokens)
    for item in last.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        whole_text = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
        assert "".join(deltas) == whole_text
    return whole


def test_thinking_and_words_are_items(client):
    response = create(client, input="#think", instructions="Be brief.", metadata={"run": "7"}, temperature=0.5)
    thinking, words = response.output
    assert (thinking.content[0].text, thinking.encrypted_content, response.output_text) == (THOUGHT, None, "Hello.")
    assert (response.status, words.status, response.model) == ("completed", "completed", "first")
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"run": "7"}, 0.5)
    usage = response.usage
    assert 5 <= usage.output_tokens_details.reasoning_tokens <= 7 and usage.output_tokens == 10
    assert usage.total_tokens == usage.input_tokens + 10


def test_the_length_limit_leaves_a_response_incomplete(client):
    response = create(client, input="#words", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("One, two", "incomplete")


def test_words_and_two_calls(client):
    words, *calls = create(client, input="#both", tools=[WEATHER]).output
    assert words.content[0].text == "Let me look."
    assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [
        ("weather", "Oslo"),
        ("weather", "Lima"),
    ]
    assert calls[0].call_id != calls[1].call_id
    single = client.responses.create(model="any", input="#both", tools=[WEATHER], parallel_tool_calls=False)
    assert [item.type for item in single.output].count("function_call") == 1


@pytest.mark.parametrize("way", ["items", "encrypted", "references", "reasoning by id", "previous"])
def test_a_reply_goes_back_into_the_prompt_whichever_way_it_is_sent(agent, client, way):
    stored = way not in ("items", "encrypted")
    include = ["reasoning.encrypted_content"]
    first = client.responses.create(model="any", input="#weather", tools=[WEATHER], store=stored, include=include)
    thinking, call = (item.model_dump(exclude_none=True) for item in first.output)
    history = {
        "items": [thinking | {"encrypted_content": None}, call],
        "encrypted": [thinking | {"content": None}, call],
        "references": [{"type": "item_reference", "id": thinking["id"]}, {"id": call["id"]}],
        "reasoning by id": [{"type": "reasoning", "id": thinking["id"], "summary": []}, call],
    }
    result = RESULT | {"call_id": call["call_id"]}
    body = {"previous_response_id": first.id, "input": [result]}
    if way in history:
        body = {"input": [user("#weather"), *history[way], result]}
    messages = [
        user("#weather"),
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [chat_call(call["call_id"], "weather", city="Oslo")]},
        {"role": "tool", "tool_call_id": call["call_id"], "content": "#result"},
    ]
    same_prompt(agent, PATH, body | {"tools": [WEATHER]}, messages=messages, tools=[chat_tool("weather")])
    assert client.responses.create(model="any", tools=[WEATHER], **body).output_text == ANSWER


def test_earlier_turns_can_be_kept_without_their_reasoning(agent):
    thinking = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]}
    turns = [user("Hi."), {"role": "assistant", "content": "Hello."}, user("Go on.")]
    body = {"input": [turns[0], thinking, *turns[1:]], "reasoning": {"context": "current_turn"}}
    same_prompt(agent, PATH, body, messages=turns)


def test_a_chain_keeps_its_turns_and_not_its_instructions(agent, client):
    first = client.responses.create(model="any", input="#words", instructions="Old.")
    with client.responses.stream(model="any", input="More.", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    client.responses.delete(first.id)
    said = {"role": "assistant", "content": first.output_text}
    messages = [{"role": "system", "content": "New."}, user("#words"), said, user("More."), said, user("Last.")]
    body = {"previous_response_id": second.id, "instructions": "New.", "input": "Last."}
    same_prompt(agent, PATH, body, messages=messages)


def test_a_response_is_kept_until_it_is_deleted(agent, client):
    response = client.responses.create(model="any", input="#think", extra_headers={"X-Request-Id": "known"})
    assert all(re.fullmatch(r"[a-z]+_[0-9a-f]{32}", one.id) for one in [response, *response.output])
    assert client.responses.retrieve(response.id) == response
    with pytest.raises(openai.BadRequestError, match="`stream` is not supported"):
        client.responses.retrieve(response.id, stream=True)
    client.responses.delete(response.id)
    for gone in [response, client.responses.create(model="any", input="#think", store=False)]:
        for action in [client.responses.retrieve, client.responses.delete]:
            with pytest.raises(openai.NotFoundError):
                action(gone.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(model="any", input="More.", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="item 0: the item is not found"):
            client.responses.create(model="any", input=[{"type": "item_reference", "id": gone.output[0].id}])


def test_an_id_that_a_client_chose_refers_to_nothing(agent):
    chosen = "msg_" + "0" * 32
    post(agent, PATH, {"input": [user("A secret.") | {"id": chosen}]})
    assert agent.client.post(PATH, json={"input": [{"id": chosen}]}).status_code == 400


def test_the_store_is_bounded_in_bytes(agent):
    def store(size):
        return post(agent, PATH, {"input": "#words", "metadata": {"padding": "x" * size}})

    ids = [store(80_000)["id"] for _ in range(3)]
    assert store(200_000)["store"] is False
    assert [agent.client.get(f"{PATH}/{one}").status_code for one in ids] == [404, 200, 200]


def test_references_cannot_bring_more_than_a_body_may_hold(agent):
    [item] = post(agent, PATH, {"input": "#words"})["output"]
    response = agent.client.post(PATH, json={"input": [{"id": item["id"]}] * 4000})
    assert response.status_code == 400 and "more stored bytes than --payload-limit" in response.text


def test_a_custom_tool_takes_free_text(agent, client):
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}]
    first = create(client, input="#patch", tools=tools)
    [call] = first.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    text = {"type": "string", "description": "Text that follows this Lark grammar:\na: b"}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    messages = [
        user("#patch"),
        {"role": "assistant", "tool_calls": [chat_call(call.call_id, "patch", input=PATCH)]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Done."},
    ]
    body = {"previous_response_id": first.id, "input": [result], "tools": tools}
    same_prompt(agent, PATH, body, messages=messages, tools=[chat_tool("patch", schema, strict=True)])


def test_no_event_holds_a_character_at_which_a_client_would_split_its_line(agent):
    body = {"input": "#patch", "instructions": PATCH, "tools": [{"type": "custom", "name": "patch"}], "stream": True}
    events = agent.client.post(PATH, json=body).text
    assert "\\u2028" in events and "\u2028" not in events


def test_the_regex_of_a_custom_tool_is_enforced(client):
    tools = [{"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": "1{6}"}}]
    [call] = create(client, input="#pin", tools=tools, tool_choice={"type": "custom", "name": "pin"}).output
    # The model would have written 1231.
    assert re.fullmatch("1{6}", call.input)


def test_a_namespace_is_flattened_and_given_back(agent, client):
    first = create(client, input="#space", tools=[WEATHER, MAPS])
    [call] = first.output
    assert (call.namespace, call.name) == ("maps", "find")
    messages = [
        user("#space"),
        {"role": "assistant", "tool_calls": [chat_call(call.call_id, "maps__find", city="Oslo")]},
    ]
    tools = [chat_tool("maps__find", description="About the maps tools: Maps.\n\n")]
    same_prompt(agent, PATH, {"previous_response_id": first.id, "tools": [MAPS]}, messages=messages, tools=tools)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "other"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "other"}]},
    ],
)
def test_a_choice_forces_its_tool(client, choice):
    other = WEATHER | {"name": "other", "parameters": {"type": "object", "additionalProperties": False}}
    fields = {"tools": [WEATHER, other], "tool_choice": choice, "max_output_tokens": 200}
    _, call = client.responses.create(model="any", input="#think", **fields).output
    assert call.name == "other"


def test_structured_output_also_beside_tools(client):
    class Place(pydantic.BaseModel):
        city: str

    assert client.responses.parse(model="any", input="#json", text_format=Place).output_parsed == Place(city="Oslo")
    assert (
        create(
            client, input="#words", text={"format": {"type": "json_schema", "name": "n", "schema": {"enum": [1]}}}
        ).output_text
        == "1"
    )
    calling = client.responses.parse(model="any", input="#weather", text_format=Place, tools=[WEATHER])
    assert calling.output[-1].name == "weather"


def test_a_request_as_codex_sends_it(agent):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_01a2cac4-2281-7f23", "role": role, "content": parts}

    foreign = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "gAAAAB"}
    picture = RESULT | {"output": [{"type": "input_text", "text": "A map:"}, {"type": "input_image", "image_url": "a"}]}
    body = {
        "model": "local",
        "input": [message("developer", "Be good.", "Be quick."), message("user", "Hi."), foreign, CALL, picture],
        "tools": [WEATHER | {"strict": False}, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "01a2cac4",
        "client_metadata": {"turn_id": "1"},
    }
    left_out = "A map:\n\n[Left out: an image or a file. Only text can be shown here.]"
    messages = [
        {"role": "developer", "content": "Be good.\n\nBe quick."},
        user("Hi."),
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [chat_call("call_1", "weather", city="Oslo")]},
        {"role": "tool", "tool_call_id": "call_1", "content": left_out},
    ]
    same_prompt(agent, PATH, body, messages=messages, tools=[chat_tool("weather")], reasoning_effort="high")
    agent.wait_for_log(r"Left out the tools that text-gen does not host.*web_search")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "`input` is missing"),
        ({"input": []}, "`input` must hold at least one message"),
        ({"input": [5]}, "`input` item 0"),
        ({"input": [user([{"type": "input_image", "image_url": "a"}])]}, "this model takes none"),
        ({"input": [user([{"type": "input_image", "file_id": "a"}])]}, "keeps no files"),
        ({"input": [user([{"type": "input_file"}])]}, "`input_file`, which is not supported"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "`web_search_call`"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "does not host"),
        ({"tools": [{"type": "web_search"}, MAPS, WEATHER | {"name": "maps__find"}]}, "item 2: an earlier tool"),
        ({"tools": [WEATHER], "tool_choice": "weather"}, "`tool_choice` must be"),
        ({"max_output_tokens": 0}, "`max_output_tokens` must be at least 1"),
        ({"max_tokens": 5}, "Use `max_output_tokens`"),
        ({"text": {"format": {"type": "xml"}}}, "`text.format`"),
        ({"reasoning": {"effort": "much"}}, "`reasoning`"),
        ({"background": True}, "`background` is not supported"),
        ({"conversation": "conv_1"}, "Use `previous_response_id`"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt` is not supported"),
        ({"top_logprobs": 2}, "`top_logprobs` asks for logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "`include` asks for logprobs"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(agent, fields, cause):
    response = agent.client.post(PATH, json={"input": "Hi.", "stream": True} | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text


def test_hints_are_accepted_and_no_input_is_dropped(agent):
    hints = {"text": {"verbosity": "low"}, "truncation": "auto"}
    same_prompt(agent, PATH, {"input": "Hi."} | hints, messages=[user("Hi.")], verbosity="low")
    response = agent.client.post(PATH, json={"input": "x" * 5000} | hints)
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_tool_that_the_history_defines_again_replaces_the_earlier_one(agent):
    again = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    body = {"input": [again, user("#weather"), again], "tools": [WEATHER | {"description": "An older text."}]}
    same_prompt(agent, PATH, body, messages=[user("#weather")], tools=[chat_tool("weather")])
    twice = agent.client.post(PATH, json={"input": "#weather", "tools": [WEATHER, WEATHER]})
    assert twice.status_code == 400 and "named `weather` too" in twice.text


@pytest.mark.parametrize("schema", [True, {"type": "string"}], ids=str)
def test_a_tool_that_is_not_strict_may_have_any_schema(agent, schema):
    reply = post(agent, PATH, {"input": "#weather", "tools": [WEATHER | {"parameters": schema}]})
    assert json.loads(reply["output"][-1]["arguments"]) == {"city": "Oslo"}
