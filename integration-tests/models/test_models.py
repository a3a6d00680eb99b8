"""Models other than the default one, over HTTP, against transformers."""

import copy
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from checkpoints import LLAMA, VOCABULARY, as_text, edit_json, load_reference, random_ids, save_tiny
from comparing import largest_difference
from families import FAMILIES, WRAPPERS, marked, save_case
from harness import STAND_IN_GPU, Server
from packing import save_packed, scheme

PROMPTS = [as_text(random_ids(length, seed=length)) for length in (3, 70, 45)]


def ask_together(server, prompts, **parameters):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return [reply["details"] for reply in pool.map(lambda text: server.generate(text, **parameters), prompts)]


def check_tiny(folder, shards, served=None, tolerance=0.002):
    with Server("--num-shard", shards, "--dtype", "float32", model=served or folder) as server:
        replies = ask_together(server, PROMPTS, max_new_tokens=8, decoder_input_details=True)
    reference = load_reference(folder)
    assert max(largest_difference(reference, details, tolerance) for details in replies) > 0


@pytest.mark.parametrize("shards", marked([1, 2], quick=[2]))
@pytest.mark.parametrize("family", marked([*FAMILIES, *WRAPPERS]))
def test_native_family(tmp_path, family, shards):
    check_tiny(save_case(tmp_path, family), shards)


def test_experts_on_four_shards(tmp_path):
    check_tiny(save_case(tmp_path, "mixtral"), 4)


@pytest.mark.thorough
def test_a_real_model_in_w4a16_is_found_from_its_files(tmp_path, smol_folder):
    packed, widened = save_packed(smol_folder, tmp_path / "packed", tmp_path / "widened", [scheme(4, 64)])
    reference = load_reference(widened)
    for shards in (1, 2):
        with Server("--num-shard", shards, model=packed) as server:
            assert server.client.get("/info").json()["model_dtype"] == "int4"
            prompts = ["The capital of France is", "def fibonacci(n):\n    " * 12]
            replies = ask_together(server, prompts, max_new_tokens=8, decoder_input_details=True)
        assert max(largest_difference(reference, details, 0.02) for details in replies) > 0


def test_through_transformers_on_two_shards(tmp_path):
    check_tiny(save_case(tmp_path, "starcoder2"), 2)


def test_through_transformers_own_cache_from_files_in_utf_16(tmp_path):
    original = save_case(tmp_path / "original", "mamba")
    served = shutil.copytree(original, tmp_path / "served")
    for path in served.glob("*.json"):
        path.write_text(path.read_text(), "utf-16")
    check_tiny(original, 1, served, tolerance=2e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["mpt", "mamba"])
def test_a_model_on_its_own_cache_takes_a_prompt_longer_than_a_step(tmp_path, case):
    # MPT takes it in chunks, and Mamba whole.
    edit_json(save_case(tmp_path, case) / "config.json", max_seq_len=4200)
    with Server(model=tmp_path) as server:
        assert server.client.get("/info").json()["max_input_tokens"] == 4199
        [details] = ask_together(server, [as_text(random_ids(4150))], max_new_tokens=2, decoder_input_details=True)
    assert largest_difference(load_reference(tmp_path), details, 0.002) > 0


def test_experts_stored_as_one_tensor(tmp_path):
    model = load_reference(save_case(tmp_path, "mixtral"))
    model.save_pretrained(tmp_path, save_original_format=False)
    check_tiny(tmp_path, 1)


@pytest.mark.parametrize("shards", [1, 2])
def test_distilgpt2(shards):
    name, last = "distilbert/distilgpt2", 50256
    prompts = ["The capital of France is", "<|endoftext|>Once upon a time"]
    with Server("--num-shard", shards, "--dtype", "float32", model=name) as server:
        replies = ask_together(server, prompts, max_new_tokens=20, decoder_input_details=True)
        body = {"prompt": [last], "max_tokens": 5, "temperature": 0, "logit_bias": {str(last): 100}}
        forced = server.client.post("/v1/completions", json=body).json()
    assert replies[1]["prefill"][0]["id"] == last
    assert (forced["choices"][0]["finish_reason"], forced["usage"]["completion_tokens"]) == ("stop", 1)
    reference = load_reference(name)
    for details in replies:
        largest_difference(reference, details, 0.002)


@pytest.mark.thorough
def test_flan_t5():
    name, prompts = "google/flan-t5-small", ["translate English to German: The house is wonderful.", "Is ice cold?"]
    with Server("--num-shard", 2, model=name) as server, ThreadPoolExecutor(2) as pool:
        parameters = {"max_new_tokens": 20, "decoder_input_details": True, "repetition_penalty": 1.3}
        replies = list(pool.map(lambda text: server.generate(text, **parameters), prompts))
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = tokenizer(prompt).input_ids
        assert [(token["id"], token["logprob"]) for token in reply["details"]["prefill"]] == [(id, None) for id in ids]
        expected = generate(reference, ids, 20, repetition_penalty=1.3)
        assert_tokens(reply["details"], expected)
        assert reply["generated_text"] == tokenizer.decode([id for id, _ in expected], skip_special_tokens=True)


