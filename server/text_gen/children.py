"""The launcher's Python commands. Every start waits for two in turn, so they do without typer's slow import."""

import os
import signal
import sys
from argparse import SUPPRESS, ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from text_gen import _native, events, host
from text_gen.errors import Failure
from text_gen.options import Attention, CheckOptions, GpuOptions, Quantize, ShardOptions


def main() -> None:
    with events.reporting():
        # Before the flags are read, since those of another release may differ.
        _check_version()
        if parent := os.environ.pop("TEXT_GEN_PARENT", None):
            _die_with(int(parent))
        flags = vars(_parser().parse_args())
        match flags.pop("command"):
            case "prepare":
                from text_gen.check.prepare import prepare

                prepare(CheckOptions(**_as_fields(flags)))
            case "serve":
                from text_gen.shard import serve

                serve(ShardOptions(**_as_fields(flags)))
            case "cluster":
                from text_gen.cluster import command

                command.run()


def _die_with(parent: int) -> None:
    """For the children of a Ray worker, whose many threads make it unsafe to arrange this between fork and exec."""
    host.signal_at_parent_death(signal.SIGKILL)
    # No signal comes if the parent had died already.
    if os.getppid() != parent:
        sys.exit(1)


def _check_version() -> None:
    launcher = os.environ.get("TEXT_GEN_LAUNCHER_VERSION", _native.VERSION)
    if launcher != _native.VERSION:
        folder = Path(__file__).parent
        why = f"the launcher is version {launcher}, and the engine in {folder} is version {_native.VERSION}"
        remedy = "Start again if text-gen was just upgraded; else check PYTHONPATH, or install it afresh"
        raise Failure("The installation is mixed", why, remedy)


def _parser() -> ArgumentParser:
    """Each flag's `dest` is a field in `options.py`, which has the default."""
    parser = ArgumentParser("python -m text_gen", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    common = ArgumentParser(add_help=False, argument_default=SUPPRESS)
    common.add_argument("--world-size", dest="shards", type=int)
    common.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    common.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    common.add_argument("--quantize", choices=get_args(Quantize))
    common.add_argument("--trust-remote-code", action="store_true")
    common.add_argument("--attention", choices=get_args(Attention))
    common.add_argument("--cuda-memory-fraction", dest="memory_fraction", type=float)
    common.add_argument("--cuda-graphs", dest="graph_sizes", type=_graph_sizes)

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, parents=[common], argument_default=SUPPRESS, help=summary)

    prepare = add_command("prepare", "do all that comes before the shards start")
    prepare.add_argument("model")
    prepare.add_argument("--revision")
    prepare.add_argument("--huggingface-hub-cache", dest="hub_cache", type=Path)
    prepare.add_argument("--tokenizer-id")
    prepare.add_argument("--tokenizer-config-path", dest="tokenizer_config", type=Path)
    prepare.add_argument("--weights-cache-override", dest="weights_folder", type=Path)
    prepare.add_argument("--rope-scaling", choices=["linear", "dynamic"])
    prepare.add_argument("--rope-factor", type=float)
    prepare.add_argument("--env", dest="log_environment", action="store_true")
    prepare.add_argument("--max-input-tokens", type=int)
    prepare.add_argument("--max-total-tokens", type=int)
    prepare.add_argument("--cache-tokens", type=int)
    prepare.add_argument("--slots", type=int)
    extent = prepare.add_mutually_exclusive_group(required=True)
    extent.add_argument("--run-directory", type=Path)
    extent.add_argument("--check-only", dest="run_directory", action="store_const", const=None)

    serve = add_command("serve", "run one shard")
    serve.add_argument("folder", type=Path)
    where = serve.add_mutually_exclusive_group(required=True)
    where.add_argument("--socket", type=Path)
    where.add_argument("--host", dest="ip", help="listen on TCP, and read the secret from standard input")
    serve.add_argument("--rendezvous-file", type=Path, required=True)
    serve.add_argument("--rank", type=int)
    serve.add_argument("--shared-memory-fd", type=int)
    serve.add_argument("--otlp-endpoint")
    serve.add_argument("--otlp-service-name")

    commands.add_parser("cluster", help="do either of these on a Ray cluster")
    return parser


def _graph_sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(size) for size in text.split(",")} - {0}))


def _as_fields(flags: dict[str, Any]) -> dict[str, Any]:
    gpu = {field.name: flags[field.name] for field in fields(GpuOptions) if field.name in flags}
    rest = {name: value for name, value in flags.items() if name not in {*gpu, "device"}}
    return rest | {"gpu": GpuOptions(**gpu), "on_gpu": host.uses_gpu(flags["device"])}
