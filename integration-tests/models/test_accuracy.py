"""Real models, over HTTP, against transformers in float32."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import load_reference
from comparing import largest_difference
from harness import Server
from tokenizers import Tokenizer

HARBOUR = (
    "The harbour opened at dawn, when boat number {0} came in with {1} crates of herring. Its skipper said that the "
    "tide had turned early, and that the wind would follow by noon. "
)
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "<|im_start|>user\nWhy is the sky blue? 하늘은 왜 파란가요? 🌤<|im_end|>\n<|im_start|>assistant\n",
    # More than one step's budget, so it is computed in chunks.
    "".join(HARBOUR.format(number, number * 37 % 101) for number in range(14)),
]


@pytest.fixture(scope="module")
def reference(smol_folder):
    return load_reference(smol_folder)


@pytest.mark.parametrize(
    ("shards", "dtype", "tolerance"),
    [*((shards, "float32", 0.002) for shards in (1, 2, 3)), (1, None, 0.05), (2, None, 0.05), (3, "bfloat16", 0.05)],
)
def test_logprobs_and_greedy_tokens(smol_folder, reference, shards, dtype, tolerance):
    flags = ("--dtype", dtype) if dtype else ()
    with Server("--num-shard", shards, *flags, model=smol_folder) as server, ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(
            pool.map(lambda text: server.generate(text, max_new_tokens=24, decoder_input_details=True), PROMPTS)
        )
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer.encode(prompt).ids
    assert len(replies[-1]["details"]["prefill"]) > 512
    print("largest difference:", max(largest_difference(reference, reply["details"], tolerance) for reply in replies))


def test_a_model_whose_attention_scores_are_huge():
    name = "EleutherAI/pythia-70m"
    with Server(model=name) as server:
        replies = [server.generate(text, max_new_tokens=24, decoder_input_details=True) for text in PROMPTS]
    reference = load_reference(name)
    print("largest difference:", max(largest_difference(reference, reply["details"], 0.1) for reply in replies))


@pytest.mark.parametrize("penalty", [None, 1.5])
def test_text_is_that_of_generate(server, smol_folder, reference, penalty):
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    ids = tokenizer.encode(PROMPTS[0]).ids
    expected = reference.generate(torch.tensor([ids]), max_new_tokens=20, repetition_penalty=penalty)[0, len(ids) :]
    reply = server.generate(PROMPTS[0], max_new_tokens=20, repetition_penalty=penalty)
    assert reply == {"generated_text": tokenizer.decode(expected.tolist())}
