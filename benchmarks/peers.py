"""The servers that text-gen is compared with, each run as its users run it, and at the precision that it picks."""

import json
from pathlib import Path

from benchmarks import peer_files
from benchmarks.contender import HOST, Contender
from benchmarks.limit import Costs
from text_gen.bench.client import BenchmarkError
from text_gen.checkpoint.find import Found
from text_gen.host import available_cpus

NAMES = ("openvino", "llama.cpp", "transformers")
# Which of llama.cpp's 16-bit formats is the faster depends on the CPU and the workload, so both take part.
SIXTEEN_BITS = ("f16", "bf16")
# llama.cpp's formats of the same size as ours.
GGUF_TYPES = {"int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}
QUANTIZED = [kind for kinds in GGUF_TYPES.values() for kind in kinds]
_CACHE_BYTES = 2 << 30
_TRANSFORMERS_BLOCK_TOKENS = 256


def cache_tokens(costs: Costs | None) -> int:
    """For the peers that allocate their whole cache at the start. Every workload fits the smallest."""
    fitting = (tokens for tokens in (32768, 16384) if costs and costs.cache_bytes(tokens) <= _CACHE_BYTES)
    return next(fitting, 8192)


def openvino(home: Path, model: Found) -> Contender:
    server: list[str | Path] = [peer_files.openvino_python(home), "-P", Path(__file__).with_name("openvino_server.py")]
    options = ["--tokenizer", str(model.tokenizer), "--threads", str(available_cpus()), "--host", HOST]
    command: list[str | Path] = [*server, peer_files.openvino_model(home, model), *options]
    return Contender("OpenVINO", command, peer_files.openvino_variables(home))


def llama_cpp(name: str, server: Path, gguf: Path, tokens: int) -> Contender:
    for path in (server, gguf):
        if not path.is_file():
            raise BenchmarkError(f"{path} does not exist. Leave its option out, and the benchmark makes the file")
    options = ["-np", "16", "-kvu", "-c", str(tokens), "-fa", "on", "--cache-ram", "0"]
    options += ["--threads", str(available_cpus()), "--host", HOST]
    return Contender(name, [server.resolve(), "--model", gguf, *options])


def transformers(home: Path, model: Found, tokens: int) -> Contender:
    """`transformers serve`, in the weights' own type. Left to itself, its cache would take most of the memory."""
    cache = ["--cb-block-size", _TRANSFORMERS_BLOCK_TOKENS, "--cb-num-blocks", tokens // _TRANSFORMERS_BLOCK_TOKENS]
    options = ["--continuous-batching", *map(str, cache), "--device", "cpu", "--host", HOST]
    env = {"OMP_NUM_THREADS": str(available_cpus()), "HF_HUB_OFFLINE": "1"}
    # It refuses `ignore_eos`, so it is given an end token that never comes.
    fields = {"model": None, "ignore_eos": None, "generation_config": json.dumps({"eos_token_id": -1})}
    return Contender(
        "transformers", [peer_files.transformers_command(home), "serve", model.folder, *options], env, fields
    )
