"""Scripted models think and call tools through the whole server, each in a format of its own."""

import json
from dataclasses import dataclass

import openai
import pytest
from harness import Server
from scripted import save_scripted

TURNS = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\
{% if m.role == 'assistant' %}ANSWER{% else %}: {{ m.content }}<|end|>{% endif %}{% endfor %}\
{% if add_generation_prompt %}<|start|>assistantOPENING{% endif %}"""
EACH = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
PAIRS = "{% for k, v in f.arguments | items %}"
RAW = "{{ v if v is string else v | tojson }}"
THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
THOUGHT = "Add two and two, slowly."
ARGUMENTS = {"city": 'Zü "old"\ntown', "code": "007", "days": 2}
CITY = ARGUMENTS["city"]


@dataclass
class Kind:
    answer: str
    """The template of an assistant's turn."""
    special: list[str]
    call: str
    """As the model writes it, with `ARGUMENTS`."""
    thought: str = f"<think>{THOUGHT}</think>"
    opening: str = ""
    before_words: str = ""
    end_of_call: str = ""
    is_parallel: bool = True
    eos: str = "<|end|>"

    @property
    def template(self):
        return TURNS.replace("ANSWER", self.answer).replace("OPENING", self.opening)


def pairs(pair):
    return "".join(pair.format(key, value) for key, value in ARGUMENTS.items())


KINDS = {
    "XML": Kind(
        f"{THINKS}{EACH}<tool_call>\n<function={{{{ f.name }}}}>\n{PAIRS}<parameter={{{{ k }}}}>\n{RAW}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>{% endfor %}<|end|>",
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        "<tool_call>\n<function=weather>\n"
        + pairs("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n",
        thought=f"{THOUGHT}\n</think>\n\n",
        opening="<think>\n",
    ),
    "bare keys": Kind(
        "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}{{ m.content }}"
        f"{EACH}<|tool_call>call:{{{{ f.name ~ '{{' }}}}{PAIRS}"
        """{{ k }}:{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}{{ ',' if not loop.last }}{% endfor %}}"""
        "<tool_call|>{% endfor %}{{ '<|tool_response>' if m.tool_calls else '<|end|>' }}",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"],
        f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,code:<|"|>007<|"|>,days:2}}<tool_call|>',
        thought=f"<|channel>thought\n{THOUGHT}\n<channel|>",
        end_of_call="<|tool_response>",
    ),
    "channels": Kind(
        f"{EACH} to=functions.{{{{ f.name }}}}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}",
        ["<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"],
        "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>" + json.dumps(ARGUMENTS),
        thought=f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        before_words="<|channel|>final<|message|>",
        end_of_call="<|call|>",
        is_parallel=False,
        eos="<|return|>",
    ),
    "keys and values": Kind(
        f"{THINKS}{EACH}<tool_call>{{{{ f.name }}}}{PAIRS}<arg_key>{{{{ k }}}}</arg_key><arg_value>{RAW}</arg_value>"
        "{% endfor %}</tool_call>{% endfor %}<|end|>",
        [
            "<think>",
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ],
        "<tool_call>weather" + pairs("<arg_key>{}</arg_key><arg_value>{}</arg_value>") + "</tool_call>",
    ),
    "invoke": Kind(
        f'{THINKS}{EACH}<calls>\n<invoke name="{{{{ f.name }}}}">\n{PAIRS}'
        f'<parameter name="{{{{ k }}}}">{RAW}</parameter>\n'
        "{% endfor %}</invoke>\n</calls>{% endfor %}<|end|>",
        ["<think>", "</think>", "<calls>", "</calls>"],
        '<calls>\n<invoke name="weather">\n' + pairs('<parameter name="{}">{}</parameter>\n') + "</invoke>\n</calls>",
    ),
    # Only the tokenizer tells of this one.
    "Python": Kind(
        "{{ m.content }}<|end|>",
        ["<think>", "</think>", "<|tool_call_start|>", "<|tool_call_end|>"],
        f"<|tool_call_start|>[weather(city={CITY!r}, code='007', days=2)]<|tool_call_end|>",
    ),
}
QUICK = ["XML", "bare keys", "channels"]

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "code": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "code", "days"],
}
SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
SHAPE = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SUM}}


def tool(strict=False, **properties):
    parameters = PARAMETERS | {"properties": PARAMETERS["properties"] | properties}
    return [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": strict}}]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.thorough) for name in KINDS],
)
def model(request, tmp_path_factory):
    kind = KINDS[request.param]
    scripts = {
        "#words": f"{kind.thought}{kind.before_words}four",
        "#json": f'{kind.thought}{kind.before_words}{{"sum": 4}}',
        # The end of a turn with calls is no end-of-sequence token here, and the model would go on.
        "#call": kind.thought + kind.call + (kind.end_of_call and f"{kind.end_of_call}and on"),
        "#other": kind.thought + kind.call.replace("weather", "browser") + kind.end_of_call,
        "#paths": kind.thought + kind.call.replace("days:2", "days:{src/a+b.rs:2}") + kind.end_of_call,
        "#twice": kind.thought + kind.call * 2 + kind.end_of_call,
    }
    special = ["<|start|>", *kind.special]
    unusable = {"fields": {"tool_calls": {"open": "<do>", "close": "</do>", "content": "kv-lines"}}}
    folder = tmp_path_factory.mktemp("format")
    save_scripted(folder, kind.template, scripts, special=special, eos=kind.eos, response_template=unusable)
    with Server(model=folder) as server:
        server.kind = kind
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        yield server


