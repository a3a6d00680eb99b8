"""`--device cuda` through the whole product."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import LLAMA, as_text, assert_matches, random_ids, save_tiny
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
    save_tiny(tmp_path, "granite", **LLAMA)
    with Server("--device", "cuda", "--dtype", "float32", "--num-shard", 2, model=tmp_path, env=STAND_IN_GPU) as server:
        details = server.generate(as_text(random_ids(40)), max_new_tokens=4, decoder_input_details=True)["details"]
    assert "split among the shards" in server.log and "with sdpa attention" in server.log
    tokens = details["prefill"] + details["tokens"]
    assert_matches(tmp_path, [token["id"] for token in tokens], [token["logprob"] for token in tokens[1:]])