def generate(reference, ids, count, **options):
    """Greedy ids with their logprobs, from `generate` itself."""
    options |= {"max_new_tokens": count, "output_scores": True, "return_dict_in_generate": True}
    logprobs = torch.cat(reference.generate(torch.tensor([ids]), **options).scores).log_softmax(-1)
    return list(zip(logprobs.argmax(-1).tolist(), logprobs.amax(-1).tolist(), strict=True))


def assert_tokens(details, expected):
    assert [(token["id"], token["logprob"]) for token in details["tokens"]] == [
        (id, pytest.approx(logprob, abs=0.002)) for id, logprob in expected
    ]


LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1, 1.1, 1.2, 1.3, 2], "long_factor": [2, 3, 4, 5, 6, 8]}
BY_LENGTH = {
    "llama": {"max_position_embeddings": 80, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "phi3": {"original_max_position_embeddings": 80, "rope_parameters": LONGROPE},
}


@pytest.mark.parametrize("family", BY_LENGTH)
def test_rope_that_depends_on_length(tmp_path, family):
    save_tiny(tmp_path, family, **copy.deepcopy(LLAMA | BY_LENGTH[family]))
    # They share their first blocks, and end under, cross, start at and start over the threshold of 80.
    prompts = [random_ids(120)[:length] for length in (35, 70, 80, 81, 100, 120)]
    # A model of its own for each, since transformers keeps the scale of the last request.
    expected = [generate(load_reference(tmp_path), ids, 40) for ids in prompts]
    texts = [as_text(ids) for ids in prompts]

    def start(*flags):
        return Server("--dtype", "float32", *flags, model=tmp_path)

    with start() as server:
        alone = [server.generate(text, max_new_tokens=40, details=True)["details"] for text in texts]
        assert ask_together(server, texts, max_new_tokens=40, details=True) == alone
        assert server.metrics()["prefix_cache_hit_tokens"] > 0
    for details, tokens in zip(alone, expected, strict=True):
        assert_tokens(details, tokens)
    with start("--max-batch-prefill-tokens", 13, "--max-batch-total-tokens", 7 * 32) as server:
        assert ask_together(server, texts * 4, max_new_tokens=40, details=True) == alone * 4
        assert server.metrics()["request_preemptions"] > 0


def test_padding_of_the_vocabulary_is_never_sampled(tmp_path):
    with Server(model=save_tiny(tmp_path, vocab_size=2 * VOCABULARY)) as server:
        tokens = server.generate("w1 w2", max_new_tokens=200, temperature=5, seed=1, details=True)["details"]["tokens"]
    assert len(tokens) == 200
    assert VOCABULARY / 2 < max(token["id"] for token in tokens) < VOCABULARY


def test_any_end_of_sequence_id_ends_the_output(smol_folder, tmp_path):
    for file in smol_folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 30]}')
    with Server(model=tmp_path) as server:
        details = server.generate("The capital of France is", max_new_tokens=20, details=True)["details"]
    assert [token["text"] for token in details["tokens"]] == [" Paris", "."]
    assert details["finish_reason"] == "eos_token"


@pytest.fixture
def overflowing(tmp_path):
    reference = load_reference(save_tiny(tmp_path))
    with torch.no_grad():
        reference.model.embed_tokens.weight[7, 0] = 1e4
        # Only token 7 reaches this weight with a large input, and its values then pass 65504.
        reference.model.embed_tokens.weight[torch.arange(VOCABULARY) != 7, 0] = 0
        reference.model.layers[0].self_attn.v_proj.weight[:, 0] = 5e4
    reference.save_pretrained(tmp_path)
    return tmp_path


def test_an_overflow_of_float16_is_an_error_and_not_junk(overflowing):
    with Server("--device", "cuda", "--dtype", "float16", model=overflowing, env=STAND_IN_GPU) as server:
        failed = server.client.post("/generate", json={"inputs": "w1 w7", "parameters": {"max_new_tokens": 1}})
        assert server.generate("w1", max_new_tokens=1)["generated_text"]
    assert failed.status_code == 424
    assert re.search("non-finite.*--dtype", failed.json()["error"])
    # A CPU keeps only weights in float16, and its cache has a scale for each token.
    with Server("--dtype", "float16", model=overflowing) as server:
        assert server.generate("w1 w7", max_new_tokens=1)["generated_text"]


def test_an_overflow_spoils_no_prefix_for_later_requests(overflowing):
    # Attention in torch lets it reach the earlier tokens of its chunk, which is cached before the request fails.
    flags = ["--device", "cuda", "--dtype", "float16", "--max-batch-prefill-tokens", 64]
    with Server(*flags, model=overflowing, env=STAND_IN_GPU) as server:
        body = {"inputs": "w1 " * 40 + "w7 " + "w1 " * 40, "parameters": {"max_new_tokens": 1}}
        assert server.client.post("/generate", json=body).status_code == 424
        assert server.generate("w1 " * 40, max_new_tokens=1)["generated_text"]


def test_alibi_lets_the_context_grow_on_request(tmp_path):
    edit_json(save_case(tmp_path, "bloom") / "config.json", seq_length=32)
    with Server("--max-total-tokens", 100, "--dtype", "float32", model=tmp_path) as server:
        details = server.generate(PROMPTS[1], max_new_tokens=8, decoder_input_details=True)["details"]
    largest_difference(load_reference(tmp_path), details, 0.002)
