"""TGI's routes, on the real model."""

from statistics import fmean

import pytest
from harness import SMOL, Server, wait_until
from tokenizers import Tokenizer

COUNTING = "1, 2, 3,"
CHAT = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"
REPEATS = ["😀" * 12, "안녕하세요 " * 8 + "안녕하세요"]


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


def ids(tokens):
    return [token["id"] for token in tokens]


def test_health_and_info(server):
    for path in ["/health", "/ping", "/"]:
        health = server.client.get(path)
        assert (health.status_code, health.content) == (200, b"")
    info = server.client.get("/info").json()
    assert info["model_id"] == SMOL
    assert info["max_input_tokens"] == info["max_input_length"] == info["max_total_tokens"] - 1
    assert info["max_batch_total_tokens"] >= info["max_total_tokens"]
    assert (info["max_concurrent_requests"], info["max_stop_sequences"]) == (128, 4)


def test_a_plain_reply_and_its_headers(server, tokenizer):
    prompt = "Voilà: " + COUNTING
    response = server.client.post("/generate", json={"inputs": prompt, "parameters": {"max_new_tokens": 6}})
    assert response.json() == {"generated_text": " 4, 5,"}
    headers = response.headers
    assert int(headers["x-compute-characters"]) == len(prompt)
    assert int(headers["x-prompt-tokens"]) == len(tokenizer.encode(prompt))
    assert int(headers["x-generated-tokens"]) == 6
    parts = sum(int(headers[f"x-{part}-time"]) for part in ["validation", "queue", "inference"])
    assert 0 <= int(headers["x-total-time"]) - parts < 3
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(int(headers["x-total-time"]), abs=1)
    assert int(headers["x-time-per-token"]) == int(headers["x-inference-time"]) // 6


