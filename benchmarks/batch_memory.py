"""The peak memory and the CPU time of `run-batch` itself: `python -m benchmarks.batch_memory [LINES...]`.

A stand-in server answers at once. Each size runs in a process of its own, and then again, to resume from its output.
"""

import json
import multiprocessing
import re
import resource
import socket
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from text_gen.batch.job import Job, run
from text_gen.private_server import Address

_BODY = json.dumps({"max_concurrent_requests": 128, "choices": [{"text": "word " * 200}]}).encode()
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_BODY), _BODY)


def serve(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            head = b"".join(iter(stream.readline, b"\r\n"))
            if length := re.search(rb"Content-Length: (\d+)", head):
                stream.read(int(length[1]))
            connection.sendall(_REPLY)


def measure(job: Job, url: str) -> tuple[float, float]:
    """MiB and seconds."""
    if run(job, lambda: nullcontext(Address(url, "key"))):
        raise RuntimeError("Some lines have failed")
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=serve, args=(listener,), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print("| Lines | Peak MiB | CPU seconds | Peak MiB, resuming | CPU seconds, resuming |\n|--:|--:|--:|--:|--:|")
    for count in map(int, sys.argv[1:] or (1000, 10_000, 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            job = Job("model", Path(folder, "in.jsonl"), Path(folder, "out.jsonl"))
            with job.input.open("w") as file:
                for index in range(count):
                    body = {"prompt": f"Document {index % 97}. " * 75 + f"Question {index}"}
                    print(json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body}), file=file)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                figures = [figure for _ in range(2) for figure in pool.submit(measure, job, url).result()]
        print(f"| {count:,} | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
