"""Measures how far text-gen's and llama.cpp's default arithmetic are from float32, on the same GGUF file."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from numpy.typing import NDArray

from benchmarks import peer_files
from benchmarks.perplexity import EXACT, HEADING, Logprobs, load, losses, row, score
from text_gen.bench.client import BenchmarkError
from text_gen.checkpoint.find import find
from text_gen.errors import Failure
from text_gen.host import available_cpus

# llama-perplexity cuts the text into passages of this many tokens, and scores the second half of each.
_PASSAGE = 512
_FIRST_SCORED = _PASSAGE // 2
# It saves no logprob further than this below the best, so the others are cut off there too.
_RANGE = 16


def llama_cpp(program: Path, file: Path, text: Path) -> tuple[list[NDArray[np.uint32]], list[Logprobs]]:
    """The passages as it tokenized them, and its logprobs."""
    with NamedTemporaryFile() as saved:
        command: list[str | Path] = [program, "--model", file, "--file", text, "--save-all-logits", saved.name]
        command += ["--ctx-size", str(_PASSAGE), "--threads", str(available_cpus()), "-fa", "on"]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise BenchmarkError(f"llama-perplexity failed:\n{result.stderr[-2000:]}")
        vocabulary, count = np.fromfile(saved.name, np.int32, 2, offset=12)
        tokens = np.fromfile(saved.name, np.uint32, count * _PASSAGE, offset=20)
        layout = np.dtype([("step", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
        rows = np.fromfile(saved.name, layout, offset=20 + tokens.nbytes)
    logprobs = rows["steps"][:, :vocabulary] * rows["step"][:, None] + rows["lowest"][:, None]
    return np.split(tokens, count), np.split(logprobs, count)


def text_gen(file: Path, dtype: str | None, passages: list[NDArray[np.uint32]]) -> list[Logprobs]:
    scored = (logprobs[_FIRST_SCORED:] for logprobs in score(load(find(str(file)), dtype), passages))
    return [np.maximum(logprobs, logprobs.max(1, keepdims=True) - _RANGE) for logprobs in scored]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_accuracy", description=__doc__)
    add = parser.add_argument
    add("file", type=Path)
    add("--text", type=Path, default=Path(__file__).with_name("prose.txt"), help="at least 1,024 tokens")
    add("--peers-folder", type=Path, default=Path(__file__).with_name(".peers"), help="default: benchmarks/.peers")
    options = parser.parse_args()
    program = peer_files.llama_cpp_program(options.peers_folder.absolute(), "llama-perplexity")
    passages, theirs = llama_cpp(program, options.file, options.text)
    exact, halves = text_gen(options.file, EXACT, passages), [tokens[_FIRST_SCORED:] for tokens in passages]
    print(f"{options.file.name} on {sum(map(len, exact))} tokens, with standard errors\n\n{HEADING}")
    print(f"| {EXACT} | {np.exp(losses(exact, halves).mean()):.3f} | | | |")
    print(row("text-gen", text_gen(options.file, None, passages), exact, halves))
    print(row("llama.cpp", theirs, exact, halves))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, Failure, OSError) as error:
        sys.exit(f"\nerror: {error}")
