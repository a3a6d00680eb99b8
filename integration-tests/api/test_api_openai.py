"""OpenAI's completions, on the real model."""

import pytest

COUNTING = "1, 2, 3,"
CHAT = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"


def complete(server, prompt, **options):
    """The whole reply, after checking that the stream tells the same."""
    body = {"model": "any name", "prompt": prompt, "temperature": 0, **options}
    response = server.client.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    reply = response.json()

    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = server.stream("/v1/completions", streamed)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == text(reply)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(chunks) - 1) + [finish(reply)]
    assert (usage["choices"], usage["usage"], done) == ([], reply["usage"], "[DONE]")
    assert {chunk["id"] for chunk in chunks} == {usage["id"]} != {reply["id"]}
    return reply


def text(reply):
    return reply["choices"][0]["text"]


def finish(reply):
    return reply["choices"][0]["finish_reason"]


def test_the_shape_of_a_reply(server):
    reply = complete(server, COUNTING, max_tokens=6)
    assert reply["choices"] == [{"index": 0, "text": " 4, 5,", "logprobs": None, "finish_reason": "length"}]
    details = {"prompt_tokens_details": {"cached_tokens": 0}, "completion_tokens_details": {"reasoning_tokens": 0}}
    assert reply["usage"] == {"prompt_tokens": 8, "completion_tokens": 6, "total_tokens": 14, **details}
    assert (reply["object"], reply["model"]) == ("text_completion", server.client.get("/info").json()["model_id"])
    assert isinstance(reply["created"], int) and isinstance(reply["system_fingerprint"], str)


def test_a_stream_has_usage_only_when_asked(server):
    body = {"prompt": COUNTING, "max_tokens": 2, "ignore_eos": True, "stream": True, "stream_options": None}
    *chunks, done = server.stream("/v1/completions", body)
    assert ([chunk["usage"] for chunk in chunks], done) == ([None, None], "[DONE]")


def test_a_prompt_may_be_token_ids(server):
    prefill = server.generate(COUNTING, max_new_tokens=1, decoder_input_details=True)["details"]["prefill"]
    ids = [token["id"] for token in prefill]
    assert [text(complete(server, prompt, max_tokens=3)) for prompt in [ids, [ids], [COUNTING]]] == [" 4,"] * 3


@pytest.mark.parametrize(
    ("prompt", "stop", "expected"),
    [
        (COUNTING, "5, 6", (" 4, ", "stop")),
        (COUNTING, ["5, 9"], (" 4, 5, 6,", "length")),
        (COUNTING, ["6, 9"], (" 4, 5, 6,", "length")),
        ("The capital of France is", "ari", (" P", "stop")),
    ],
)
def test_a_stop_string_is_removed_and_a_false_start_is_released(server, prompt, stop, expected):
    reply = complete(server, prompt, max_tokens=9, stop=stop)
    assert (text(reply), finish(reply)) == expected


def test_ignore_eos_and_min_tokens_go_past_the_end(server):
    natural = complete(server, CHAT, max_tokens=100)
    assert finish(natural) == "stop"
    more = natural["usage"]["completion_tokens"] + 3
    for options in [{"ignore_eos": True}, {"min_tokens": more}]:
        reply = complete(server, CHAT, max_tokens=more, **options)
        assert (finish(reply), reply["usage"]["completion_tokens"]) == ("length", more)
        assert text(reply).startswith(text(natural)) and "<|" not in text(reply)


def test_logit_bias_forces_a_token(server):
    [token] = server.generate("The capital of France is", max_new_tokens=1, details=True)["details"]["tokens"]
    assert text(complete(server, COUNTING, max_tokens=2, logit_bias={token["id"]: 100})) == token["text"] * 2


def test_it_samples_by_default_and_a_seed_repeats(server):
    texts = {text(complete(server, "Once", max_tokens=8, temperature=None, seed=seed)) for seed in [1, 2, -3]}
    assert len(texts) == 3


def test_several_prompts_and_copies_are_the_same_as_separate_requests(server):
    prompts, options = ["Once", COUNTING], {"max_tokens": 5, "temperature": 1.5}
    alone = [complete(server, prompt, seed=7 + copy, **options) for prompt in prompts for copy in range(2)]
    assert text(alone[0]) != text(alone[1])
    body = {"prompt": prompts, "n": 2, "seed": 7, **options}
    reply = server.client.post("/v1/completions", json=body).json()
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(map(text, alone)))
    assert reply["usage"]["prompt_tokens"] == sum(one["usage"]["prompt_tokens"] for one in alone[::2])
    assert reply["usage"]["completion_tokens"] == sum(one["usage"]["completion_tokens"] for one in alone)

    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = server.stream("/v1/completions", streamed)
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk["choices"][0]["index"]] += text(chunk)
    assert (texts, usage["usage"], done) == (list(map(text, alone)), reply["usage"], "[DONE]")


def test_echo_scores_a_prompt_as_lm_eval_reads_it(server):
    prompt = "é " + COUNTING + " 4, 9"
    prefill = server.generate(prompt, max_new_tokens=1, decoder_input_details=True)["details"]["prefill"]
    for given in [prompt, [[token["id"] for token in prefill]]]:
        reply = complete(server, given, max_tokens=1, echo=True, logprobs=1)
        scores = reply["choices"][0]["logprobs"]
        assert text(reply) == "".join(scores["tokens"]) and text(reply).startswith(prompt)
        assert scores["text_offset"] == [len("".join(scores["tokens"][:at])) for at in range(len(prefill) + 1)]
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1:-1] == pytest.approx([token["logprob"] for token in prefill[1:]], abs=1e-4)
        pairs = zip(scores["token_logprobs"][-4:], scores["top_logprobs"][-4:], strict=True)
        assert [logprob == max(top.values()) for logprob, top in pairs] == [True, True, False, True]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": [1, 49152]},
        {"prompt": [-1]},
        {"prompt": ["one"] * 65},
        {"max_tokens": 0},
        {"presence_penalty": 3},
        {"logit_bias": {"49152": 1}},
        {"logit_bias": {"word": 1}},
        {"stop": 5},
        {"n": 17},
        {"best_of": 2},
        {"logprobs": 21},
        {"suffix": "end"},
    ],
    ids=str,
)
def test_bad_input_is_refused_by_name(server, fields):
    [field] = fields
    response = server.client.post("/v1/completions", json={"prompt": "a", "stream": True, **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert f"`{field}`" in error["message"]
