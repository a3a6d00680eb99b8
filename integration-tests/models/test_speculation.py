"""With speculation on or off, the real model gives the same tokens and logprobs, to the bit."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import FAULTY, Server

# The model copies this with small changes, so some drafts are right and some are wrong.
CODE = """# Old version
def total(orders, rate):
    amount = 0
    for order in orders:
        amount += order.count * order.price * rate
    return round(amount, 2)

# New version, in which `orders` is renamed to `sales`
def total(sales,"""
RECORDS = """{"city": "Oslo", "country": "Norway", "size": 7}
{"city": "Bergen", "country": "Norway", "size": 3}
"""
RECORD = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Bodo"]}, "country": {"const": "Norway"}, "size": {"enum": [1, 2]}},
    "required": ["city", "country", "size"],
    "additionalProperties": False,
}
TOOL_CHAT = {
    "messages": [{"role": "user", "content": f"Save a record like these:\n{RECORDS}"}],
    "tools": [{"type": "function", "function": {"name": "save", "parameters": RECORD}}],
    "tool_choice": "save",
}
SAMPLED = {"temperature": 0.7, "top_p": 0.95, "seed": 1}


def generate(inputs=CODE, **parameters):
    parameters = {"max_new_tokens": 40, "details": True, "top_n_tokens": 2} | parameters
    return "/generate_stream", {"inputs": inputs, "parameters": parameters}


def completion(**fields):
    return "/v1/completions", {"prompt": CODE, "max_tokens": 40, "logprobs": 2, "temperature": 0} | fields


CASES = {
    "greedy": generate(),
    "sampled": generate(**SAMPLED),
    "penalties": generate(repetition_penalty=1.05, frequency_penalty=0.2, presence_penalty=0.1, **SAMPLED),
    "bad words": generate(bad_words=["round(amount", ".price"]),
    "watermark": generate(watermark=True, **SAMPLED),
    "regex": generate(grammar={"type": "regex", "value": "[^*]*"}),
    "schema": generate(RECORDS, grammar={"type": "json", "value": RECORD}, **SAMPLED),
    "tool call": ("/v1/chat/completions", TOOL_CHAT | {"max_tokens": 60, "logprobs": True, "temperature": 0}),
    "stop string": completion(stop="nd(am"),
    "least tokens": completion(stop="amount", min_tokens=30),
    "choices": completion(n=3, **SAMPLED),
}


def answer(server, case):
    """All of a reply but its ids, its time and what the prefix cache had."""
    path, body = CASES[case]
    if path == "/generate_stream":
        events = list(server.stream(path, body))
        assert events[-1]["details"]["generated_tokens"] == len(events)
        return events
    reply = server.client.post(path, json=body).raise_for_status().json()
    for call in reply["choices"][0].get("message", {}).get("tool_calls", []):
        del call["id"]
    del reply["usage"]["prompt_tokens_details"]
    return reply["choices"], reply["usage"]


def answers_without_speculation(folder, cases, *flags):
    with Server(*flags, model=folder, env={"SPECULATE": 0}) as server, ThreadPoolExecutor(len(cases)) as threads:
        answers = dict(zip(cases, threads.map(lambda case: answer(server, case), cases), strict=True))
        assert server.metrics()["spec_decode_num_draft_tokens"] == server.client.get("/info").json()["speculate"] == 0
        return answers


def speculating_server(folder, *flags, **env):
    return Server(*flags, model=folder, env=FAULTY | {"STEADY_CLOCK": 1} | env)


@contextlib.contextmanager
def accepts_and_rejects_drafts(server):
    """Yields what the metrics have grown by, once it has ended."""
    before, grown = server.metrics(), {}
    yield grown
    grown |= {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert 0 < grown["spec_decode_num_accepted_tokens"] < grown["spec_decode_num_draft_tokens"]


@pytest.fixture(scope="module")
def expected(smol_folder):
    return answers_without_speculation(smol_folder, CASES)


@pytest.fixture(scope="module")
def speculating(smol_folder, expected):
    with speculating_server(smol_folder) as server:
        yield server


@pytest.mark.parametrize("case", CASES)
def test_speculation_changes_no_bit(speculating, expected, case):
    with accepts_and_rejects_drafts(speculating):
        assert answer(speculating, case) == expected[case]


def test_nor_does_it_when_all_run_at_once(speculating, expected):
    with accepts_and_rejects_drafts(speculating), ThreadPoolExecutor(len(CASES)) as threads:
        assert list(threads.map(lambda case: answer(speculating, case), CASES)) == list(expected.values())


def test_the_metrics_count_each_token_and_no_drafts_as_prefill(speculating):
    with accepts_and_rejects_drafts(speculating) as grown:
        answer(speculating, "greedy")
    assert grown["request_generated_tokens_sum"] == grown["request_inter_token_duration_count"] + 1 == 40
    assert grown['request_inter_token_duration_bucket{le="0.00015"}'] < grown["spec_decode_num_accepted_tokens"]
    assert grown['batch_inference_count{method="prefill"}'] == 1
    assert grown['batch_inference_count{method="decode"}'] == 39 - grown["spec_decode_num_accepted_tokens"]


def test_a_rejected_draft_that_is_too_much_for_the_grammar_engine_fails_nothing(speculating):
    text = " the cat and dog is on red sun but we all go home now"
    *words, seven = (token["id"] for token in speculating.client.post("/tokenize", json={"inputs": text + "7"}).json())
    grammar = {"type": "regex", "value": text + "(7(.{0,20}[a-m]){30}|!{9})"}

    def complete(bias_of_seven):
        biases = dict.fromkeys(words, 50) | {seven: bias_of_seven}
        path, body = completion(prompt=f"x{text}7 x:", logit_bias=biases, response_format=grammar)
        return speculating.client.post(path, json=body)

    assert "too large for the grammar engine" in complete(100).text
    with accepts_and_rejects_drafts(speculating):
        assert complete(-100).raise_for_status().json()["choices"][0]["text"] == text + "!" * 9


def test_a_shard_that_is_killed_among_drafts_changes_no_bit(smol_folder, expected, tmp_path):
    with speculating_server(smol_folder, "--speculate", 3, KILLS=tmp_path) as server:
        for case in ("regex", "penalties"):
            (tmp_path / "kill").touch()
            with accepts_and_rejects_drafts(server):
                assert answer(server, case) == expected[case]
        assert server.metrics()["request_replays"] == 2


def test_speculation_changes_no_bit_on_two_shards(smol_folder):
    cases = ["penalties", "schema"]
    expected = answers_without_speculation(smol_folder, cases, "--num-shard", 2)
    with speculating_server(smol_folder, "--num-shard", 2) as server:
        for case in cases:
            with accepts_and_rejects_drafts(server):
                assert answer(server, case) == expected[case]