def ask(model, cue, also_streamed=False, **options):
    """The reply's choice and usage. A stream has to add up to the same."""
    options = {
        "model": "-",
        "messages": [{"role": "user", "content": cue}],
        "max_tokens": 600,
        "temperature": 0,
    } | options
    whole = model.openai.chat.completions.create(**options)
    [choice] = whole.choices
    if not also_streamed:
        return choice, whole.usage
    streamed, calls = {"content": "", "reasoning_content": ""}, []
    for chunk in model.openai.chat.completions.create(**options, stream=True):
        delta = chunk.choices[0].delta
        streamed = {field: text + (getattr(delta, field, None) or "") for field, text in streamed.items()}
        for piece in delta.tool_calls or []:
            calls += [""] * bool(piece.function.name)
            calls[piece.index] += piece.function.arguments
    assert streamed == {field: getattr(choice.message, field, None) or "" for field in streamed}
    assert calls == [call.function.arguments for call in choice.message.tool_calls or []]
    assert chunk.choices[0].finish_reason == choice.finish_reason
    return choice, whole.usage


def arguments_of(choice):
    return [json.loads(call.function.arguments) for call in choice.message.tool_calls]


def test_the_log_says_what_was_found(model):
    assert "The model writes tool calls as" in model.log and "Its thinking is between" in model.log
    assert model.log.count("Passing over") == model.log.count("Passing over `tool_calls`") == 1


@pytest.mark.parametrize("options", [{}, {"tools": tool()}], ids=["no tools", "tools"])
def test_thinking_stays_out_of_the_words_and_is_counted(model, options):
    choice, usage = ask(model, "#words", also_streamed=True, **options)
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (THOUGHT, "four", "stop")
    # The thought has six pieces, and the words and the end have one each.
    assert 6 < usage.completion_tokens_details.reasoning_tokens <= usage.completion_tokens - 2


@pytest.mark.parametrize(
    "options",
    [
        {"tools": tool()},
        {"tools": tool(strict=True)},
        {"tools": tool(), "tool_choice": "required"},
        {"tools": tool(), "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": tool(strict=True), "response_format": SHAPE},
    ],
    ids=["auto", "strict", "required", "named", "with a schema"],
)
def test_a_call_in_the_models_own_format_is_a_call(model, options):
    choice, _ = ask(model, "#call", **options)
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, None)
    assert (arguments_of(choice), choice.finish_reason) == ([ARGUMENTS], "tool_calls")


def test_a_call_of_a_tool_that_was_not_given_does_not_leak_into_the_words(model):
    choice, _ = ask(model, "#other", tools=tool(), parallel_tool_calls=False, max_tokens=150)
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == (None, "weather")


def test_a_bare_key_may_be_a_path(model):
    days = {"src/a+b.rs": 2} if "days:2" in model.kind.call else 2
    assert arguments_of(ask(model, "#paths", tools=tool(days={}))[0]) == [ARGUMENTS | {"days": days}]


def test_there_are_several_calls_only_if_allowed(model):
    assert arguments_of(ask(model, "#twice", also_streamed=True, tools=tool())[0]) == [ARGUMENTS] * (
        1 + model.kind.is_parallel
    )
    assert arguments_of(ask(model, "#twice", tools=tool(), parallel_tool_calls=False)[0]) == [ARGUMENTS]


@pytest.mark.parametrize("options", [{}, {"tools": tool()}], ids=["no tools", "tools"])
def test_a_schema_binds_only_the_final_words(model, options):
    choice, _ = ask(model, "#json", response_format=SHAPE, **options)
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, '{"sum": 4}')


def test_a_model_that_wants_words_is_held_to_a_call_that_fits(model):
    tools = tool(strict=True, city={"enum": ["Oslo"]}, code={"const": "1"}, days={"enum": [5]})
    choice, _ = ask(model, "#words", tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert arguments_of(choice) == [{"city": "Oslo", "code": "1", "days": 5}]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_tool_that_is_not_strict_is_served_whatever_its_schema(model, tool_choice):
    hard = {
        "code": {"type": "string", "pattern": "(?<!1)0", "format": "our-own"},
        "tags": {"type": "array", "uniqueItems": True},
        "named": {"type": "object", "propertyNames": {"pattern": "^(?!_)"}},
        "either": {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    }
    assert arguments_of(ask(model, "#call", tools=tool(**hard), tool_choice=tool_choice)[0]) == [ARGUMENTS]
    # Only the compiler finds that no value fits this one.
    impossible = tool(days={"allOf": [{"type": "integer"}, {"type": "string"}]})
    assert ask(model, "#call", tools=impossible, tool_choice=tool_choice)[0].message.tool_calls
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        ask(model, "#call", tools=tool(strict=True, **hard), tool_choice=tool_choice)


def test_a_call_that_is_cut_off_says_so(model):
    most = ask(model, "#call", tools=tool())[1].completion_tokens - 9
    cut, _ = ask(model, "#call", also_streamed=True, tools=tool(), max_tokens=most)
    assert (cut.finish_reason, cut.message.content) == ("length", None)
    assert cut.message.tool_calls[0].function.arguments.startswith('{"city"')


def test_a_budget_closes_the_thought(model):
    choice, _ = ask(model, "#json", response_format=SHAPE, extra_body={"thinking_token_budget": 2})
    assert THOUGHT.startswith(choice.message.reasoning_content) and len(choice.message.reasoning_content) < 12
    assert "sum" in json.loads(choice.message.content)
    assert ask(model, "#words", extra_body={"thinking_token_budget": 50})[0].message.reasoning_content == THOUGHT
