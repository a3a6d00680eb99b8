"""Holds a number of streams open against a server, and sums up what they saw."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from text_gen.bench.client import Endpoint, Reply, Request, complete

# Each is one token after a space in the usual tokenizers.
_WORDS = """about after again air back before best big book both but call city come day door down each early end face
fact family far few find first food form friend game give good great group hand head help high home house idea just keep
kind land large last late life light line little live long look make many money more most move much name near need never
new next night number off often old only open other over own part people place plan play point power read real right
road room run same say school see show side small sound start state still story study such take tell thing think time
tree true try turn under use very walk want water way week well while wind word work world write year young"""


@dataclass(frozen=True)
class Level:
    """The figures for one number of streams. Times are in seconds."""

    streams: int
    requests: int
    tokens_in: float | None
    """The mean, as is `tokens_out`."""
    tokens_out: float
    tokens_a_second: float
    """Output tokens of all streams, over the wall time with prompts included."""
    first_token_median: float
    first_token_p99: float
    gap_median: float | None
    gap_p99: float | None
    request_median: float

    @staticmethod
    def of(streams: int, replies: Sequence[Reply], seconds: float) -> "Level":
        counted = [reply.tokens_in for reply in replies if reply.tokens_in is not None]
        written = sum(reply.tokens_out for reply in replies)
        firsts = np.percentile([reply.arrivals[0] - reply.sent for reply in replies], [50, 99]).tolist()
        gaps = [gap for reply in replies for gap in reply.gaps]
        gap_median, gap_p99 = np.percentile(gaps, [50, 99]).tolist() if gaps else (None, None)
        return Level(
            streams=streams,
            requests=len(replies),
            tokens_in=sum(counted) / len(counted) if counted else None,
            tokens_out=written / len(replies),
            tokens_a_second=written / seconds,
            first_token_median=firsts[0],
            first_token_p99=firsts[1],
            gap_median=gap_median,
            gap_p99=gap_p99,
            request_median=float(np.median([reply.arrivals[-1] - reply.sent for reply in replies])),
        )


def random_requests(words: int, tokens_out: int, options: Mapping[str, object]) -> Iterator[Request]:
    """Unseeded, or a second run would find its prompts in the server's prefix cache."""
    vocabulary, chance = _WORDS.split(), random.Random()
    while True:
        yield Request(" ".join(chance.choices(vocabulary, k=words)), tokens_out, options)


async def measure(
    endpoint: Endpoint, requests: Sequence[Request], streams: int, on_token: Callable[[int], None] | None = None
) -> Level:
    """Each stream takes the next request as soon as it has its reply."""
    waiting, replies = iter(requests), []

    async def stream() -> None:
        for request in waiting:
            replies.append(await complete(endpoint, request, on_token))

    began = time.perf_counter()
    await asyncio.gather(*(stream() for _ in range(streams)))
    return Level.of(streams, replies, time.perf_counter() - began)
