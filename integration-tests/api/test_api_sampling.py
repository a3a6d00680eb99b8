"""Settings at their extremes, and scores beside the prefix cache, through the routes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server

PROMPT = "The capital of France is"
CHAT = [{"role": "user", "content": "Name a city."}]


def assert_tiny_temperatures_are_greedy(server, prompt):
    greedy = server.generate(prompt, max_new_tokens=8)["generated_text"]
    for temperature in [1e-4, 1e-30]:
        reply = server.generate(prompt, max_new_tokens=8, temperature=temperature, seed=1, details=True, top_n_tokens=2)
        assert reply["generated_text"] == greedy
        # JSON writes what is not finite as null.
        assert all(isinstance(token["logprob"], float) for top in reply["details"]["top_tokens"] for token in top)


def test_a_tiny_temperature_is_greedy(server):
    assert_tiny_temperatures_are_greedy(server, PROMPT)


def test_a_tiny_temperature_is_greedy_in_float16(tiny):
    with Server("--dtype", "float16", model=tiny) as server:
        assert_tiny_temperatures_are_greedy(server, "w1 w2 w3")


def test_temperature_0_is_greedy_on_every_route(server):
    prompt = server.client.post("/chat_tokenize", json={"messages": CHAT}).json()["templated_text"]
    greedy = server.generate(prompt, max_new_tokens=8)["generated_text"]
    parameters = {"do_sample": True, "temperature": 0, "top_p": 0.99, "max_new_tokens": 8, "return_full_text": False}
    native, options = {"inputs": prompt, "parameters": parameters}, {"temperature": 0, "max_tokens": 8}

    def post(path, body):
        return server.client.post(path, json=body).json()

    texts = [
        post("/generate", native)["generated_text"],
        list(server.stream("/generate_stream", native))[-1]["generated_text"],
        post("/", native)[0]["generated_text"],
        post("/invocations", native)[0]["generated_text"],
        *post("/vertex", {"instances": [native, {"messages": CHAT, **options}]})["predictions"],
        post("/v1/completions", {"prompt": prompt, **options})["choices"][0]["text"],
        post("/v1/chat/completions", {"messages": CHAT, **options})["choices"][0]["message"]["content"],
    ]
    assert texts == [greedy] * 8


def test_a_top_k_beyond_the_vocabulary_is_no_limit_and_leaves_its_neighbour_alone(server):
    def ask(parameters):
        return server.generate(PROMPT, max_new_tokens=16, details=True, **parameters)

    alone = [ask({"do_sample": True, "seed": 3}), ask({})]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, [{"top_k": 1_000_000, "seed": 3}, {}])) == alone


@pytest.mark.parametrize("length", [31, 32, 33, 64])
def test_a_prompt_is_scored_in_full_also_when_it_is_in_the_cache(server, length):
    body = {"prompt": list(range(1000 + length, 1000 + 2 * length)), "max_tokens": 1, "temperature": 0}

    def scores():
        reply = server.client.post("/v1/completions", json=body | {"echo": True, "logprobs": 1}).json()
        return reply["choices"][0]["logprobs"]

    first = scores()
    assert [logprob is None for logprob in first["token_logprobs"]] == [True] + [False] * length
    assert server.client.post("/v1/completions", json=body).status_code == 200
    assert scores() == first


def test_an_adapter_is_refused_by_its_name(server):
    for path, body in [
        ("/generate", {"inputs": PROMPT, "parameters": {"adapter_id": "pirat"}}),
        ("/v1/completions", {"prompt": PROMPT, "adapter_id": "pirat"}),
        ("/v1/chat/completions", {"messages": CHAT, "adapter_id": "pirat"}),
    ]:
        response = server.client.post(path, json=body)
        assert response.is_client_error and "`adapter_id`" in response.text and "pirat" in response.text
