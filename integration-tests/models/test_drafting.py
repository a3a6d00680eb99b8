"""A draft model, through the whole product. The model is its own draft here, which is rounded to 8 bits."""

import pytest
from checkpoints import as_text, random_ids, save_tiny
from harness import FAULTY, Server

PROMPT = as_text(random_ids(70))
CASES = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2},
    {"bad_words": ["w5"], "frequency_penalty": 0.5, "watermark": True},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def answer(server, case):
    return list(server.generate_stream(PROMPT, max_new_tokens=60, details=True, top_n_tokens=2, **case))


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_draft_model_changes_no_bit_also_after_a_prefix_hit_and_a_crash(folder, tmp_path, shards):
    flags = "--draft-model", folder, "--num-shard", shards
    with Server(*flags, "--speculate", 0, model=folder) as server:
        expected = [answer(server, case) for case in CASES]
        assert server.client.get("/info").json()["draft_source"] is None
        assert "Ignoring --draft-model" in server.log
    with Server(*flags, model=folder, env=FAULTY | {"STEADY_CLOCK": 1, "KILLS": tmp_path}) as server:
        assert server.client.get("/info").json()["draft_source"] == "draft_model"
        assert [answer(server, case) for case in CASES] == expected
        metrics = server.metrics()
        assert metrics["spec_decode_num_proposed_tokens"] >= metrics["spec_decode_num_accepted_tokens"] > 90
        assert metrics["prefix_cache_hit_tokens"] > 0
        (tmp_path / "kill").touch()
        assert answer(server, CASES[1]) == expected[1]
        assert server.metrics()["request_replays"] == 1


def test_an_8_bit_cache_is_shared_with_a_draft_model_and_changes_no_bit_after_a_prefix_hit(folder):
    env = FAULTY | {"STEADY_CLOCK": 1, "KV_CACHE_DTYPE": "fp8_e4m3fn"}
    with Server("--draft-model", folder, "--num-shard", 2, model=folder, env=env) as server:
        first, again = answer(server, {}), answer(server, {})
        metrics = server.metrics()
    assert metrics["spec_decode_num_accepted_tokens"] > 0 and metrics["prefix_cache_hit_tokens"] > 0
    assert "--kv-cache-dtype fp8_e4m3fn is served as int8" in server.log and "tokens in 8 bits" in server.log
    with Server("--kv-cache-dtype", "int8", "--speculate", 0, "--num-shard", 2, model=folder) as server:
        assert first == again == answer(server, {})


def test_a_draft_model_that_is_not_there_is_named_before_any_shard_starts(folder, tmp_path):
    with Server("--draft-model", tmp_path / "absent", model=folder, wait=False) as server:
        assert server.wait_for_exit() != 0
        assert "--draft-model: Cannot open the folder" in server.log and "Loading weights" not in server.log
