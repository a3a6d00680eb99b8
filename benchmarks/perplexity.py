"""Measures what quantization costs in perplexity and KL divergence, beside llama.cpp's formats."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import get_args

import gguf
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
from text_gen.checkpoint.tensors import Tensor, read_tensors
from text_gen.errors import Failure
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.options import KvCacheDtype, Quantize, Rounding

EXACT = "float32"
# The weights and the arithmetic stay as in float32.
CACHES: dict[str, KvCacheDtype] = {"kv-int16": "bfloat16", "kv-int8": "int8"}
GGUF_TYPES = [kind for kinds in peers.GGUF_TYPES.values() for kind in kinds]
Logprobs = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Dequantized:
    """A matrix of a GGUF file, as the source of a `Tensor`."""

    stored: gguf.ReaderTensor
    # The file interleaves the two halves of each of this many heads.
    rotated_heads: int | None

    def __getitem__(self, part: tuple[slice, ...]) -> NDArray[np.float16]:
        return _values(self)[part]


@lru_cache(1)
def _values(matrix: Dequantized) -> NDArray[np.float16]:
    """In float16, which halves the memory and adds under 1% to the squared error of Q8_0."""
    values = gguf.dequantize(matrix.stored.data, matrix.stored.tensor_type).astype(np.float16)
    if heads := matrix.rotated_heads:
        return values.reshape(heads, -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    return values


def from_gguf(file: Path, config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The checkpoint's tensors, with the file's matrices in place of its own."""
    reader = gguf.GGUFReader(file)
    if (architecture := reader.fields["general.architecture"].contents()) != "llama":
        raise BenchmarkError(f"{file} has the architecture {architecture}, and only llama is read")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.count("num_hidden_layers"))
    stored = {tensor.name: tensor for tensor in reader.tensors}
    queries = config.count("num_attention_heads")
    heads = {"q_proj": queries, "k_proj": config.fields.get("num_key_value_heads", queries)}

    def replaced(name: str) -> Tensor:
        if (own := names.get_name(name, [".weight"])) not in stored:
            raise BenchmarkError(f"{file} has no tensor for {name}")
        return Tensor("float16", tensors[name].shape, Dequantized(stored[own], heads.get(name.split(".")[-2])))

    return {name: replaced(name) if len(tensor.shape) == 2 else tensor for name, tensor in tensors.items()}


def load(
    model: Found, quantize: Quantize | None = None, file: Path | None = None, cache: KvCacheDtype | None = None
) -> CpuBackend:
    """Our formats run as they are served by default. A GGUF file's weights run in float32.

    That flatters llama.cpp a little, since it too rounds activations to 8 bits.
    """
    config = Config.read(model.folder)
    whole = models.describe(config, Rank())
    stored = layout.arrange(whole, read_tensors(model.folder)).tensors
    tensors = {name: stored[name] for name in whole.tensors()}
    decoder = models.describe(config, Rank(), formats.choose_weights(config, whole, tensors, quantize))
    loader = Loader(decoder, from_gguf(file, config, tensors) if file else tensors)
    return CpuBackend(decoder, loader, None if quantize else EXACT, Rank(), None, kv_cache_dtype=cache)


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
    add, names = parser.add_argument, [*get_args(Rounding), *CACHES, *GGUF_TYPES]
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--formats", nargs="+", choices=names, default=names, help="to compare with float32 (default: all)")
    add("--text", type=Path, default=Path(__file__).with_name("prose.txt"), help="passages, two empty lines apart")
    add("--peers-folder", type=Path, default=Path(__file__).with_name(".peers"), help="default: benchmarks/.peers")
    options = parser.parse_args()
    model, home = find(options.model), options.peers_folder.absolute()
    passages = read_passages(options.text, model)
    files = {name: peer_files.gguf(home, model, name) for name in options.formats if name in GGUF_TYPES}
    exact = list(score(load(model), passages))
    print(f"{options.model} on {sum(map(len, exact))} tokens, with standard errors\n")
    print("| | Perplexity | Change | Mean shift of a logprob | KL divergence |\n|---|--:|--:|--:|--:|")
    print(f"| {EXACT} | {np.exp(losses(exact, passages).mean()):.3f} | | | |", flush=True)
    for name in options.formats:
        quantize = name if name in get_args(Rounding) else None
        scored = score(load(model, quantize, files.get(name), CACHES.get(name)), passages)
        print(row(name, list(scored), exact, passages), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, Failure, OSError) as error:
        sys.exit(f"\nerror: {error}")
