"""The server with its default flags: a first start, a second, and a shard that is killed under load."""

import threading
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.server import Server, serve
from benchmarks.gpu.shape import Shape
from benchmarks.gpu.throughput import streams
from text_gen.bench.client import Reply


def measure(folder: Path, shape: Shape, tiny: bool) -> Iterator[dict[str, object]]:
    with serve(folder, shape) as server:
        yield server.start_record("first start, with no kernel compiled")
    with serve(folder, shape) as server:
        yield server.start_record("second start")
        yield streams(server, 1, 128, 16 if tiny else 512) | {"name": "1 stream, with n-gram drafts"}
        yield kill_under_load(server, 4 if tiny else 32)


def kill_under_load(server: Server, count: int) -> dict[str, object]:
    """`ask` raises unless every stream gets all its tokens."""
    shard = next(child for child in server.running.process.children() if "--rank" in child.cmdline())
    prompts, sampled = [server.prompt(128) for _ in range(count)], {"temperature": 1}
    undisturbed = server.ask(prompts, 256, sampled)
    threading.Timer(_seconds(undisturbed) / 3, shard.kill).start()
    replies = server.ask(prompts, 256, sampled)
    pause = max(gap for reply in replies for gap in reply.gaps)
    passed = not shard.is_running() and pause > _seconds(undisturbed) / 3
    return {"name": f"shard killed under {count} streams, all answered", "passed": passed, "pause_seconds": pause}


def _seconds(replies: list[Reply]) -> float:
    return min(reply.arrivals[-1] - reply.sent for reply in replies)
