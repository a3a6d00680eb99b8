"""The server over HTTP, without speculation, each time beside the work that it needs."""

import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.gpu.server import Server, serve
from benchmarks.gpu.shape import Shape
from text_gen import gpus

FRACTION = 0.7
FLAGS = ("--speculate", "0", "--max-concurrent-requests", "256", "--cuda-memory-fraction", str(FRACTION))
_TOP_P = {"temperature": 0.8, "top_p": 0.9}


def measure(folder: Path, shape: Shape, tiny: bool) -> Iterator[dict[str, object]]:
    with serve(folder, shape, *FLAGS) as server:
        yield server.start_record("start with 256 slots")
        yield from workloads(server, 32 if tiny else 1)
        yield from _memory(server)


def workloads(server: Server, shrink: int) -> Iterator[dict[str, object]]:
    short, medium, long, longest = (tokens // shrink for tokens in (128, 1000, 4096, 32000))
    streams(server, 4, short, 4)
    yield streams(server, 1, short, 2 * short)
    yield streams(server, 1, short, short, _TOP_P)
    yield streams(server, 64, short, short)
    yield streams(server, 256, short, short)
    yield streams(server, 256, short, short, _TOP_P)
    for tokens in (short, long):
        yield _first_token(server, "", tokens, repeats=5)
    yield _first_token(server, "", longest, repeats=1)
    server.ask([prefix := server.prompt(longest)], 1)
    yield _first_token(server, prefix, 16, repeats=5)
    [reply] = server.ask([prefix], short)
    work = {"bytes": server.shape.step_bytes(longest), "microseconds": 1e6 * statistics.median(reply.gaps)}
    yield {"name": f"a decode after {longest} tokens", **work}
    yield streams(server, 128, medium, medium // 2)


def streams(
    server: Server, count: int, tokens_in: int, tokens_out: int, options: Mapping[str, object] | None = None
) -> dict[str, object]:
    """The rate counts output tokens, over the time from the first request to the last token."""
    replies, shape = server.ask([server.prompt(tokens_in) for _ in range(count)], tokens_out, options), server.shape
    seconds = max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)
    return {
        "name": f"{count} x {tokens_in} in, {tokens_out} out{', top-p' if options else ''}",
        "tokens_a_second": count * tokens_out / seconds,
        "median_gap_milliseconds": 1e3 * statistics.median(gap for reply in replies for gap in reply.gaps),
        "microseconds": 1e6 * seconds,
        "bytes": tokens_out * shape.step_bytes(count * (tokens_in + tokens_out / 2)),
        "flops": count * shape.flops(tokens_in + tokens_out),
    }


def _first_token(server: Server, prefix: str, tokens: int, repeats: int) -> dict[str, object]:
    replies = [server.ask([f"{prefix} {server.prompt(tokens)}"], 1)[0] for _ in range(repeats)]
    cached, seconds = len(prefix.split()), statistics.median(reply.arrivals[0] - reply.sent for reply in replies)
    return {
        "name": f"first token of {tokens}{f' after {cached} cached' * bool(cached)}",
        "microseconds": 1e6 * seconds,
        "bytes": server.shape.step_bytes(cached),
        "flops": server.shape.flops(tokens, cached),
    }


def _memory(server: Server) -> Iterator[dict[str, object]]:
    """torch gives nothing back unasked, so what is in use after the load is its peak. It counts other programs too."""
    for gpu in (gpus.visible() or [])[:1]:
        share = 1 - gpu.free_bytes / gpu.total_bytes
        yield {"name": f"memory at --cuda-memory-fraction {FRACTION}", "passed": share <= FRACTION, "used": share}
