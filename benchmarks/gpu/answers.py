"""A small model through the whole server, on one shard and on two, against transformers."""

import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.gpu.checking import check
from benchmarks.gpu.models import SIZES, TINY_SIZES, Answer, random_model, require_accuracy
from benchmarks.gpu.server import Server, serve
from benchmarks.gpu.shape import Shape
from benchmarks.random_model import save_tokenizer
from text_gen import gpus

_PROMPT_LENGTHS, _NEW_TOKENS = (700, 90, 33, 9, 5, 2), 12
_SAMPLED = {"do_sample": True, "seed": 1}


def measure(folder: Path, shape: Shape, tiny: bool) -> Iterator[dict[str, object]]:
    reference, small = random_model("llama", TINY_SIZES if tiny else SIZES), folder / "small"
    reference.save_pretrained(small)
    save_tokenizer(small, reference.config.vocab_size)
    for shards in (1, 2):
        variables, name = {"NUM_SHARD": str(shards)}, f"{shards} shard{'s' * (shards > 1)} against transformers"
        if not tiny and len(gpus.query("index")) < shards:
            paths = [str(Path(__file__).with_name("sharing")), os.environ.get("PYTHONPATH", "")]
            variables["PYTHONPATH"], name = os.pathsep.join(filter(None, paths)), f"{name}, sharing one GPU"
        flags = "--max-batch-size", "8", "--max-batch-prefill-tokens", "600", "--max-batch-total-tokens", "8192"
        with serve(small, shape, *flags, variables=variables) as server:
            yield server.start_record(f"start of {name}")
            yield check(name, partial(_compare, server, reference))


def _compare(server: Server, reference: Any) -> str:
    url, draw = server.running.endpoint.url, random.Random(0)
    prompts = [draw.choices(range(reference.config.vocab_size), k=length) for length in _PROMPT_LENGTHS]

    def ask(index: int, prompt: list[int]) -> Answer:
        parameters = {"max_new_tokens": _NEW_TOKENS, "decoder_input_details": True, **(_SAMPLED if index % 2 else {})}
        body = {"inputs": " ".join(f"w{token}" for token in prompt), "parameters": parameters}
        details = (
            httpx.post(f"{url}/generate", json=body, timeout=60, trust_env=False).raise_for_status().json()["details"]
        )
        tokens = details["prefill"] + details["tokens"]
        logprobs = [token["logprob"] for token in tokens[1:]]
        return Answer([token["id"] for token in tokens], len(prompt), not index % 2, logprobs)

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(ask, range(len(prompts)), prompts))
    return require_accuracy(answers, reference, httpx.get(f"{url}/info", trust_env=False).json()["model_dtype"])
