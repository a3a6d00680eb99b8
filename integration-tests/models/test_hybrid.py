"""A model with recurrent state gives transformers' answer, and the same bits however a request comes to be computed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import as_text, edit_json, load_reference, random_ids
from comparing import largest_difference
from families import marked, save_case
from harness import FAULTY, Server

OPENING = random_ids(100)
# They part inside the first block, at the end of the second, and after the third.
PROMPTS = [as_text(OPENING[:shared] + random_ids(9, seed=shared)) for shared in (20, 64, 97, 100)]
# Output of two words repeats itself, so drafts from it are tried, and some are wrong.
SAMPLED = {"temperature": 0.5, "seed": 3, "allowed_token_ids": [5, 6], "frequency_penalty": 0.01}
REQUESTS = [(prompt, parameters) for prompt in PROMPTS for parameters in ({}, SAMPLED)]


def ask(server, request):
    prompt, parameters = request
    return server.generate(prompt, max_new_tokens=70, details=True, top_n_tokens=2, **parameters)


def ask_together(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(server, request), requests))


@pytest.fixture(scope="module", params=marked(["lfm2 biased", "qwen3_next", "nemotron_h"]))
def folder(request, tmp_path_factory):
    folder = save_case(tmp_path_factory.mktemp("hybrid"), request.param)
    edit_json(folder / "config.json", max_position_embeddings=2048)
    return folder


@pytest.fixture(scope="module", params=[1, 2], ids=["1 shard", "2 shards"])
def start(request, folder):
    def start(*flags, **env):
        # So that drafts are tried however busy the machine is.
        env |= FAULTY | {"STEADY_CLOCK": 1}
        return Server("--num-shard", request.param, "--dtype", "float32", *flags, model=folder, env=env)

    return start


@pytest.fixture(scope="module")
def alone(start):
    with start(PREFIX_CACHING="0", SPECULATE="0") as server:
        return [ask(server, request) for request in REQUESTS]


def test_in_small_chunks_it_matches_transformers(folder, start, alone):
    with start("--max-batch-prefill-tokens", 3) as server:
        details = server.generate(PROMPTS[-1], max_new_tokens=70, decoder_input_details=True)["details"]
        assert ask_together(server, REQUESTS) == alone
    assert largest_difference(load_reference(folder), details, 0.002) > 0


def test_from_snapshots_and_with_drafts(start, alone):
    with start() as server:
        assert ask_together(server, REQUESTS) == alone
        before = server.metrics()["prefix_cache_hit_tokens"]
        assert [ask(server, request) for request in REQUESTS] == alone
        after = server.metrics()
    assert after["prefix_cache_hit_tokens"] - before == 2 * (0 + 64 + 96 + 96)
    assert 0 < after["spec_decode_num_accepted_tokens"] < after["spec_decode_num_draft_tokens"]


def test_after_preemption(start, alone):
    with start("--max-batch-total-tokens", 10 * 32) as server:
        assert ask_together(server, REQUESTS * 2) == alone * 2
        assert server.metrics()["request_preemptions"] > 0


def test_after_a_crash(start):
    with start() as server:
        parameters = {"max_new_tokens": 1000, "temperature": 2.0, "seed": 1}
        stream = server.generate_stream(PROMPTS[-1], **parameters)
        events = [next(stream) for _ in range(3)]
        os.kill(server.children()["shard 0"], signal.SIGKILL)
        events += stream
        assert server.metrics()["request_replays"] == 1
        assert events == list(server.generate_stream(PROMPTS[-1], **parameters))


def test_a_model_with_no_attention_at_all(tmp_path):
    with Server("--dtype", "float32", model=save_case(tmp_path, "lfm2 no attention")) as server:
        scored = server.generate(PROMPTS[-1], max_new_tokens=70, decoder_input_details=True)["details"]
        resumed = server.generate(PROMPTS[-1], max_new_tokens=70, details=True)["details"]
        assert server.metrics()["prefix_cache_hit_tokens"] == 96
    assert resumed["tokens"] == scored["tokens"]
    assert largest_difference(load_reference(tmp_path), scored, 0.002) > 0
