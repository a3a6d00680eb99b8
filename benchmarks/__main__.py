"""Runs the workloads on text-gen and its peers, turn by turn, and prints the rates and their ratios."""

import argparse
import asyncio
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import chart, peer_files, peers, workloads
from benchmarks.contender import Contender, start, text_gen
from benchmarks.limit import Costs, Machine, highest_rate
from benchmarks.report import LIMIT, MEMORY, NO_SPECULATION, OURS, START, TWO_SHARDS, WORST_GAP, Figures
from benchmarks.workloads import MODEL, WORKLOADS, Prompts
from text_gen.bench.client import BenchmarkError, complete
from text_gen.checkpoint.find import Found, find
from text_gen.errors import Failure
from text_gen.host import available_cpus


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    add = parser.add_argument
    names = [*WORKLOADS, "start"]
    add("--model", default=MODEL, help="a Hub id or a folder")
    add("--workloads", nargs="+", choices=names, default=names, help="default: all")
    add("--peers", nargs="*", choices=peers.NAMES, help="default: all, or llama.cpp alone with quantized weights")
    add("--gguf-types", nargs="+", choices=peers.SIXTEEN_BITS, default=peers.SIXTEEN_BITS, help="default: both")
    quantized = parser.add_mutually_exclusive_group().add_argument
    quantized("--quantize", choices=peers.GGUF_TYPES, help="run text-gen so, beside llama.cpp's types of that size")
    quantized("--same-gguf", choices=peers.QUANTIZED, help="give text-gen and llama.cpp one file of this type")
    add("--repeats", type=int, default=3, help="measured runs (default: 3)")
    add("--no-warm-up", dest="warm_up", action="store_false", help="warm up with one short request, not a whole run")
    add("--no-shards", dest="shards", action="store_false", help="leave out the run on two shards")
    add("--compare-speculation", action="store_true", help="also run text-gen with --speculate 0")
    add("--chart", type=Path, help="draw the rates to this .svg or .png file")
    add("--flags", default="", help='more flags for text-gen-launcher, as in --flags="--dtype float32"')
    add("--peers-folder", type=Path, default=Path(__file__).with_name(".peers"), help="default: benchmarks/.peers")
    add("--llama-server", type=Path, help="default: one that is built in the peers' folder")
    add("--gguf", type=Path, help="llama.cpp's copy of the model (default: converted in the peers' folder)")
    add("--set-up-only", action="store_true", help="install the peers and convert the model, and measure nothing")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def ours(name: str, options: argparse.Namespace, shards: int, *flags: str) -> Contender:
    quantize = ["--quantize", options.quantize] if options.quantize else []
    model = str(options.gguf) if options.same_gguf else options.model
    return text_gen(name, model, [*quantize, *shlex.split(options.flags), *flags], shards)


def set_up_peers(options: argparse.Namespace, model: Found) -> list[Contender]:
    home, tokens, contenders = options.peers_folder.absolute(), peers.cache_tokens(Costs.of(model.folder)), []
    chosen = options.peers
    if chosen is None:
        chosen = ["llama.cpp"] if options.quantize or options.same_gguf else peers.NAMES
    if "openvino" in chosen:
        contenders.append(peers.openvino(home, model))
    if "llama.cpp" in chosen:
        if options.gguf:
            files = {"llama.cpp": options.gguf}
        else:
            kinds = peers.GGUF_TYPES[options.quantize] if options.quantize else options.gguf_types
            files = {f"llama.cpp, {kind}": peer_files.gguf(home, model, kind) for kind in kinds}
        server = options.llama_server or peer_files.llama_cpp_program(home, "llama-server")
        contenders += [peers.llama_cpp(name, server, file, tokens) for name, file in files.items()]
    if "transformers" in chosen:
        contenders.append(peers.transformers(home, model, tokens))
    return contenders


