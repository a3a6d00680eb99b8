"""Measures what quantization costs in perplexity and KL divergence, beside llama.cpp's formats."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks import peer_files, peers
from text_gen import formats, models
from text_gen.backends.base import Batch
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.loading import Loader
from text_gen.bench.client import BenchmarkError
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import Found, find
from text_gen.checkpoint.gguf.folder import unpacked
from text_gen.checkpoint.tensors import read_tensors
from text_gen.errors import Failure
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.options import KvCacheDtype, Quantize, Rounding

EXACT = "float32"
# The weights and the arithmetic stay as in float32.
CACHES: dict[str, KvCacheDtype] = {"kv-int16": "bfloat16", "kv-int8": "int8"}
HEADING = "| | Perplexity | Change | Mean shift of a logprob | KL divergence |\n|---|--:|--:|--:|--:|"
Logprobs = NDArray[np.float32]


def load(
    model: Found, dtype: str | None = EXACT, quantize: Quantize | None = None, cache: KvCacheDtype | None = None
) -> CpuBackend:
    with TemporaryDirectory() as scratch:
        folder = unpacked(model, Path(scratch, "model")).folder
        config = Config.read(folder)
        whole = models.describe(config, Rank())
        tensors = layout.arrange(whole, read_tensors(folder)).tensors
        decoder = models.describe(config, Rank(), formats.choose_weights(config, whole, tensors, quantize))
        return CpuBackend(decoder, Loader(decoder, tensors), dtype, Rank(), None, kv_cache_dtype=cache)


def score(backend: CpuBackend, passages: list[NDArray[np.uint32]]) -> Iterator[Logprobs]:
    """For each passage, the logprobs of the whole vocabulary after every token but the last."""
    cache = backend.cache_layout
    blocks = len(cache.groups) * -(-max(map(len, passages)) // cache.block_size)
    backend.allocate([blocks] * len(cache.block_bytes))
    for tokens in passages:
        logits = backend.logits(backend.forward(Batch.of_prompt(tokens[:-1], cache.block_size, len(cache.groups))))
        logits -= logits.max(1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(1, keepdims=True))


def losses(logprobs: list[Logprobs], passages: list[NDArray[np.uint32]]) -> NDArray[np.float64]:
    chosen = [rows[np.arange(len(rows)), tokens[1:]] for rows, tokens in zip(logprobs, passages, strict=True)]
    return -np.concatenate(chosen, dtype=np.float64)


def row(name: str, logprobs: list[Logprobs], exact: list[Logprobs], passages: list[NDArray[np.uint32]]) -> str:
    own = losses(logprobs, passages)
    changes = own - losses(exact, passages)
    divergences = np.concatenate([(np.exp(p) * (p - q)).sum(1) for p, q in zip(exact, logprobs, strict=True)])
    root = len(own) ** 0.5
    cells = (
        f"{np.exp(own.mean()):.3f}",
        f"{np.expm1(changes.mean()):+.2%} ± {changes.std() / root:.2%}",
        f"{np.abs(changes).mean():.4f}",
        f"{divergences.mean():.5f} ± {divergences.std() / root:.5f}",
    )
    return f"| {name} | {' | '.join(cells)} |"


def read_passages(text: Path, model: Found) -> list[NDArray[np.uint32]]:
    tokenizer = Tokenizer.from_file(str(model.tokenizer))
    encoded = (tokenizer.encode(passage.strip()).ids for passage in text.read_text("utf-8").split("\n\n\n"))
    if not (passages := [np.array(tokens, np.uint32) for tokens in encoded if len(tokens) > 1]):
        raise BenchmarkError(f"{text} has no text")
    return passages


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add, names = parser.add_argument, [*get_args(Rounding), *CACHES, *peers.QUANTIZED]
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--formats", nargs="+", choices=names, default=names, help="to compare with float32 (default: all)")
    add("--text", type=Path, default=Path(__file__).with_name("prose.txt"), help="passages, two empty lines apart")
    add("--peers-folder", type=Path, default=Path(__file__).with_name(".peers"), help="default: benchmarks/.peers")
    options = parser.parse_args()
    model, home = find(options.model), options.peers_folder.absolute()
    passages = read_passages(options.text, model)
    files = {name: peer_files.gguf(home, model, name) for name in options.formats if name in peers.QUANTIZED}
    exact = list(score(load(model), passages))
    print(f"{options.model} on {sum(map(len, exact))} tokens, with standard errors\n")
    print(HEADING)
    print(f"| {EXACT} | {np.exp(losses(exact, passages).mean()):.3f} | | | |", flush=True)
    for name in options.formats:
        if name in CACHES:
            backend = load(model, cache=CACHES[name])
        else:
            # A file's weights run in float32, so its row shows the format alone. Ours run as they are served.
            backend = load(find(str(files[name]))) if name in files else load(model, None, name)
        print(row(name, list(score(backend, passages)), exact, passages), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, Failure, OSError) as error:
        sys.exit(f"\nerror: {error}")