def test_details(server, tokenizer):
    reply = server.generate(COUNTING, max_new_tokens=3, decoder_input_details=True, top_n_tokens=3)
    details = reply["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 3, None)
    assert ids(details["prefill"]) == tokenizer.encode(COUNTING).ids
    assert "".join(token["text"] for token in details["prefill"]) == COUNTING
    first, *rest = [token["logprob"] for token in details["prefill"]]
    assert first is None and all(logprob < 0 for logprob in rest)
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        assert len(top) == 3 and top[0] == token
        assert top[0]["logprob"] >= top[1]["logprob"] >= top[2]["logprob"]

    plain = server.generate(COUNTING, max_new_tokens=3, details=True)["details"]
    assert plain["prefill"] == [] and "top_tokens" not in plain


def test_a_stream_tells_what_the_whole_reply_does(server, tokenizer):
    parameters = {"max_new_tokens": 5, "details": True, "top_n_tokens": 2, "return_full_text": True, "top_k": 9}
    *early, last = events = list(server.generate_stream(COUNTING, **parameters))
    seed = last["details"]["seed"]
    whole = server.generate(COUNTING, **parameters, seed=seed)
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert [event["top_tokens"] for event in events] == whole["details"]["top_tokens"]
    assert all(event["generated_text"] is None and event["details"] is None for event in early)
    assert last["generated_text"] == whole["generated_text"] and whole["generated_text"].startswith(COUNTING)
    assert last["details"] == {
        "finish_reason": whole["details"]["finish_reason"],
        "generated_tokens": len(events),
        "seed": seed,
        "input_length": len(tokenizer.encode(COUNTING)),
    }


def test_the_end_of_sequence_token_is_listed_but_is_not_text(server):
    reply = server.generate(CHAT, max_new_tokens=100, details=True)
    *words, end = reply["details"]["tokens"]
    assert (reply["details"]["finish_reason"], end["text"], end["special"]) == ("eos_token", "<|im_end|>", True)
    assert reply["generated_text"] == "".join(token["text"] for token in words)


@pytest.mark.parametrize(
    ("prompt", "stop", "text"),
    [(COUNTING, "5, 6", " 4, 5, 6"), (COUNTING, "3", None), ("The capital of France is", "Par", " Paris")],
)
def test_a_stop_string_ends_the_output_at_the_token_that_completes_it(server, prompt, stop, text):
    reply = server.generate(prompt, max_new_tokens=12, stop=["never", stop], details=True)
    assert reply["details"]["finish_reason"] == ("stop_sequence" if text else "length")
    assert reply["generated_text"] == (text or " 4, 5, 6, 7,")


def test_the_root_and_the_hosted_routes(server):
    native = {"inputs": COUNTING, "parameters": {"max_new_tokens": 3.0}}
    for path in ["/", "/invocations"]:
        assert server.client.post(path, json=native).json() == [{"generated_text": COUNTING + " 4,"}]
        assert list(server.stream(path, {**native, "stream": True}))[-1]["generated_text"] == COUNTING + " 4,"
    completion = {"prompt": COUNTING, "max_tokens": 3, "temperature": 0}
    assert server.client.post("/invocations", json=completion).json()["choices"][0]["text"] == " 4,"

    chat = {"messages": [{"role": "user", "content": "Say hi."}], "max_tokens": 3, "temperature": 0}
    [choice] = server.client.post("/v1/chat/completions", json=chat).json()["choices"]
    assert server.client.post("/invocations", json=chat).json()["choices"] == [choice]
    reply = server.client.post("/vertex", json={"instances": [native, chat]}).json()
    assert reply == {"predictions": [" 4,", choice["message"]["content"]]}


def test_tokenize_counts_bytes(server, tokenizer):
    prompt = "Voilà a cat"
    tokens = server.client.post("/tokenize", json={"inputs": prompt}).json()
    assert ids(tokens) == tokenizer.encode(prompt).ids
    assert tokens[-1] == {"id": tokens[-1]["id"], "text": " cat", "start": 8, "stop": 12}


def test_best_of_returns_the_likelier_and_lists_the_other(server):
    details = server.generate("Once", max_new_tokens=6, best_of=2, temperature=1.5, details=True)["details"]
    [loser] = details["best_of_sequences"]
    best, other = (fmean(token["logprob"] for token in one["tokens"]) for one in [details, loser])
    assert best >= other and details["seed"] != loser["seed"]
    again = server.generate("Once", max_new_tokens=6, temperature=1.5, seed=loser["seed"])
    assert again["generated_text"] == loser["generated_text"]


def test_a_watermark_changes_the_scores(server):
    plain, marked = (
        server.generate("Once", max_new_tokens=1, watermark=is_on, details=True)["details"]["tokens"][0]["logprob"]
        for is_on in [False, True]
    )
    assert abs(plain - marked) > 0.01


def test_truncate_keeps_the_end(server, tokenizer):
    prompt = "word " * 10_000 + COUNTING
    reply = server.generate(prompt, truncate=5, max_new_tokens=1, decoder_input_details=True, return_full_text=True)
    assert ids(reply["details"]["prefill"]) == tokenizer.encode(prompt).ids[-5:]
    assert reply["generated_text"].startswith(prompt)


@pytest.mark.parametrize("prompt", REPEATS, ids=["emoji", "korean"])
def test_streamed_text_is_the_whole_text_also_when_cut_inside_a_character(server, tokenizer, prompt):
    texts = []
    for length in range(7, 10):
        whole = server.generate(prompt, max_new_tokens=length, details=True)
        text = whole["generated_text"]
        assert text == tokenizer.decode(ids(whole["details"]["tokens"]))
        events = server.generate_stream(prompt, max_new_tokens=length)
        assert "".join(event["token"]["text"] for event in events) == text
        texts.append(text)
    assert any(text.endswith("\ufffd") for text in texts), "no output was cut inside a character"
    assert not any(text.removesuffix("\ufffd").isascii() or "\ufffd" in text[:-1] for text in texts)


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ({"temperature": -1}, "`temperature` must be 0 or more, and below 3e38. Given: -1.0"),
        ({"temperature": 1e300}, "`temperature` must be 0 or more, and below 3e38. Given: 1e300"),
        ({"top_k": 0}, "`top_k` must be at least 1. Given: 0"),
        ({"top_p": 1.5}, "`top_p` must be above 0 and at most 1. Given: 1.5"),
        ({"typical_p": 0}, "`typical_p` must be above 0 and at most 1. Given: 0.0"),
        ({"repetition_penalty": 0}, "`repetition_penalty` must be above 0, and below 3e38. Given: 0.0"),
        ({"frequency_penalty": 2.5}, "`frequency_penalty` must be from -2 to 2. Given: 2.5"),
        ({"max_new_tokens": 0}, "`max_new_tokens` must be at least 1. Given: 0"),
        ({"top_n_tokens": 6}, "`top_n_tokens` must be from 0 to 5. Given: 6"),
        ({"stop": list("abcde")}, "`stop` must have at most 4 strings. Given: 5"),
        ({"stop": [""]}, "`stop` cannot hold an empty string"),
        ({"best_of": 0}, "`best_of` must be from 1 to 2. Given: 0"),
        ({"best_of": 2}, "`best_of` above 1 needs sampling. Set `do_sample`, and no temperature of 0"),
        ({"best_of": 2, "top_k": 5, "seed": 1}, "`best_of` above 1 cannot go with `seed`. Leave one out"),
    ],
)
def test_a_bad_parameter_is_refused_with_field_limit_and_value(server, parameters, problem):
    for path in ["/generate", "/generate_stream"]:
        response = server.client.post(path, json={"inputs": "a", "parameters": parameters})
        assert response.status_code == 422
        assert response.json() == {"error": f"Input validation error: {problem}", "error_type": "validation"}


