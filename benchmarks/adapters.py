"""Sixteen streams on sixteen LoRA adapters, beside the base model: `python -m benchmarks.adapters [FLAGS]`.

A server without adapters and one with them take turns at the same prompts, and each is paused while the other runs.
The adapters are random, and change every projection outside routed experts. Speculation is off, since its gain would
depend on what they make the model say.
"""

import argparse
import asyncio
import json
import statistics
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from benchmarks.contender import Running, start, text_gen
from benchmarks.workloads import MODEL, WORKLOADS, Prompts, Run, measure
from text_gen import models
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import find
from text_gen.checkpoint.gguf.folder import unpacked
from text_gen.layers.experts import Experts
from text_gen.layers.lora import Adaptable
from text_gen.layers.split import Rank
from text_gen.layers.weights import Linear, find_all, linears


def projections(folder: Path) -> list[Linear]:
    model = models.describe(Config.read(folder), Rank())
    routed = linears(tuple((experts.router, experts.moe) for experts in find_all(Experts, model)))
    left_out = {linear.name for linear in (*routed, *linears(model.vocabulary))}
    return [linear for linear in linears(tuple(Adaptable.of(model).linears)) if linear.name not in left_out]


def write_adapter(folder: Path, layers: list[Linear], rank: int, seed: int) -> None:
    """In peft's format."""
    random, tensors = np.random.default_rng(seed), {}
    for layer in layers:
        for factor, shape in (("A", (rank, layer.inputs)), ("B", (layer.outputs, rank))):
            values = (random.random(shape, np.float32) - 0.5) / 16
            tensors[f"base_model.model.{layer.name}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / files.ADAPTER_WEIGHTS[0])
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [layer.name for layer in layers]}
    (folder / files.ADAPTER_CONFIG).write_text(json.dumps(config))


def rate(server: Running, run: Run, names: list[str]) -> float:
    """The streams take the `names` in turn."""
    requests = [
        replace(request, options={"model": names[index % len(names)]}) for index, request in enumerate(run.requests)
    ]
    with server.turn():
        return asyncio.run(measure(server.endpoint, replace(run, requests=requests))).rate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to both launchers.", allow_abbrev=False
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--adapters", type=int, default=16)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", choices=("batch", "single", "prefill"), default="batch")
    options, flags = parser.parse_known_args()
    workload, names = WORKLOADS[options.workload], [f"adapter-{index}" for index in range(options.adapters)]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="text-gen-")))
        found = unpacked(find(options.model), scratch / "gguf")
        layers, prompts = projections(found.folder), Prompts(found.tokenizer)
        for seed, name in enumerate(names):
            write_adapter(scratch / name, layers, options.rank, seed)
        listed = ["--lora-adapters", ",".join(f"{name}={scratch / name}" for name in names)]
        servers = []
        for label, own in (("base", []), ("adapters", [*listed, "--max-loras", str(len(names))])):
            contender = text_gen(label, options.model, ["--speculate", "0", *flags, *own])
            servers.append(stack.enter_context(start(contender, options.model)))
            servers[-1].pause()
        turns = list(zip(servers, ([options.model], names), strict=True))
        # This also puts the adapters into their slots.
        for server, own in turns:
            rate(server, prompts.make_run(replace(workload, tokens_in=8, tokens_out=8)), own)
        rounds = []
        for index in range(options.rounds):
            run = prompts.make_run(workload)
            # Each goes first in every other round.
            order = 1 if index % 2 else -1
            base, adapted = [rate(server, run, own) for server, own in turns[::order]][::order]
            print(f"round {index + 1}: {base:.1f} and {adapted:.1f} tokens/s, {adapted / base:.1%}", flush=True)
            rounds.append((base, adapted, adapted / base))
    base, adapted, ratio = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{workload.streams} streams, medians: {base:.1f} tokens/s on the base model, and {adapted:.1f} on "
        f"{min(len(names), workload.streams)} adapters of rank {options.rank}, which is {ratio:.1%}"
    )


if __name__ == "__main__":
    main()
