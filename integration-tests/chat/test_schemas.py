"""Schemas are enforced: a model can say what fits, and cannot say anything else, whatever it tries."""

import json

import jsonschema
import pytest
from harness import Server
from schemas import INTEGER, MODELS, SCHEMAS, STRING, TYPES, strings
from scripted import save_scripted

TEMPLATE = """Say: {{ tools[0].function.name if tools }}
{% for m in messages %}{{ m.content }}{% endfor %}{{ opening or '<think></think>' }}"""
SET = {"type": "array", "items": STRING, "uniqueItems": True}
# What a scripted model tries to say, though the schema rules it out.
MISFITS = {
    "set of strings": {"value": ["ab", "ab"]},
    "set of integers": {"value": [1, 1]},
    "set of floats": {"value": [1, 1.0]},
    "set of an enum": {"value": ["red", "red"]},
    "set of patterns": {"value": ["AB", "AB"]},
    "set of models": {"value": [{"x": 0, "is_set": True}] * 2},
    "date": {"value": "2023-02-29"},
    "decimal with a look-ahead": ".",
    "one of two properties": {"a": 1, "b": 2},
    "one of two open objects": {"a": 1, "b": 2},
    "one of two closed objects": {"a": 1},
    "one of two enums": "b",
    "an if for each tag": {"tag": "k", "number": 97},
    "one of two lists": [],
    "look-ahead in a loop": "cab",
}
ARGUMENTS = {
    "tags": ["a", "a"],
    "counts": {"a": 1},
    "word": "c",
    "either": 1,
    "lost": 1,
    "loop": 1,
    "odd": 1,
    "wide": 5,
    "unit": "F",
}
QUICK = ["set of integers", "set of an enum", "set of models", "one of two ranges", "one of two enums", "not", "if"]
SCRIPTS = {
    **{f"#fit {name}#": json.dumps(value) for name, (_, value) in SCHEMAS.items()},
    **{f"#misfit {name}#": json.dumps(value) for name, value in MISFITS.items()},
    "#call#": json.dumps({"name": "f", "arguments": ARGUMENTS}),
    "#thought#": 'Not ["a", "a"], nor "[{</think>["a", "a"]',
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = save_scripted(
        tmp_path_factory.mktemp("schemas"), TEMPLATE, SCRIPTS, special=["<think>", "</think>"], context=512
    )
    with Server(model=folder) as server:
        yield server


def post(server, schema, cue="", **fields):
    body = {"messages": [{"role": "user", "content": cue}], "response_format": {"type": "json", "value": schema}}
    return server.client.post("/v1/chat/completions", json=body | {"max_tokens": 200} | fields)


def choices(server, name, cue="", **fields):
    response = post(server, SCHEMAS[name][0], cue, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def validate(name, text):
    schema = SCHEMAS[name][0]
    validator = jsonschema.Draft7Validator if name == "old tuple" else jsonschema.Draft202012Validator
    # Python reads this pattern in another way.
    if name != "JavaScript's syntax":
        validator(schema).validate(json.loads(text))
    if name in TYPES:
        MODELS[name].model_validate_json(text)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_value_that_fits_can_be_said(scripted, name):
    [choice] = choices(scripted, name, f"#fit {name}#")
    assert choice["message"]["content"] == SCRIPTS[f"#fit {name}#"]
    validate(name, choice["message"]["content"])


@pytest.mark.parametrize("name", MISFITS)
def test_a_value_that_does_not_fit_cannot(scripted, name):
    [choice] = choices(scripted, name, f"#misfit {name}#", temperature=0)
    assert not choice["message"]["content"].startswith(SCRIPTS[f"#misfit {name}#"])
    if choice["finish_reason"] == "stop":
        validate(name, choice["message"]["content"])


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.thorough) for name in SCHEMAS]
)
def test_whatever_is_said_at_random_fits(scripted, name):
    """The biases undo the model's liking for closing bytes, and keep its strings short."""
    bias = {ord("1"): -22, ord("]"): -48, ord("}"): -70, ord('"'): -92, ord("@"): 2, ord(","): 1}
    finished = [
        it
        for it in choices(scripted, name, n=6, seed=0, max_tokens=120, logit_bias=bias)
        if it["finish_reason"] == "stop"
    ]
    assert finished
    for choice in finished:
        validate(name, choice["message"]["content"])


def test_items_are_unique_in_the_answer_and_not_in_the_thought(scripted):
    response = post(scripted, SET, "#thought#", chat_template_kwargs={"opening": "<think>"}, temperature=0)
    message = response.json()["choices"][0]["message"]
    assert message["reasoning_content"] == 'Not ["a", "a"], nor "[{'
    jsonschema.validate(json.loads(message["content"]), SET)


UNENFORCEABLE = {
    "tags": SET,
    "counts": {"type": "object", "propertyNames": {"anyOf": [STRING]}},
    "word": strings("(?<=a)b", format="zip"),
    "either": {"oneOf": [INTEGER, INTEGER]},
    "lost": {"$ref": "#/$defs/gone"},
    "loop": {"$ref": "#/properties/loop"},
    "odd": {"type": "str", "minLength": "1", "required": True, "enum": []},
    "wide": {"type": "integer", "minimum": 2, "maximum": 1},
    "unit": {"enum": ["C"]},
}


@pytest.mark.parametrize("is_large", [False, True])
def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced(scripted, is_large):
    more = dict.fromkeys(map(str, range(6000)), INTEGER) if is_large else {}
    function = {"name": "f", "parameters": {"type": "object", "properties": UNENFORCEABLE | more}}
    body = {
        "messages": [{"role": "user", "content": "#call#"}],
        "tools": [{"function": function}],
        "tool_choice": "required",
    }
    [call] = scripted.client.post("/v1/chat/completions", json=body | {"max_tokens": 200}).json()["choices"][0][
        "message"
    ]["tool_calls"]
    expected = json.dumps(ARGUMENTS)
    assert call["function"]["arguments"].startswith(expected.partition('"unit"')[0])
    assert ('"F"' in call["function"]["arguments"]) == is_large
    function["strict"] = True
    assert scripted.client.post("/v1/chat/completions", json=body).status_code == 400


REFUSED = [
    ({"oneOf": [INTEGER, INTEGER]}, "`oneOf`"),
    ({"type": "integer", "not": {"multipleOf": 2}}, "`not`"),
    ({"type": "array", "contains": INTEGER, "maxContains": 1}, "`maxContains`"),
    ({"type": "string", "format": "zip"}, '"zip" is unknown'),
    (strings("(?<=a)b"), "look-behind"),
    (strings("^a(?=.*a.{20}$).*$"), "too "),
    ({"$ref": "other.json"}, "other.json"),
]


@pytest.mark.parametrize(("schema", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_enforced_is_refused_by_name(scripted, schema, cause):
    response = post(scripted, schema)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
