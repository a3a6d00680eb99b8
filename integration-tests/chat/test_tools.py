"""Tool calls through the OpenAI client. The small model was not trained on them, so the grammars do all the work."""

import json
import re

import openai
import pytest
import transformers
from harness import Server
from huggingface_hub import InferenceClient

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "days": {"type": "integer", "minimum": 1, "maximum": 3}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time"}}
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]

TURNS = """{% if tools %}{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content %}{{ m.content }}{% endif %}{{ m.tool_call_id }}{{ m.content is defined }}
{% for call in m.tool_calls %}CALL{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ opening }}"""
CALLS = {
    "hermes": "<tool_call>{{ call.function | tojson }}</tool_call>",
    "llama": "<|python_tag|>{{ call.function.name }}{{ call.function.arguments | tojson }}",
    "mistral": """{% if call.id | length != 9 %}{{ raise_exception('Nine letters or digits') }}{% endif %}
[TOOL_CALLS]{{ call.function | tojson }}{{ call.id }}""",
}


@pytest.fixture(scope="module", params=CALLS)
def native(request, smol_folder, tmp_path_factory):
    """A server whose template knows tools. The template comes as TGI's users supply one."""
    config = tmp_path_factory.mktemp("tools") / "config.json"
    template = TURNS.replace("CALL", CALLS[request.param])
    config.write_text(json.dumps({"chat_template": template}))
    with Server("--tokenizer-config-path", config, "--max-total-tokens", 1024, model=smol_folder) as server:
        server.template = template
        yield server


def create(server, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
    defaults = {"model": "-", "messages": ASK, "tools": [WEATHER, CLOCK], "temperature": 0, "max_tokens": 100}
    return client.chat.completions.create(**defaults | options)


def check_a_whole_conversation(server):
    forced = {"type": "function", "function": {"name": "weather"}}
    [choice] = create(server, tool_choice=forced).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)

    chunks = [chunk.choices[0] for chunk in create(server, tool_choice=forced, stream=True)]
    first, *rest = [piece for chunk in chunks for piece in chunk.delta.tool_calls or []]
    assert (first.function.name, first.type, len(first.id), chunks[-1].finish_reason) == (
        "weather",
        "function",
        9,
        "tool_calls",
    )
    assert "".join(piece.function.arguments for piece in [first, *rest]) == call.function.arguments
    assert {(piece.index, piece.id, piece.function.name) for piece in rest} == {(0, None, None)}

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    [after] = create(server, messages=[*ASK, choice.message, result], tool_choice="none", max_tokens=4).choices
    assert after.message.content and after.message.tool_calls is None

    for choice in create(server, tool_choice="required", parallel_tool_calls=False, n=4, temperature=2, seed=0).choices:
        [call] = choice.message.tool_calls
        assert (
            json.loads(call.function.arguments).keys()
            == {"weather": {"city", "days"}, "clock": set()}[call.function.name]
        )


def test_a_model_whose_template_knows_no_tools_can_call_them(server):
    check_a_whole_conversation(server)


def test_a_model_calls_tools_in_its_own_format(native):
    check_a_whole_conversation(native)


def test_a_model_that_may_choose_can_answer_in_words(server):
    [choice] = create(server, messages=[{"role": "user", "content": "Hello!"}], max_tokens=8).choices
    assert choice.message.content and choice.message.tool_calls is None


def test_a_model_with_no_format_calls_a_tool_or_answers_to_the_schema(server):
    schema = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}
    shape = {"type": "json_schema", "json_schema": {"name": "-", "schema": schema | {"additionalProperties": False}}}
    for choice in create(server, response_format=shape, parallel_tool_calls=False, n=4, temperature=2, seed=0).choices:
        if calls := choice.message.tool_calls:
            assert json.loads(calls[0].function.arguments).keys() in ({"city", "days"}, set())
        else:
            assert json.loads(choice.message.content).keys() == {"yes"}


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": "Looking."}], ids=str)
def test_earlier_calls_are_rendered_as_in_transformers(native, smol_folder, content):
    def history(arguments):
        call = {"id": "abcDEF123", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "abcDEF123", "content": "Rain"}
        return [*ASK, {"role": "assistant", "tool_calls": [call], **content}, result]

    arguments = {"days": 2.0, "city": "Zürich"}
    options = {"tools": [WEATHER], "chat_template": native.template, "tokenize": False}
    expected = transformers.AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        history(arguments), **options
    )
    body = {"messages": history(json.dumps(arguments)), "tools": [WEATHER]}
    assert native.client.post("/chat_tokenize", json=body).json()["templated_text"] == expected

    from_elsewhere = json.loads(json.dumps(body).replace("abcDEF123", "call_0123456789abcdef"))
    assert native.client.post("/chat_tokenize", json=from_elsewhere).status_code == 200


def test_thinking_that_the_template_opens_is_reasoning_and_holds_no_call(native):
    extra = {"chat_template_kwargs": {"opening": "<think>\n"}}
    [choice] = create(native, tool_choice="required", max_tokens=5, extra_body=extra).choices
    assert choice.message.reasoning_content
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (None, None, "length")


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": "array", "items": {}}, True, "none"], ids=str)
def test_a_tool_that_is_not_strict_is_called_although_no_arguments_fit_its_schema(server, native, schema):
    tools = [WEATHER, {"type": "function", "function": {"name": "ping", "parameters": schema}}]
    body = {"messages": ASK, "tools": tools, "tool_choice": "ping", "temperature": 0, "max_tokens": 40}
    for served in (server, native):
        [choice] = served.client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
        [call] = choice["message"]["tool_calls"]
        assert (call["function"]["name"], call["function"]["arguments"][0]) == ("ping", "{")


def test_tgis_spellings_work_through_the_hub_client(server):
    tools = [{"type": "function", "function": {"name": "weather", "arguments": PARAMETERS}}]
    options = {"tools": tools, "tool_choice": "weather", "tool_prompt": "Use a tool."}
    [call] = InferenceClient(server.url).chat_completion(ASK, temperature=0, **options).choices[0].message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    prompt = server.client.post("/chat_tokenize", json={"messages": ASK, **options}).json()["templated_text"]
    assert "Oslo?\n\nUse a tool." in prompt


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"tool_choice": "wether"}, "tool_error", "`wether`"),
        ({"tools": [], "tool_choice": "required"}, "tool_error", "no tool"),
        ({"tool_choice": 1}, "validation", "`tool_choice`"),
        ({"tools": [WEATHER, WEATHER]}, "validation", "named `weather` too"),
        ({"tools": [{"type": "web_search"}]}, "validation", "web_search"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "validation", "`name`"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"type": "string"}}}]},
            "validation",
            "type object",
        ),
        (
            {
                "tools": [
                    {"function": {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "str"}}}}}
                ]
            },
            "validation",
            "str",
        ),
        ({"ignore_eos": True}, "validation", "`ignore_eos`"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_tools_are_refused_with_the_cause(server, fields, kind, cause):
    response = server.client.post("/v1/chat/completions", json={"messages": ASK, "tools": [WEATHER], **fields})
    assert (response.status_code, response.json()["error_type"]) == (400, kind)
    assert cause in response.json()["error"]["message"]
