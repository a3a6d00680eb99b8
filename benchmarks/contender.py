"""A server under test. It is paused between its turns, so that it takes nothing from the others."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from text_gen.bench.client import BenchmarkError, Endpoint

HOST = "127.0.0.1"
_START_SECONDS = 600


@dataclass(frozen=True)
class Contender:
    name: str
    command: Sequence[str | Path]
    """It must listen on `HOST`, take `--port`, and answer `/health` with 200 once it is ready."""
    env: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, object] = field(default_factory=dict)
    """What its requests need besides, as in `Endpoint.options`."""


def text_gen(name: str, model: str, flags: Sequence[str], shards: int = 1) -> Contender:
    launcher = Path(sys.executable).with_name("text-gen-launcher")
    command = [str(launcher), "--model-id", model, "--hostname", HOST, *flags]
    return Contender(name, command, {"NUM_SHARD": str(shards), "DEVICE": "cpu"})


@dataclass(frozen=True)
class Running:
    endpoint: Endpoint
    process: psutil.Process
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def pause(self) -> None:
        for process in self.family():
            process.suspend()

    def resume(self) -> None:
        for process in self.family():
            process.resume()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lets a paused server run."""
        before = set(self.family())
        self.resume()
        yield
        self.pause()
        if before - set(self.family()):
            raise BenchmarkError("a process of the server ended during its turn, so the figures would be wrong")

    def resident_bytes(self) -> int:
        """Pages that several of its processes share are counted once."""
        return sum(process.memory_full_info().pss for process in self.family())

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextmanager
def start(contender: Contender, model: str) -> Iterator[Running]:
    """Yields the server once it is ready."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [*contender.command, "--port", str(port)]
    env = {**os.environ, "DO_NOT_TRACK": "1", **contender.env}
    env.pop("API_KEY", None)
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
        endpoint = Endpoint(f"http://{HOST}:{port}", model, options=contender.fields)
        running = Running(endpoint, psutil.Process(process.pid), Path(log.name))
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BenchmarkError(f"{contender.name} did not start:\n{running.log()[-2000:]}")
                time.sleep(0.02)
            yield running
        finally:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                running.resume()
                process.terminate()
                process.wait(10)
            process.kill()
            process.wait()


def _healthy(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
