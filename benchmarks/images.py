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

import httpx
import psutil
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Without drafts, since their tokens arrive together.
FLAGS = ["--port", "0", "--speculate", "0"]
STREAM = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
# SmolVLM makes five tiles of it, where a photo has thirteen.
SIZE = (800, 200)


def show(client: httpx.Client, colour: str) -> float:
    """Seconds until the first token about a new image."""
    Image.new("RGB", SIZE, colour).save(file := io.BytesIO(), "PNG")
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    began = time.perf_counter()
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    client.post("/v1/chat/completions", json=body).raise_for_status()
    return time.perf_counter() - began


def encoding_seconds(client: httpx.Client) -> float:
    found = re.search(r"^tgi_image_encode_duration_sum (\S+)", client.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


def gaps_beside(client: httpx.Client, work: Callable[[], object]) -> str:
    arrivals = []
    with ThreadPoolExecutor(1) as pool, client.stream("POST", "/v1/completions", json=STREAM) as response:
        events = (line for line in response.iter_lines() if '"choices"' in line)
        next(events)
        working = pool.submit(work)
        for _ in itertools.takewhile(lambda _: not working.done(), events):
            arrivals.append(time.perf_counter())
        result = working.result()
    gaps = sorted(1000 * (later - earlier) for earlier, later in itertools.pairwise(arrivals))
    timing = f"; the image's first token after {result:.1f} s" if result else ""
    median, high = statistics.median(gaps), gaps[len(gaps) * 99 // 100]
    return f"median gap {median:.0f} ms, 99th percentile {high:.0f} ms, worst {gaps[-1]:.0f} ms{timing}"


def measure(flags: list[str]) -> None:
    launcher = Path(sys.executable).with_name("text-gen-launcher")
    model = [] if "--model-id" in flags else ["--model-id", MODEL]
    with subprocess.Popen([launcher, *model, *FLAGS, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = next(found[1] for line in process.stdout if (found := re.search(r"Ready at (\S+)", line)))
            threading.Thread(target=process.stdout.read, daemon=True).start()
            with httpx.Client(base_url=url, timeout=1200, trust_env=False) as client:
                print("A stream alone:", gaps_beside(client, lambda: time.sleep(2)))
                print("Beside the first image:", gaps_beside(client, lambda: show(client, "red")))
                before, seconds = encoding_seconds(client), show(client, "blue")
                print(
                    f"A new image alone: {seconds:.1f} s, of which {encoding_seconds(client) - before:.1f} s encoding"
                )
                print(f"The same image again: {show(client, 'blue'):.2f} s")
            children = psutil.Process(process.pid).children(recursive=True)
            memory = sum(child.memory_info().rss for child in children if "encode-images" in child.cmdline())
            print(f"The encoder's process: {memory >> 20} MiB")
        finally:
            process.terminate()


if __name__ == "__main__":
    os.environ.pop("API_KEY", None)
    measure(sys.argv[1:])
