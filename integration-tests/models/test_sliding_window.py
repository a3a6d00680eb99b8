"""Layers with a sliding window hold only their window, so a request can be longer than the cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import as_text, edit_json, load_reference, random_ids
from comparing import largest_difference
from families import save_case
from harness import FAULTY, Server

CACHE = 1024
EXACT_AND_SMALL = ("--dtype", "float32", "--max-batch-total-tokens", CACHE)
# Its first two tokens let a test kill the shard that computes it.
LONG = [14, 14, *random_ids(4 * CACHE - 2)]


def save(folder, family, window):
    save_case(folder, family)
    edit_json(folder / "config.json", sliding_window=window, max_position_embeddings=8192)
    return folder


def ask(server, ids, **parameters):
    return server.generate(as_text(ids), max_new_tokens=70, details=True, **parameters)["details"]


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mistral"), "mistral", 256)


@pytest.fixture(scope="module")
def reference(mistral):
    return load_reference(mistral)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_prompt_four_times_the_cache(mistral, reference, shards):
    with Server(*EXACT_AND_SMALL, "--num-shard", shards, model=mistral) as server:
        info = server.client.get("/info").json()
        assert (info["max_batch_total_tokens"], info["max_total_tokens"]) == (CACHE, 8192)
        assert f"{CACHE} tokens; a request may be longer" in server.log

        def with_hit(ids):
            before = server.metrics()["prefix_cache_hit_tokens"]
            return ask(server, ids)["tokens"], server.metrics()["prefix_cache_hit_tokens"] - before

        scored = ask(server, LONG, decoder_input_details=True)
        # The cache now has only the prompt's end, which is all that a hit there needs.
        assert with_hit(LONG) == (scored["tokens"], len(LONG) - 32)
        fork = LONG[:3900] + random_ids(50, seed=1)
        forked, hit = with_hit(fork)
        assert hit == 3900 // 32 * 32
        assert with_hit(LONG[:2000])[1] == 0
        # A prompt that is scored takes no hit.
        assert forked == ask(server, fork, decoder_input_details=True)["tokens"]
    assert largest_difference(reference, scored, 0.002) > 0


@pytest.mark.parametrize("position", [2 * CACHE, len(LONG) + 20], ids=["in the prompt", "in the output"])
def test_a_shard_is_killed_long_after_the_cache_has_turned_over(mistral, reference, tmp_path, position):
    (tmp_path / "kill").touch()
    env = {**FAULTY, "KILLS": tmp_path, "KILL_FROM": position}
    with Server(*EXACT_AND_SMALL, model=mistral, env=env) as server:
        replayed = ask(server, LONG, decoder_input_details=True)
        assert server.metrics()["request_replays"] == 1
        assert replayed == ask(server, LONG, decoder_input_details=True)
    assert largest_difference(reference, replayed, 0.002) > 0


def test_full_and_window_layers_under_preemption(tmp_path):
    folder = save(tmp_path, "gemma2", 40)
    prompts = [random_ids(400)[:shared] + random_ids(20, seed=shared) for shared in (10, 40, 64, 70, 100, 300)]
    with Server(model=folder, env={"PREFIX_CACHING": 0, "SPECULATE": 0}) as server:
        alone = [ask(server, ids, decoder_input_details=True) for ids in prompts]
    with Server("--max-batch-total-tokens", 8 * 32, model=folder) as server, ThreadPoolExecutor(18) as pool:
        # The two groups share 16 blocks, of which the window needs 3.
        assert server.client.get("/info").json()["max_total_tokens"] == 13 * 32
        together = list(pool.map(lambda ids: ask(server, ids)["tokens"], prompts * 3))
        metrics = server.metrics()
    assert together == [details["tokens"] for details in alone] * 3
    assert metrics["request_preemptions"] > 0 and metrics["prefix_cache_hit_tokens"] > 0
    reference = load_reference(folder)
    assert max(largest_difference(reference, details, 0.002) for details in alone) > 0