def measure_rates(
    contenders: list[Contender], options: argparse.Namespace, prompts: Prompts, costs: Costs | None, figures: Figures
) -> list[Machine]:
    """Given the model's costs, the machine takes a turn in every round too, since it drifts as the servers do."""
    machines = []
    with ExitStack() as stack:
        servers = {}
        for contender in contenders:
            server = servers[contender.name] = stack.enter_context(start(contender, options.model))
            asyncio.run(complete(server.endpoint, prompts.request(32, 4)))
            server.pause()
        for workload in (name for name in options.workloads if name in WORKLOADS):
            for repeat in range(0 if options.warm_up else 1, options.repeats + 1):
                run = prompts.make_run(WORKLOADS[workload])
                names = [name for name in servers if name != TWO_SHARDS or workload == "single"]
                # Each round starts with another, since whoever follows the machine's turn meets its after-effects.
                first = repeat % len(names)
                for name in names[first:] + names[:first]:
                    server = servers[name]
                    begin(workload, repeat, name)
                    with server.turn():
                        result = asyncio.run(workloads.measure(server.endpoint, run))
                    print(f"{result.rate:.1f} tokens/s", file=sys.stderr)
                    if repeat:
                        figures.add(name, workload, result.rate)
                    if repeat and run.late:
                        figures.add(name, WORST_GAP, result.worst_gap)
                if repeat and costs:
                    machines.append(Machine.measure())
            if costs:
                # The best, since a disturbed measurement would flatter the servers.
                limits = (highest_rate(run.workload, costs, one) for one in machines[-options.repeats :])
                figures.add(LIMIT, workload, max(limits))
        for name in servers.keys() - {TWO_SHARDS}:
            figures.add(name, MEMORY, servers[name].resident_bytes() / 2**20)
    return machines


def measure_starts(
    contenders: list[Contender], options: argparse.Namespace, prompts: Prompts, figures: Figures
) -> float:
    """Returns the seconds that `import torch` takes, as a yardstick."""
    timed_import = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"
    imports = []
    for repeat in range(options.repeats + 1):
        request = prompts.request(32, 1)
        for contender in contenders:
            begin("start", repeat, contender.name)
            started = time.perf_counter()
            with start(contender, options.model) as server:
                seconds = asyncio.run(complete(server.endpoint, request)).arrivals[0] - started
            print(f"{seconds:.2f} s", file=sys.stderr)
            if repeat:
                figures.add(contender.name, START, seconds)
        imports.append(float(subprocess.check_output([sys.executable, "-c", timed_import], timeout=600)))
    return median(imports[1:])


def begin(workload: str, repeat: int, contender: str) -> None:
    print(
        f"{workload:8} {f'run {repeat}' if repeat else 'warm-up':8} {contender:24}", end="", file=sys.stderr, flush=True
    )


def main() -> None:
    options = parse_options()
    model = find(options.model)
    if options.same_gguf and not options.gguf:
        options.gguf = peer_files.gguf(options.peers_folder.absolute(), model, options.same_gguf)
    quantization = options.quantize or options.same_gguf
    contenders = [ours(OURS, options, shards=1), *set_up_peers(options, model)]
    if options.set_up_only:
        return
    prompts = Prompts(model.tokenizer)
    figures = Figures()
    has_rates, machines = bool(set(options.workloads) & set(WORKLOADS)), []
    if has_rates:
        sharded = [ours(TWO_SHARDS, options, shards=2)] if options.shards and "single" in options.workloads else []
        plain = [ours(NO_SPECULATION, options, 1, "--speculate", "0")] if options.compare_speculation else []
        costs = Costs.of(model.folder, quantization)
        machines = measure_rates(contenders + plain + sharded, options, prompts, costs, figures)
    torch_seconds = measure_starts(contenders, options, prompts, figures) if "start" in options.workloads else None

    weights = f" in {quantization}" if quantization else ""
    title = f"{model.id}{weights} on {available_cpus()} cores: tokens a second, median of {options.repeats}"
    print(f"\n{title}\n\n{figures.table()}")
    if machines:
        reads = median(machine.bytes_a_second for machine in machines) / 1e9
        kinds = {"float32": "float32", "sixteen_bits": "16 bits", "int8": "8 bits"}
        rates = {name: median(getattr(one, kind) for one in machines) / 1e9 for kind, name in kinds.items()}
        arithmetic = ", ".join(f"{rate:.0f} in {kind}" for kind, rate in rates.items() if rate)
        print(f"\nThe machine reads {reads:.1f} GB/s. Its billions of operations a second are {arithmetic}.")
    if options.chart and has_rates:
        chart.draw(figures.medians(), title, options.chart)
    if torch_seconds is not None:
        print(f"\n`import torch` takes {torch_seconds:.2f} s.")


if __name__ == "__main__":
    # Leave by way of the clean-up, or the paused servers would stay for ever.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except (BenchmarkError, Failure, OSError, EOFError) as error:
        sys.exit(f"\nerror: {str(error) or type(error).__name__}")
