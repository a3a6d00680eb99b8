"""What a step costs beside the model, and top-p beside greedy: `python -m benchmarks.steps`."""

import asyncio
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import httpx

from benchmarks import random_model
from benchmarks.contender import start, text_gen
from benchmarks.workloads import MODEL
from text_gen.bench.client import Endpoint, Request, complete

# So small that its forward pass and sampling take next to no time.
_TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 64,
}
_SHORT, _LONG = 32, 288
_TOP_P = {"temperature": 1, "top_p": 0.9}


def step_seconds(endpoint: Endpoint, rows: int) -> float:
    """From the difference between long answers and short ones, which leaves out what a request costs once."""

    def timed(tokens: int) -> float:
        body = {"prompt": [[3]] * rows, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        began = time.perf_counter()
        usage = client.post(f"{endpoint.url}/v1/completions", json=body).raise_for_status().json()["usage"]
        if usage["completion_tokens"] != rows * tokens:
            raise SystemExit(f"The server wrote {usage['completion_tokens']} tokens, not {rows * tokens}")
        return time.perf_counter() - began

    with httpx.Client(timeout=60, trust_env=False) as client:
        return median(timed(_LONG) - timed(_SHORT) for _ in range(9)) / (_LONG - _SHORT)


async def top_p_ratio(endpoint: Endpoint, streams: int) -> float:
    """The median over short runs in pairs, since the machine drifts by more than the difference."""

    async def timed(request: Request) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(complete(endpoint, request) for _ in range(streams)))
        return time.perf_counter() - began

    greedy = Request("Once upon a", tokens_out=16)
    return median([await timed(replace(greedy, options=_TOP_P)) / await timed(greedy) for _ in range(21)])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        random_model.save(Path(folder), _TINY)
        flags = ["--max-concurrent-requests", "256", "--max-client-batch-size", "256", "--max-total-tokens", "512"]
        with start(text_gen("tiny", folder, flags), folder) as server:
            for rows in (1, 256):
                print(f"A step of {rows} rows on a tiny model: {step_seconds(server.endpoint, rows) * 1e3:.2f} ms")
    with start(text_gen(MODEL, MODEL, []), MODEL) as server:
        for streams in (1, 16):
            print(f"Top-p over greedy at {streams} streams: {asyncio.run(top_p_ratio(server.endpoint, streams)):.3f}")


if __name__ == "__main__":
    main()