def test_a_bad_prompt_is_refused(server):
    limit = server.client.get("/info").json()["max_input_tokens"]
    for path, body, problem in [
        ("/generate", {"inputs": ""}, "`inputs` cannot be empty"),
        ("/generate", {"inputs": " a" * (limit + 1)}, f"`inputs` must have at most {limit} tokens. Given: {limit + 1}"),
        ("/generate", {"inputs": "a", "parameters": {"truncate": 0}}, f"`truncate` must be from 1 to {limit}."),
        ("/generate_stream", {"inputs": "a", "parameters": {"decoder_input_details": True}}, "cannot be streamed"),
        ("/generate_stream", {"inputs": "a", "parameters": {"best_of": 2, "top_k": 5}}, "cannot be streamed"),
        ("/generate", {"inputs": "a", "parameters": {"best_of": 3, "top_k": 5}}, "must be from 1 to 2"),
        ("/invocations", {"text": "a"}, "`inputs` is missing"),
        ("/vertex", {"instances": []}, "`instances` must list 1 to 64"),
        ("/vertex", {"instances": [{"inputs": "a"}, {"inputs": ""}]}, "`inputs` cannot be empty"),
    ]:
        response = server.client.post(path, json=body)
        assert response.status_code == 422 and problem in response.json()["error"]


def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place(smol_folder):
    endless = {"prompt": "A secret", "ignore_eos": True, "stream": True}
    short = {"inputs": COUNTING, "parameters": {"max_new_tokens": 3}}
    flags = ["--max-concurrent-requests", 2, "--max-batch-size", 1]
    with Server(*flags, model=smol_folder, env={"COMPUTE_TYPE": "2-abacus\n"}) as server:
        running = server.stream("/v1/completions", endless)
        next(running)
        with server.client.stream("POST", "/v1/completions", json=endless) as queued:
            assert queued.status_code == 200
            refusal = server.client.post("/generate", json=short)
            assert (refusal.status_code, refusal.json()["error_type"]) == (429, "overloaded")
            assert server.client.get("/health").status_code == 200
        running.close()
        wait_until(lambda: server.log.count("the client has left") == 2, "both to be cancelled")

        # There is one slot, so this would wait for thousands of tokens if either still ran.
        response = server.client.post("/generate", json=short, timeout=20)
        assert (response.json(), response.headers["x-compute-type"]) == ({"generated_text": " 4,"}, "2-abacus")
        server.wait_for_log("Success")
        assert "secret" not in server.log
