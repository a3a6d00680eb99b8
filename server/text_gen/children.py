"""The launcher's Python commands. Every start waits for two in turn, so they do without typer's slow import."""

import os
import signal
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, get_args

from text_gen import _native, events, host
from text_gen.errors import Failure
from text_gen.options import Attention, GpuOptions, Quantize


def main() -> None:
    with events.reporting():
        # Before the flags are read, since those of another release may differ.
        _check_version()
        if parent := os.environ.pop("TEXT_GEN_PARENT", None):
            _die_with(int(parent))
        options = vars(_parser().parse_args())
        if "attention" in options:
            options["gpu"] = GpuOptions(*map(options.pop, ("attention", "cuda_memory_fraction", "cuda_graphs")))
        options.pop("run")(**options)


def _die_with(parent: int) -> None:
    """For the children of a Ray worker, whose many threads make it unsafe to arrange this between fork and exec."""
    import ctypes

    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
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
    parser, common = ArgumentParser("python -m text_gen", description=__doc__), ArgumentParser(add_help=False)
    common.add_argument("--world-size", type=int, default=1)
    common.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    common.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    common.add_argument("--quantize", choices=get_args(Quantize))
    common.add_argument("--trust-remote-code", action="store_true")
    common.add_argument("--attention", choices=get_args(Attention), default=GpuOptions.attention)
    common.add_argument("--cuda-memory-fraction", type=float, default=GpuOptions.memory_fraction)
    common.add_argument("--cuda-graphs", type=_graph_sizes, default=GpuOptions.graph_sizes)
    commands = parser.add_subparsers(required=True)

    prepare = commands.add_parser("prepare", parents=[common], help="do all that comes before the shards start")
    prepare.set_defaults(run=_prepare)
    prepare.add_argument("model")
    prepare.add_argument("--revision")
    prepare.add_argument("--huggingface-hub-cache", dest="cache", type=Path)
    prepare.add_argument("--tokenizer-id")
    prepare.add_argument("--tokenizer-config-path", dest="tokenizer_config", type=Path)
    prepare.add_argument("--weights-cache-override", dest="weights_folder", type=Path)
    prepare.add_argument("--rope-scaling", choices=["linear", "dynamic"])
    prepare.add_argument("--rope-factor", type=float, default=1.0)
    prepare.add_argument("--env", action="store_true")
    prepare.add_argument("--max-input-tokens", type=int)
    prepare.add_argument("--max-total-tokens", type=int)
    prepare.add_argument("--cache-tokens", type=int)
    prepare.add_argument("--slots", type=int, default=128)
    extent = prepare.add_mutually_exclusive_group(required=True)
    extent.add_argument("--run-directory", type=Path)
    extent.add_argument("--check-only", dest="run_directory", action="store_const", const=None)

    serve = commands.add_parser("serve", parents=[common], help="run one shard")
    serve.set_defaults(run=_serve)
    serve.add_argument("folder", type=Path)
    where = serve.add_mutually_exclusive_group(required=True)
    where.add_argument("--socket", type=Path)
    where.add_argument("--host", dest="ip", help="listen on TCP, and read the secret from standard input")
    serve.add_argument("--meeting-file", type=Path, required=True)
    serve.add_argument("--rank", type=int, default=0)
    serve.add_argument("--shared-memory-fd", type=int)
    serve.add_argument("--otlp-endpoint")
    serve.add_argument("--otlp-service-name", default="text-gen")

    commands.add_parser("cluster", help="do either of these on a Ray cluster").set_defaults(run=_cluster)
    return parser


def _graph_sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(size) for size in text.split(",")} - {0}))


def _prepare(
    world_size: int,
    device: str,
    dtype: str | None,
    quantize: Quantize | None,
    max_total_tokens: int | None,
    cache_tokens: int | None,
    slots: int,
    max_input_tokens: int | None,
    gpu: GpuOptions,
    rope_scaling: str | None,
    rope_factor: float,
    env: bool,
    **options: Any,
) -> None:
    from text_gen.check.memory import Settings
    from text_gen.check.prepare import prepare
    from text_gen.check.rope import RopeScaling

    if env:
        from text_gen.check import environment

        events.emit("log", level="info", message=environment.describe())
    rope = RopeScaling(rope_scaling, rope_factor) if rope_scaling else None
    on_gpu = host.uses_gpu(device)
    settings = Settings(
        world_size, on_gpu, dtype, max_total_tokens, cache_tokens, slots, max_input_tokens, gpu, quantize
    )
    prepare(settings=settings, rope=rope, **options)


def _serve(otlp_endpoint: str | None, otlp_service_name: str, **options: Any) -> None:
    from text_gen.shard import serve, tracing

    if otlp_endpoint:
        tracing.export_to(otlp_endpoint, otlp_service_name, options["rank"])
    serve(**options)


def _cluster() -> None:
    from text_gen.cluster import command

    command.run()
