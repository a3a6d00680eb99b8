"""`text-gen-server bench`, after its options are parsed. All that can be refused is refused before any load."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

from tqdm import tqdm

from text_gen.bench import report
from text_gen.bench.client import BenchmarkError, Endpoint, Request, complete, served_models
from text_gen.bench.sweep import Level, measure, random_requests
from text_gen.errors import Failure

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


@dataclass(frozen=True)
class Load:
    streams: Sequence[int]
    requests_a_stream: int
    prompt_words: int
    max_tokens: int
    ignore_eos: bool


def parse_streams(text: str) -> list[int]:
    counts = text.replace(",", " ").split()
    if not counts or not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise Failure(f"--concurrency {text!r} is not valid", "it takes whole numbers from 1 up", "Write it as 1,4,16")
    return [int(count) for count in counts]


def parse_url(text: str) -> str:
    """Takes the address with or without its scheme and `/v1`, as people copy it."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        valid = False
    if not valid or url.query:
        why = "it must be http or https, with a host, and without a user or a query"
        raise Failure(
            "The server's URL is not valid", why, "Write it as http://localhost:3000, with --api-key for a key"
        )
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{url.scheme}://{url.netloc}{path}"


def run(endpoint: Endpoint, load: Load, json_path: Path | None, chart_path: Path | None) -> None:
    """An empty model name stands for the first that the server lists. A failure keeps the levels before it."""
    _check(endpoint, json_path, chart_path)
    requests = random_requests(load.prompt_words, load.max_tokens, {} if load.ignore_eos else {"ignore_eos": None})
    try:
        endpoint = asyncio.run(_warm_up(endpoint, next(requests)))
    except BenchmarkError as error:
        remedy = "Check the URL, --api-key (or BENCH_API_KEY) and --model. Some servers need --chat or --no-ignore-eos"
        raise Failure("The first request failed", str(error), remedy) from error

    levels: list[Level] = []
    try:
        for streams in load.streams:
            levels.append(_measure(endpoint, requests, load, streams))
    except BenchmarkError as error:
        remedy = "Lower --concurrency or raise the server's limits, and read its log"
        raise Failure(f"A request failed among {streams} streams", str(error), remedy) from error
    finally:
        if levels:
            _report(endpoint, load, levels, json_path, chart_path)


def _check(endpoint: Endpoint, json_path: Path | None, chart_path: Path | None) -> None:
    if endpoint.api_key and not (endpoint.api_key.isascii() and endpoint.api_key.isprintable()):
        raise Failure("The API key is not valid", "a header can hold only printable ASCII", "Copy the key again")
    for path in filter(None, (json_path, chart_path)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise Failure(
                f"Cannot write {path}", "it is no file in a folder that you may write to", "Name another path"
            )
    if chart_path and chart_path.suffix.lower() not in _CHART_SUFFIXES:
        remedy = f"End it in one of {', '.join(_CHART_SUFFIXES)}"
        raise Failure(f"Cannot draw {chart_path}", "its suffix names no format", remedy)
    if chart_path and not find_spec("matplotlib"):
        raise Failure("Cannot draw the chart", "matplotlib is not installed", "Run pip install matplotlib")


async def _warm_up(endpoint: Endpoint, request: Request) -> Endpoint:
    if not endpoint.model:
        if not (models := await served_models(endpoint)):
            raise BenchmarkError("/v1/models lists no model")
        endpoint = replace(endpoint, model=models[0])
    with _progress("Warming up", request.tokens_out) as count:
        await complete(endpoint, request, count)
    return endpoint


def _measure(endpoint: Endpoint, requests: Iterator[Request], load: Load, streams: int) -> Level:
    own = list(islice(requests, streams * load.requests_a_stream))
    with _progress(f"{streams} at once", len(own) * load.max_tokens) as count:
        level = asyncio.run(measure(endpoint, own, streams, count))
    tqdm.write(f"{streams} at once: {level.tokens_a_second:.1f} tokens/s", file=sys.stderr)
    return level


@contextmanager
def _progress(title: str, tokens: int) -> Iterator[Callable[[int], None]]:
    """Yields what to call at each token."""
    with tqdm(total=tokens, desc=title, unit=" tokens", leave=False, disable=None) as bar:

        def count(_: int) -> None:
            bar.update()

        yield count


def _report(
    endpoint: Endpoint, load: Load, levels: Sequence[Level], json_path: Path | None, chart_path: Path | None
) -> None:
    print(report.table(levels))
    if json_path:
        whole = {"url": endpoint.url, "model": endpoint.model, "chat": endpoint.chat, "load": asdict(load)}
        json_path.write_text(json.dumps(whole | {"levels": [asdict(level) for level in levels]}, indent=2) + "\n")
    if chart_path:
        report.draw(levels, endpoint.model, chart_path)
