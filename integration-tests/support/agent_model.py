"""A scripted model that thinks, calls tools and answers, for the tests of the APIs for agents."""

import json
import uuid

from scripted import save_scripted

# A turn's opening is longer than a block of the cache, so that `same_prompt` sees all that comes before it.
TEMPLATE = """\
{%- set opening = ' takes the next turn of this conversation\\n' %}
{%- if enable_thinking is false %}Do not think.{% endif %}
{%- if reasoning_effort %}Effort: {{ reasoning_effort }}.{% endif %}
{%- if tools %}<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}{{ opening }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{%- if message.role == 'tool' %}[{{ message.tool_call_id }}]{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ opening }}{% endif %}"""
SPECIAL = ["<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT = "I need the weather."
ANSWER = "It is 7 degrees in Oslo."
PATCH = '*** Begin\n+ "é" \\ \u2028\n*** End'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


# Of several cues in a prompt, the last one here wins.
SCRIPTS = {
    "#words": "One, two, three, four.",
    "#think": f"<think>{THOUGHT}</think>Hello.",
    "#weather": f"<think>{THOUGHT}</think>{call('weather', city='Oslo')}",
    "#both": f"Let me look.{call('weather', city='Oslo')}\n{call('weather', city='Lima')}",
    "#patch": call("patch", input=PATCH),
    "#space": call("maps__find", city="Oslo"),
    "#pin": call("pin", input="1231"),
    "#json": '{"city": "Oslo"}',
    "#result": f"<think>Now I know.</think>{ANSWER}",
}


def save_agent_model(folder, scripts=SCRIPTS, context=4096):
    save_scripted(folder, TEMPLATE, scripts, special=SPECIAL, context=context)
    # Where a grammar bars its script, sampling would make it say something else each time.
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


def same_prompt(server, path, body, **chat):
    """Asserts that a request to `path` has the prompt of this chat: it is as long, and the cache has all its blocks."""
    salt = {"cache_salt": uuid.uuid4().hex}
    expected = post(server, "/v1/chat/completions", chat | salt | {"max_tokens": 1})["usage"]["prompt_tokens"]
    if path == "/v1/messages":
        usage = post(server, path, body | salt | {"max_tokens": 1})["usage"]
        cached = usage["cache_read_input_tokens"]
        total = usage["input_tokens"] + cached
    else:
        usage = post(server, path, body | salt | {"max_output_tokens": 1})["usage"]
        total, cached = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    assert (total, cached) == (expected, (expected - 1) // 32 * 32)


def post(server, path, body):
    response = server.client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def user(text):
    return {"role": "user", "content": text}


def chat_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat_tool(name, parameters=CITY, description=None, **more):
    function = {"name": name, "description": description, "parameters": parameters, **more}
    return {"type": "function", "function": function}
