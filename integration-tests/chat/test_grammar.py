"""Constrained output on the real model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

ASK = [{"role": "user", "content": "Describe a cat as JSON."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[A-Z][a-z]{2,8}$"},
        "age": {"type": "integer", "minimum": 1, "maximum": 20},
        "moods": {"type": "array", "items": {"$ref": "#/$defs/mood"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "age", "moods"],
    "additionalProperties": False,
    "$defs": {"mood": {"enum": ["calm", "schläfrig", "😾"]}},
}
SPELLINGS = [
    {"type": "json", "value": SCHEMA},
    {"type": "json", "value": json.dumps(SCHEMA)},
    {"type": "json_object", "value": SCHEMA},
    {"type": "json_schema", "value": {"name": "cat", "schema": SCHEMA}},
    {"type": "json_schema", "value": SCHEMA},
    {"type": "json_schema", "json_schema": {"name": "cat", "strict": True, "schema": SCHEMA}},
]


def test_every_spelling_of_a_schema_gives_the_same_valid_answer(server):
    def chat(spelling):
        body = {"messages": ASK, "temperature": 0, "response_format": spelling}
        return server.client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(len(SPELLINGS)) as pool:
        [text] = set(pool.map(chat, SPELLINGS))
    jsonschema.validate(json.loads(text), SCHEMA)


def test_sampled_choices_each_follow_the_schema(server):
    body = {"prompt": "A cat:", "n": 8, "temperature": 2, "seed": 1, "response_format": SPELLINGS[0]}
    choices = server.client.post("/v1/completions", json=body).json()["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        assert choice["finish_reason"] == "stop"
    assert len({choice["text"] for choice in choices}) > 4


@pytest.mark.parametrize("pattern", [r"(\d{1,3}\.){3}\d{1,3}", r"^a/b\\c\n\"é$", "(?i)yes|no", "😀{2}"])
def test_a_regex_is_followed_through_the_hub_client(server, pattern):
    options = {"grammar": {"type": "regex", "value": pattern}, "details": True, "return_full_text": False}
    reply = InferenceClient(server.url).text_generation("The address is", **options)
    assert re.fullmatch(pattern, reply.generated_text)
    assert reply.details.finish_reason == "eos_token"


def test_a_grammar_that_allows_the_models_own_answer_does_not_change_it(server):
    free = server.generate("The capital of France is", max_new_tokens=12)
    assert (
        server.generate("The capital of France is", max_new_tokens=12, grammar={"type": "regex", "value": "(?s).*"})
        == free
    )


def test_the_openai_client_parses_into_a_model_or_any_object(server):
    class Cat(pydantic.BaseModel):
        age: int = pydantic.Field(ge=0, le=30)
        hungry: bool

    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-").chat.completions
    assert isinstance(
        chat.parse(model="-", messages=ASK, temperature=0, response_format=Cat).choices[0].message.parsed, Cat
    )
    messages = [{"role": "user", "content": "Give Ann's name and age (3) as JSON."}]
    reply = chat.create(
        model="-", messages=messages, temperature=0, max_tokens=200, response_format={"type": "json_object"}
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    "items", [{"type": "string", "maxLength": 8}, {"enum": ["cat", "car", "a", 1, 12, 13]}], ids=str
)
def test_a_model_that_would_repeat_itself_writes_a_set(server, items):
    schema = {"type": "array", "items": items, "minItems": 6, "maxItems": 6, "uniqueItems": True}
    prompt = '["cat", "cat", "cat", "cat", "cat", "cat"]\n' * 3
    text = server.generate(prompt, max_new_tokens=80, grammar={"type": "json", "value": schema})["generated_text"]
    jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "schema", [{"type": "integer", "minimum": 7, "maximum": 9}, {"type": "boolean"}, {"const": [1.5]}]
)
def test_a_schema_needs_no_properties(server, schema):
    text = server.generate("It is", grammar={"type": "json", "value": schema})["generated_text"]
    jsonschema.validate(json.loads(text), schema)


def test_whitespace_cannot_use_up_the_tokens(server):
    blanks = [server.client.post("/tokenize", json={"inputs": text}).json()[0]["id"] for text in " \n\t"]
    body = {"prompt": "A cat:", "temperature": 0, "max_tokens": 400, "logit_bias": dict.fromkeys(blanks, 100)}
    body["response_format"] = {"type": "json", "value": {"const": {"a": [1]}}}
    assert json.loads(server.client.post("/v1/completions", json=body).json()["choices"][0]["text"]) == {"a": [1]}


FAULTS = [
    ({"type": "json", "value": {"properties": {"a": {"type": "strnig"}}}}, "strnig"),
    ({"type": "json", "value": {"type": "string", "pattern": "(?<=a)b"}}, "look-behind"),
    ({"type": "json", "value": {"type": "array", "unevaluatedItems": False}}, "unevaluatedItems"),
    ({"type": "json", "value": {"unevaluatedItems": False, "x-guidance": {"lenient": True}}}, "unevaluatedItems"),
    ({"type": "json", "value": {"type": "string", "format": "zip"}}, "zip"),
    ({"type": "json", "value": {"$ref": "#/$defs/gone"}}, "gone"),
    ({"type": "json", "value": {"$ref": "file:///schema.json"}}, "schema.json"),
    ({"type": "json", "value": {"type": "integer", "minimum": 2, "maximum": 1}}, "nsatisfiable"),
    ({"type": "json", "value": {"const": "a" * 2**20}}, "at most 1048576 bytes"),
    ({"type": "json", "value": "{"}, "not JSON"),
    ({"type": "json", "value": 1}, "must be a JSON object"),
    ({"type": "regex", "value": "(a"}, "unclosed group"),
    ({"type": "regex", "value": r"(a)\1"}, "backreferences"),
    ({"type": "regex", "value": "a\\"}, "backslash"),
    ({"type": "regex", "value": ""}, "empty"),
    ({"type": "regex"}, "needs a pattern"),
    ({"type": "yaml"}, "`type`"),
]


def test_a_bad_grammar_is_refused_with_its_fault_beside_a_running_stream(server):
    events = server.generate_stream("Once upon a time", max_new_tokens=60)
    first = next(events)
    for grammar, cause in FAULTS:
        response = server.client.post("/generate", json={"inputs": "a", "parameters": {"grammar": grammar}})
        error = response.json().get("error", "")
        assert (response.status_code, "`grammar`" in error, cause in error) == (422, True, True), response.text[:500]
    expected = server.generate("Once upon a time", max_new_tokens=60)["generated_text"]
    assert [first, *events][-1]["generated_text"] == expected
