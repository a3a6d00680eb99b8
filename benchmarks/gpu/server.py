"""The whole server as the stages start it and load it."""

import asyncio
import random
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

from benchmarks import contender
from benchmarks.gpu.shape import TINY, Shape
from text_gen.bench.client import BenchmarkError, Endpoint, Reply, Request, complete

# One process cannot read the tokens of hundreds of streams as fast as a GPU makes them.
_CLIENTS = 8
_LAUNCHER = "from text_gen.entry import launcher; launcher()"


@dataclass
class Server:
    running: contender.Running
    shape: Shape
    clients: ProcessPoolExecutor
    began: float

    def start_record(self, name: str) -> dict[str, object]:
        """A shard's warning fails it, since each fallback logs one."""
        # The port answers a moment before the log says so.
        while "Ready at" not in (log := self.running.log()):
            time.sleep(0.01)
        warnings = re.findall(r" (?:WARN|ERROR) +shard .*", log)
        if self.shape == TINY:
            # The CPU stands in without Triton, and has no kernel for varlen_attn.
            warnings = [line for line in warnings if not re.search("(?i)triton|varlen", line)]
        choices = re.findall(r"(?:Computing in|Captured|Keeping) .*", log)
        read, ready = (_time_of(log, words) for words in ("Read the weights", "Ready at"))
        times = {"seconds": ready - self.began, "seconds_after_weights": ready - read}
        return {"name": name, "passed": not warnings, **times, "detail": ". ".join(warnings or choices)}

    def prompt(self, tokens: int) -> str:
        """A new one each time, or the prefix cache would answer."""
        return " ".join(f"w{random.randrange(self.shape.vocabulary)}" for _ in range(tokens))

    def ask(self, prompts: Sequence[str], tokens_out: int, options: Mapping[str, object] | None = None) -> list[Reply]:
        """All at once."""
        requests = [Request(prompt, tokens_out, options or {}) for prompt in prompts]
        shares = [requests[first::_CLIENTS] for first in range(_CLIENTS)]
        replies = [own for share in self.clients.map(_ask, repeat(self.running.endpoint), shares) for own in share]
        asked = sorted((len(prompt.split()), tokens_out) for prompt in prompts)
        if sorted((reply.tokens_in or 0, reply.tokens_out) for reply in replies) != asked:
            raise BenchmarkError("the server counted other numbers of tokens than were asked for")
        return replies


@contextmanager
def serve(folder: Path, shape: Shape, *flags: str, variables: Mapping[str, str] | None = None) -> Iterator[Server]:
    """On one GPU, unless the variables say otherwise."""
    command = [sys.executable, "-c", _LAUNCHER, "--model-id", str(folder), "--hostname", contender.HOST, *flags]
    ours = contender.Contender("text-gen", command, {"DEVICE": "cuda", "NUM_SHARD": "1", **(variables or {})})
    with ProcessPoolExecutor(_CLIENTS, get_context("spawn")) as clients:
        list(clients.map(time.sleep, [0.2] * _CLIENTS))
        began = time.time()
        with contender.start(ours, str(folder)) as running:
            try:
                yield Server(running, shape, clients, began)
            finally:
                print(re.sub(r".* INFO router +Success .*\n", "", running.log()), file=sys.stderr)


def _ask(endpoint: Endpoint, requests: Sequence[Request]) -> list[Reply]:
    async def together() -> list[Reply]:
        return await asyncio.gather(*(complete(endpoint, request) for request in requests))

    return asyncio.run(together())


def _time_of(log: str, words: str) -> float:
    return datetime.fromisoformat(next(line for line in log.splitlines() if words in line).split()[0]).timestamp()
