"""Chat on the real model, with its own template."""

import pytest
import transformers

HI = [{"role": "user", "content": "Say hi."}]


@pytest.fixture(scope="module")
def reference(smol_folder):
    return transformers.AutoTokenizer.from_pretrained(smol_folder)


def post(server, path="/v1/chat/completions", **body):
    response = server.client.post(path, json={"messages": HI, "temperature": 0, **body})
    assert response.status_code == 200, response.text
    return response.json()


def test_a_chat_is_the_completion_of_its_template(server, reference):
    prompt = reference.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    expected = post(server, "/v1/completions", prompt=prompt, max_tokens=40)
    reply = post(server, max_tokens=1, max_completion_tokens=40, response_format={"type": "text"}, tools=[])
    message = {"role": "assistant", "content": expected["choices"][0]["text"]}
    assert reply["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    cached = {"prompt_tokens_details": {"cached_tokens": (expected["usage"]["prompt_tokens"] - 1) // 32 * 32}}
    assert (reply["object"], reply["usage"]) == ("chat.completion", expected["usage"] | cached)


def test_a_developer_is_the_system_and_text_parts_are_joined(server, reference):
    parts = [{"type": "text", "text": "Say "}, {"type": "text", "text": "hi."}]
    given = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts, "tool_calls": None}]
    meant = [{"role": "system", "content": "Be brief."}, *HI]
    expected = reference.apply_chat_template(meant, tokenize=False, add_generation_prompt=True)
    assert post(server, "/chat_tokenize", messages=given)["templated_text"] == expected


def test_a_last_message_from_the_assistant_is_continued(server):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    assert post(server, messages=messages, max_tokens=3)["choices"][0]["message"]["content"] == " 4,"


def test_the_bytes_of_the_logprobs_spell_the_text(server):
    messages = [*HI, {"role": "assistant", "content": "😀" * 12}]
    [choice] = post(server, messages=messages, max_tokens=6, logprobs=True)["choices"]
    tokens = choice["logprobs"]["content"]
    assert any(token["token"] == "" for token in tokens), "no token was part of a character"
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode(errors="replace") == choice["message"]["content"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": [{"content": "a"}]}, "`role`"),
        ({"messages": [{"role": "user", "content": 1}]}, "`content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "`image_url.url`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a"}]}]}, "takes none"),
        ({"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, "`images` is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "`input_audio` is not supported"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}, *HI]}, "`function.name`"),
        ({"functions": [{"name": "f"}]}, "Use `tools`"),
        ({"response_format": {"type": "json_schema"}}, "needs `json_schema`"),
        ({"guided_json": {}}, "Use `response_format`"),
        ({"grammar": {"type": "regex", "value": "a"}}, "not supported"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set `messages`"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"max_completion_tokens": 0}, "at least 1"),
    ],
    ids=str,
)
def test_bad_input_is_refused_by_name(server, fields, cause):
    response = server.client.post("/v1/chat/completions", json={"messages": HI, "stream": True, **fields})
    error = response.json()["error"]
    assert (response.status_code, [error["param"]]) == (400, list(fields))
    assert cause in error["message"]
