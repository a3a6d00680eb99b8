"""A request's tokens and logprobs are the same to the bit, however it comes to be computed."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Server

OPENING = (
    "Every spring the lighthouse keeper rowed to the mainland for oil, flour and the newspapers of the winter. "
    "He read them in order, one each morning, so that the news was always six months old and always a surprise. "
) * 2
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "typical_p": 0.9, "seed": 7}
REQUESTS = [
    (OPENING + "This year", {}),
    (OPENING + "One morning", SAMPLED | {"repetition_penalty": 1.2, "frequency_penalty": 0.3}),
    (OPENING + "Nobody", {"decoder_input_details": True}),
]
OTHERS = [(f"{number} " + "is a number. " * number, SAMPLED | {"seed": number}) for number in range(15)]


def ask(server, request):
    prompt, parameters = request
    return server.generate(prompt, max_new_tokens=40, details=True, top_n_tokens=2, **parameters)


def ask_together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(server, request), requests))


@pytest.fixture(scope="module", params=[1, 2], ids=["1 shard", "2 shards"])
def start(request, smol_folder):
    def start(*flags, **env):
        return Server("--num-shard", request.param, *flags, model=smol_folder, env=env)

    return start


@pytest.fixture(scope="module")
def alone(start):
    with start(PREFIX_CACHING="0") as server:
        replies = [ask(server, request) for request in REQUESTS]
        assert server.metrics()["prefix_cache_hit_tokens"] == server.metrics()["request_preemptions"] == 0
    assert all(reply["details"]["generated_tokens"] > 20 for reply in replies)
    return replies


def test_among_others_and_then_from_the_prefix_cache(start, alone):
    with start() as server:
        assert ask_together(server, OTHERS[:7] + REQUESTS + OTHERS[7:])[7:10] == alone
        assert ask_together(server, REQUESTS) == alone
        assert server.metrics()["prefix_cache_hit_tokens"] >= 3 * 64


def test_in_small_chunks(start, alone):
    with start("--max-batch-prefill-tokens", 7, PREFIX_CACHING="0") as server:
        assert ask_together(server, REQUESTS) == alone


def test_after_preemption(start, alone):
    # Each request starts in three blocks and grows into a fifth, so two fit at first and then do not.
    with start("--max-batch-total-tokens", 8 * 32, PREFIX_CACHING="0") as server:
        assert ask_together(server, REQUESTS * 2) == alone * 2
        assert server.metrics()["request_preemptions"] >= 2
