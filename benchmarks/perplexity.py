"""Measures what quantization costs in perplexity, through a running server, beside llama.cpp's formats."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import gguf
import httpx
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from benchmarks.contender import start, text_gen
from text_gen import models
from text_gen.bench.client import BenchmarkError, Endpoint
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import find
from text_gen.checkpoint.tensors import read_tensors
from text_gen.errors import Failure
from text_gen.layers import layout
from text_gen.layers.forms import GROUP, Integers
from text_gen.layers.quantization import rounded, with_weights
from text_gen.layers.split import Rank
from text_gen.layers.weights import linears
from text_gen.options import Quantize

EXACT = "float32"
# Each with the format of ours that has as many bits, matrix by matrix.
REFERENCES: dict[str, Quantize] = {"Q8_0": "int8", "Q4_0": "int4"}
_TYPES = {8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}


def score(endpoint: Endpoint, passage: str) -> list[float]:
    """The logprob of every token but the first."""
    body = {"inputs": passage, "parameters": {"max_new_tokens": 1, "details": True, "decoder_input_details": True}}
    response = httpx.post(f"{endpoint.url}/generate", json=body, timeout=1800, trust_env=False)
    if response.status_code != 200:
        raise BenchmarkError(f"the server answered {response.status_code}: {response.text}")
    return [token["logprob"] for token in response.json()["details"]["prefill"][1:]]


@contextmanager
def rounded_by_gguf(folder: Path, quantize: Quantize) -> Iterator[Path]:
    """A float32 copy of the model whose weights have been through llama.cpp's format and back.

    That flatters llama.cpp a little, since it also rounds activations to 8 bits.
    """
    model = models.describe(Config.read(folder), Rank())
    stored = layout.arrange(model, read_tensors(folder)).tensors
    tensors = {name: stored[name].read().astype(EXACT) for name in model.tensors()}
    for linear in linears(with_weights(model, rounded(model, quantize))):
        if not isinstance(form := linear.weight.form, Integers):
            continue
        if linear.inputs % GROUP:
            raise BenchmarkError(f"llama.cpp's formats cannot hold {linear.name}, whose rows are {linear.inputs} long")
        weight = tensors[f"{linear.name}.weight"]
        rows = weight.T if linear.transposed else weight
        rows[:] = gguf.dequantize(gguf.quantize(np.ascontiguousarray(rows), _TYPES[form.bits]), _TYPES[form.bits])
    with tempfile.TemporaryDirectory(prefix="text-gen-perplexity-") as copy:
        for name in files.small_files(files.list_folder(folder)):
            if not name.endswith(".index.json"):
                shutil.copyfile(folder / name, Path(copy, Path(name).name))
        save_file(tensors, Path(copy, "model.safetensors"))
        del tensors
        yield Path(copy)


def measure(folder: Path, name: str, passages: list[str]) -> NDArray[np.float64]:
    if name in REFERENCES:
        with rounded_by_gguf(folder, REFERENCES[name]) as copy:
            return measure(copy, EXACT, passages)
    flags = ["--dtype", EXACT] if name == EXACT else ["--quantize", name]
    with start(text_gen(name, str(folder), flags), str(folder)) as server:
        return np.concatenate([score(server.endpoint, passage) for passage in passages])


def row(name: str, logprobs: NDArray[np.float64], exact: NDArray[np.float64]) -> str:
    losses = exact - logprobs
    change = f"{np.expm1(losses.mean()):+.2%} ± {losses.std() / len(losses) ** 0.5:.2%}"
    return f"| {name} | {np.exp(-logprobs.mean()):.3f} | {change} | {np.abs(losses).mean():.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add, names = parser.add_argument, [*get_args(Quantize), *REFERENCES]
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--formats", nargs="+", choices=names, default=names, help="to compare with float32 (default: all)")
    add("--text", type=Path, default=Path(__file__).with_name("prose.txt"), help="passages, two empty lines apart")
    options = parser.parse_args()
    passages = [passage.strip() for passage in options.text.read_text("utf-8").split("\n\n\n") if passage.strip()]
    if not passages:
        parser.error(f"{options.text} has no text")
    folder = find(options.model).folder
    exact = measure(folder, EXACT, passages)
    print(f"{options.model} on {len(exact)} tokens\n")
    print("| | Perplexity | Change, with its standard error | Mean shift of a logprob |\n|---|--:|--:|--:|")
    print(f"| {EXACT} | {np.exp(-exact.mean()):.3f} | | |", flush=True)
    for name in options.formats:
        print(row(name, measure(folder, name, passages), exact), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, Failure, OSError) as error:
        sys.exit(f"\nerror: {error}")
