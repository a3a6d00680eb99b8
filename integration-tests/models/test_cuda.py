"""`--device cuda` through the whole product."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import LLAMA, as_text, assert_matches, load_reference, random_ids, reference_logprobs, save_tiny
from families import save_case
from harness import STAND_IN_GPU, Server

STORY = "Every spring the lighthouse keeper rowed to the mainland for oil, flour and the newspapers of the winter. " * 3
REQUESTS = [
    (STORY + "This year", {"decoder_input_details": True}),
    (STORY + "One morning", {"temperature": 0.9, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.2}),
    ("The capital of France is", {"grammar": {"type": "regex", "value": " (Rome|Oslo), [0-9]{3}"}}),
    ("Once upon a time", {"watermark": True, "top_n_tokens": 2}),
]


def test_without_a_usable_gpu_the_start_is_refused(smol_folder):
    with Server("--device", "cuda", model=smol_folder, env={"CUDA_VISIBLE_DEVICES": ""}, wait=False) as server:
        assert server.wait_for_exit() != 0
    assert "--device cpu" in server.log and "Traceback" not in server.log


def test_after_a_failed_capture_the_shards_start_again_without_graphs(tmp_path):
    flags = "--device", "cuda", "--dtype", "float32", "--max-restarts", 0
    with Server(*flags, model=save_tiny(tmp_path, **LLAMA), env=STAND_IN_GPU | {"VOID_CAPTURES": "1"}) as server:
        details = server.generate(as_text(random_ids(9)), max_new_tokens=4, decoder_input_details=True)["details"]
    assert server.log.count("again without CUDA graphs") == 1 and "operation not permitted" in server.log
    tokens = details["prefill"] + details["tokens"]
    assert_matches(tmp_path, [token["id"] for token in tokens], [token["logprob"] for token in tokens[1:]])


def test_a_stream_goes_on_if_the_new_shard_has_blocks_of_another_size(tmp_path):
    """As when it chooses another attention."""
    (size := tmp_path / "size").write_text("32")
    folder, prompt = save_tiny(tmp_path / "model", **LLAMA), as_text(random_ids(40))
    flags = "--device", "cuda", "--dtype", "float32", "--cuda-graphs", 0, "--speculate", 0
    parameters = {"max_new_tokens": 200, "min_new_tokens": 200, "do_sample": True, "seed": 1}
    with Server(*flags, model=folder, env=STAND_IN_GPU | {"BLOCK_SIZE_FILE": size}) as server:
        expected = [token["id"] for token in server.generate(prompt, details=True, **parameters)["details"]["tokens"]]
        size.write_text("256")
        shard, events = server.children()["shard 0"], server.generate_stream(prompt, **parameters)
        first = next(events)
        os.kill(shard, signal.SIGKILL)
        assert [event["token"]["id"] for event in (first, *events)] == expected
        assert server.generate(prompt, max_new_tokens=1) and server.metrics()["shard_restarts"] == 1


def ask_all(server):
    def ask(request):
        return server.generate(request[0], max_new_tokens=16, details=True, **request[1])

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.mark.thorough
@pytest.mark.parametrize("shards", [1, 2])
def test_a_cpu_standing_in_for_the_gpu_gives_the_cpu_back_ends_answers(smol_folder, shards):
    flags = ["--dtype", "float32", "--max-batch-prefill-tokens", 40, "--max-batch-size", 4]
    with Server(*flags, model=smol_folder) as server:
        expected = ask_all(server)
    with Server(*flags, "--device", "cuda", "--num-shard", shards, model=smol_folder, env=STAND_IN_GPU) as server:
        replies = ask_all(server)
    assert "with sdpa attention" in server.log
    assert replies[2]["generated_text"].startswith((" Rome, ", " Oslo, "))
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply["generated_text"] == wanted["generated_text"]
        for part in ("prefill", "tokens"):
            logprobs = [[token["logprob"] for token in own["details"][part][1:]] for own in (reply, wanted)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)


@pytest.mark.thorough
def test_so_does_a_model_from_transformers_on_two_shards(tmp_path):
    save_tiny(tmp_path, "arcee", **LLAMA)
    with Server("--device", "cuda", "--dtype", "float32", "--num-shard", 2, model=tmp_path, env=STAND_IN_GPU) as server:
        details = server.generate(as_text(random_ids(40)), max_new_tokens=4, decoder_input_details=True)["details"]
    assert "split among the shards" in server.log and "with sdpa attention" in server.log
    tokens = details["prefill"] + details["tokens"]
    assert_matches(tmp_path, [token["id"] for token in tokens], [token["logprob"] for token in tokens[1:]])


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        pytest.param("gemma2", ("--device", "cuda", "--num-shard", 2), marks=pytest.mark.thorough),
        pytest.param("lfm2", ("--device", "cuda", "--num-shard", 2), marks=pytest.mark.thorough),
        ("cohere2", ()),
    ],
)
def test_the_torch_runner_keeps_windows_states_and_drafts_apart(tmp_path, case, flags):
    """Requests share a prefix, and do not all fit the cache. With three tokens to choose from, they repeat n-grams."""
    allowed, shared = [3, 4, 5], random_ids(70)
    prompts = [shared + [3 + token % 3 for token in random_ids(30 + 9 * seed, seed)] for seed in range(6)]
    sampling = {"max_tokens": 40, "allowed_token_ids": allowed, "temperature": 1, "seed": 1, "logprobs": 0}
    limits = ("--dtype", "float32", "--max-batch-prefill-tokens", 48, "--max-batch-total-tokens", 256)

    def ask(prompt):
        body = {"prompt": prompt, **sampling}
        [choice] = server.client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        return [int(word[1:]) for word in choice["text"].split()], choice["logprobs"]["token_logprobs"]

    save_case(tmp_path, case)
    with Server(*limits, *flags, model=tmp_path, env=STAND_IN_GPU if flags else {}) as server:
        answers = [ask(prompts[0]), ask(prompts[0])]
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers += pool.map(ask, prompts)
        metrics = server.metrics()
    assert metrics["spec_decode_num_draft_tokens"] > 0 and metrics["prefix_cache_hit_tokens"] > 0
    assert answers[0][0] == answers[1][0] == answers[2][0]
    for prompt, (output, logprobs) in zip(prompts[:1] * 2 + prompts, answers, strict=True):
        expected = reference_logprobs(load_reference(tmp_path), prompt + output)[len(prompt) - 1 : -1]
        assert logprobs == pytest.approx(expected[range(40), output].tolist(), abs=2e-4)
