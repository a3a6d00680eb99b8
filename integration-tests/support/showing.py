"""Shows pictures to a server, and holds its answers against transformers'."""

import psutil
import pytest
from pictures import as_url

COUNT = 6
TOLERANCE = 2e-3


def chat_body(messages, count=COUNT):
    """`messages` are pairs of a role and a list of strings, pictures and files."""

    def part(one):
        return (
            {"type": "text", "text": one}
            if isinstance(one, str)
            else {"type": "image_url", "image_url": {"url": as_url(one)}}
        )

    messages = [{"role": role, "content": list(map(part, parts))} for role, parts in messages]
    # A random model writes special tokens too, and those that are skipped have no logprobs.
    return {"messages": messages, "max_tokens": count, "temperature": 0, "logprobs": True, "skip_special_tokens": False}


def ask(server, *parts):
    return server.client.post("/v1/chat/completions", json=chat_body([("user", parts)]))


def assert_answers(response, expected, tolerance=TOLERANCE):
    """Returns how many of the prompt's tokens came from the prefix cache."""
    assert response.status_code == 200, response.text
    usage, (choice,) = response.json()["usage"], response.json()["choices"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(expected.prompt), len(expected.tokens))
    assert choice["message"]["content"].strip() == expected.whole_text.strip()
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(expected.logprobs, abs=tolerance)
    return usage["prompt_tokens_details"]["cached_tokens"]


def assert_generates(details, expected):
    assert [token["id"] for token in details["tokens"]] == expected.tokens
    assert [token["logprob"] for token in details["tokens"]] == pytest.approx(expected.logprobs, abs=TOLERANCE)


def encoders(server):
    """The processes that the first shard has started."""
    return psutil.Process(server.children()["shard 0"]).children()


def count_encoded(server):
    return server.metrics()["image_encode_duration_count"]
