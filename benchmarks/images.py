"""The gaps of a stream while an image is encoded beside it: `python -m benchmarks.images [FLAGS]`."""

import base64
import io
import itertools
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Without drafts, since their tokens arrive together.
FLAGS = ["--port", "0", "--speculate", "0"]
STREAM = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
# SmolVLM makes five tiles of it, where a photo has thirteen.
SIZE = (800, 200)


class Shown(NamedTuple):
    """By `time.perf_counter`."""

    sent: float
    encoded: float
    answered: float


def show(client: httpx.Client, colour: str, question: str = "What is it?") -> Shown:
    Image.new("RGB", SIZE, colour).save(file := io.BytesIO(), "PNG")
    prompt = f"{question}![](data:image/png;base64,{base64.b64encode(file.getvalue()).decode()})"
    sent = time.perf_counter()
    response = client.post("/generate", json={"inputs": prompt, "parameters": {"max_new_tokens": 1}})
    answered, headers = time.perf_counter(), response.raise_for_status().headers
    return Shown(sent, answered - (int(headers["x-queue-time"]) + int(headers["x-inference-time"])) / 1000, answered)


def count_encoded(client: httpx.Client) -> str:
    found = re.search(r"^tgi_image_encode_duration_count (\S+)", client.get("/metrics").text, re.MULTILINE)
    return found[1] if found else "0"


def stream_beside(client: httpx.Client, work: Callable[[], Shown]) -> tuple[list[float], Shown]:
    """When each token arrived. The stream has 2 s to itself first."""
    arrivals = []
    with ThreadPoolExecutor(1) as pool, client.stream("POST", "/v1/completions", json=STREAM) as response:
        events = (line for line in response.iter_lines() if '"choices"' in line)
        next(events)
        pool.submit(time.sleep, 2)
        working = pool.submit(work)
        for _ in events:
            arrivals.append(time.perf_counter())
            if working.done():
                return arrivals, working.result()
    sys.exit("The stream ended before the image was answered")


def gaps(arrivals: list[float], start: float, end: float) -> str:
    own = [1000 * (later - earlier) for earlier, later in itertools.pairwise(arrivals) if start < later <= end]
    return f"{len(own)} gaps, median {statistics.median(own):.0f} ms, worst {max(own):.0f} ms"


def report(client: httpx.Client) -> None:
    arrivals, first = stream_beside(client, lambda: show(client, "red"))
    print("A stream alone:", gaps(arrivals, 0, first.sent))
    print("While the encoder starts and encodes:", gaps(arrivals, first.sent, first.encoded))
    print("While the image's prompt is computed:", gaps(arrivals, first.encoded, arrivals[-1]))
    cases: list[tuple[str, Callable[[], Shown]]] = [
        ("The first image, beside the stream", lambda: first),
        ("A new image", lambda: show(client, "blue")),
        ("That image after another text", lambda: show(client, "blue", "And now?")),
        ("The same prompt again", lambda: show(client, "blue", "And now?")),
    ]
    for name, shown in cases:
        sent, encoded, answered = shown()
        times = f"{encoded - sent:.2f} s before the queue, first token after {answered - sent:.2f} s"
        print(f"{name}: {times}; {count_encoded(client)} encoded so far")


def measure(flags: list[str]) -> None:
    launcher = Path(sys.executable).with_name("text-gen-launcher")
    model = [] if "--model-id" in flags else ["--model-id", MODEL]
    with subprocess.Popen([launcher, *model, *FLAGS, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = next(found[1] for line in process.stdout if (found := re.search(r"Ready at (\S+)", line)))
            threading.Thread(target=process.stdout.read, daemon=True).start()
            with httpx.Client(base_url=url, timeout=1200, trust_env=False) as client:
                report(client)
            children = psutil.Process(process.pid).children(recursive=True)
            memory = sum(child.memory_info().rss for child in children if "encode-images" in child.cmdline())
            print(f"The encoder's process: {memory >> 20} MiB")
        finally:
            process.terminate()


if __name__ == "__main__":
    os.environ.pop("API_KEY", None)
    measure(sys.argv[1:])
