"""The workloads. All are streamed and greedy, and ignore the end of sequence."""

import asyncio
import random
import time
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from text_gen.bench.client import BenchmarkError, Endpoint, Reply, Request, complete

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A late request is sent once every other stream has this many tokens.
_HEAD_START = 8
_VOCABULARY = 2000
# It ends inside an edited copy of its own code, which even a small model completes.
_COPY_PROMPT = Path(__file__).with_name("copy_prompt.txt").read_text().rstrip()


@dataclass(frozen=True)
class Workload:
    streams: int
    tokens_in: int
    tokens_out: int
    shared_tokens: int = 0
    """A prefix that all streams have before their own tokens, and that no earlier run has cached."""
    late_tokens_in: int = 0
    """The prompt of one more request, for a single token, which arrives while the others are decoding."""
    rate_counts_input: bool = False
    text: str = ""
    """Follows the `tokens_in` random words of each prompt."""

    @property
    def counted_tokens(self) -> int:
        if self.rate_counts_input:
            return self.streams * (self.shared_tokens + self.tokens_in) + self.late_tokens_in
        return self.streams * self.tokens_out + bool(self.late_tokens_in)


WORKLOADS = {
    "single": Workload(streams=1, tokens_in=32, tokens_out=128),
    "batch": Workload(streams=16, tokens_in=64, tokens_out=64),
    "prefill": Workload(streams=1, tokens_in=1024, tokens_out=1, rate_counts_input=True),
    "chat": Workload(streams=8, shared_tokens=512, tokens_in=32, tokens_out=32),
    "mixed": Workload(streams=4, tokens_in=32, tokens_out=96, late_tokens_in=1500),
    "long": Workload(streams=1, tokens_in=8000, tokens_out=128),
    "copy": Workload(streams=1, tokens_in=6, tokens_out=256, text=f"\n\n{_COPY_PROMPT}"),
}


@dataclass(frozen=True)
class Run:
    """One run's requests, to be sent unchanged to each server."""

    workload: Workload
    requests: list[Request]
    late: Request | None


@dataclass(frozen=True)
class Result:
    rate: float
    """Tokens a second over the whole run, prefill included."""
    worst_gap: float
    """The most seconds between two tokens of a stream."""


class Prompts:
    """Makes prompts of random common words, with exact numbers of tokens. No two are alike."""

    def __init__(self, tokenizer: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._random = random.Random(0)
        # Tokenizers learn the commonest words first, so these have the lowest ids.
        pieces = (self._tokenizer.decode([id_]).strip() for id_ in range(self._tokenizer.get_vocab_size()))
        words = (piece for piece in pieces if len(piece) > 2 and piece.isascii() and piece.isalpha())
        one_token = (word for word in words if word.islower() and self._count(f"a {word}") == self._count("a") + 1)
        self._words = list(islice(one_token, _VOCABULARY))

    def make_run(self, workload: Workload) -> Run:
        shared = self._text(workload.shared_tokens) if workload.shared_tokens else ""
        tokens_in = workload.shared_tokens + workload.tokens_in
        requests = [self.request(tokens_in, workload.tokens_out, shared) for _ in range(workload.streams)]
        if workload.text:
            requests = [replace(request, prompt=request.prompt + workload.text) for request in requests]
            workload = replace(workload, tokens_in=self._count(requests[0].prompt) - workload.shared_tokens)
        late = self.request(workload.late_tokens_in, 1) if workload.late_tokens_in else None
        return Run(workload, requests, late)

    def request(self, tokens_in: int, tokens_out: int, prefix: str = "") -> Request:
        return Request(self._text(tokens_in, prefix), tokens_out)

    def _text(self, tokens: int, prefix: str = "") -> str:
        # The first word has no space before it, so it may take several tokens.
        start = prefix or self._random.choice(self._words)
        text = " ".join([start, *self._random.choices(self._words, k=tokens - self._count(start))])
        if self._count(text) != tokens:
            raise BenchmarkError(f"cannot make a prompt of exactly {tokens} tokens with this tokenizer")
        return text

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text))


async def measure(endpoint: Endpoint, run: Run) -> Result:
    workload, under_way = run.workload, [asyncio.Event() for _ in run.requests]

    async def stream(request: Request, event: asyncio.Event) -> list[float]:
        reply = await complete(endpoint, request, lambda count: event.set() if count == _HEAD_START else None)
        event.set()
        return _checked(reply, workload.shared_tokens + workload.tokens_in, request.tokens_out).gaps

    async def interrupt() -> list[float]:
        for event in under_way:
            await event.wait()
        return _checked(await complete(endpoint, run.late), workload.late_tokens_in, 1).gaps if run.late else []

    start = time.perf_counter()
    streams = await asyncio.gather(*map(stream, run.requests, under_way), interrupt())
    seconds = time.perf_counter() - start
    return Result(workload.counted_tokens / seconds, max((gap for gaps in streams for gap in gaps), default=0.0))


def _checked(reply: Reply, tokens_in: int, tokens_out: int) -> Reply:
    """A server that did other work than the rest cannot be compared with them."""
    if (counted := (reply.tokens_in, reply.tokens_out)) != (tokens_in, tokens_out):
        raise BenchmarkError(f"asked for {tokens_in} tokens in and {tokens_out} out, but got {counted}")
    return reply
