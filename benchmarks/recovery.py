"""How long a stream pauses when its shard is killed, beside a warm start: `python -m benchmarks.recovery [FLAGS]`."""

import itertools
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.workloads import MODEL

ROUNDS = 5
BODY = {"prompt": list(range(1000, 1032)), "max_tokens": 64, "ignore_eos": True, "stream": True}


def measure(flags: list[str]) -> tuple[float, float]:
    """Seconds from the launch to the first token, and the longest gap around a kill after 32 tokens."""
    launcher = Path(sys.executable).with_name("text-gen-launcher")
    model = [] if "--model-id" in flags else ["--model-id", MODEL]
    began = time.perf_counter()
    with subprocess.Popen([launcher, *model, "--port", "0", *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = next(found[1] for line in process.stdout if (found := re.search(r"Ready at (\S+)", line)))
            threading.Thread(target=process.stdout.read, daemon=True).start()
            shard = next(child for child in psutil.Process(process.pid).children() if "--rank" in child.cmdline())
            arrivals = []
            with httpx.stream("POST", f"{url}/v1/completions", json=BODY, timeout=600, trust_env=False) as response:
                for _ in (line for line in response.iter_lines() if '"choices"' in line):
                    arrivals.append(time.perf_counter())
                    if len(arrivals) == 32:
                        shard.kill()
        finally:
            process.terminate()
    if len(arrivals) != BODY["max_tokens"]:
        raise SystemExit(f"The stream ended after {len(arrivals)} tokens")
    return arrivals[0] - began, max(later - earlier for earlier, later in itertools.pairwise(arrivals))


if __name__ == "__main__":
    os.environ.pop("API_KEY", None)
    starts, pauses = zip(*(measure(sys.argv[1:]) for _ in range(ROUNDS)), strict=True)
    print(f"start to first token: {statistics.median(starts):.2f} s; pause: {statistics.median(pauses):.2f} s")
