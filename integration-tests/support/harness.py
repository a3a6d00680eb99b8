"""Runs the installed product as a user would, and talks to it over HTTP."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

CHECKOUT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCHER = Path(sys.executable).with_name("text-gen-launcher")
# Generous, since the first start downloads the model and CI shares its cores. Nothing that works waits this long.
START_SECONDS = 180
DEADLINE_SECONDS = 120


def _with_sitecustomize(folder):
    paths = [str(Path(__file__).with_name(folder)), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


# A server with this `env` finds GPUs, which the CPU plays.
STAND_IN_GPU = _with_sitecustomize("stand_in_gpu")
# With this one, a test can make its shards crash or wait.
FAULTY = _with_sitecustomize("faulty_shard")
# With this one, --ray-address finds a cluster of one host, which is this one on loopback.
STAND_IN_RAY = _with_sitecustomize("stand_in_ray")


class Server:
    """A launcher and its children. As a context manager it waits until they are ready, and always ends them.

    With `wait=False` it only starts them, for tests of what happens before that. An `env` value of None unsets.
    """

    def __init__(self, *flags, model=SMOL, env=None, wait=True, launcher=LAUNCHER, cwd=None):
        flags = [str(flag) for flag in flags]
        port = [] if "--port" in flags else ["--port", "0"]
        self.command = [str(launcher), *(["--model-id", str(model)] if model else []), *port, *flags]
        env = {**os.environ, "HOSTNAME": None, "LOG_LEVEL": None, "API_KEY": None, **(env or {})}
        self.env = {name: str(value) for name, value in env.items() if value is not None}
        self._wait = wait
        self._cwd = cwd
        self._lines = []
        self.url = None
        self.client = None

    def __enter__(self):
        self.process = subprocess.Popen(
            self.command,
            env=self.env,
            cwd=self._cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # A group of its own, as a shell gives it, so that a test can send it a terminal's Ctrl-C.
            process_group=0,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            if self._wait:
                self.wait_until_ready()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, kind, *_):
        if self.client:
            self.client.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.wait_for_exit()
        self.process.stdout.close()
        if kind:
            print(f"--- {' '.join(self.command)}\n{self.log}", file=sys.stderr)

    def _read_log(self):
        for line in self.process.stdout:
            self._lines.append(line)

    @property
    def log(self):
        """All that the launcher has printed so far, on either stream."""
        return "".join(self._lines)

    def wait_for_log(self, pattern, seconds=DEADLINE_SECONDS):
        """Returns the first match of a regular expression in the log."""
        wait_until(lambda: not self._reader.is_alive() or re.search(pattern, self.log), f"{pattern!r}", seconds)
        match = re.search(pattern, self.log)
        assert match, f"the launcher ended without logging {pattern!r}"
        return match

    def wait_until_ready(self):
        self.url = self.wait_for_log(r"Ready at (\S+)", START_SECONDS)[1]
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, timeout=DEADLINE_SECONDS, limits=limits, trust_env=False)

    def wait_for_exit(self, seconds=DEADLINE_SECONDS):
        """Returns the launcher's exit status. The log is then complete."""
        status = self.process.wait(seconds)
        self._reader.join(seconds)
        return status

    def children(self):
        """Process ids by role: "router", "prepare", "shard 0" and so on."""
        roles = {}
        for pid in Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if "--rank" in words:
                    roles[f"shard {words[words.index('--rank') + 1]}"] = int(pid)
                elif "--listener-fd" in words:
                    roles["router"] = int(pid)
                elif "prepare" in words:
                    roles["prepare"] = int(pid)
        return roles

    def metrics(self):
        """The samples of `/metrics`, by their names without `tgi_`."""
        lines = self.client.get("/metrics").text.splitlines()
        samples = (line.removeprefix("tgi_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def generate(self, inputs, **parameters):
        """The body of a successful `/generate`."""
        response = self.client.post("/generate", json={"inputs": inputs, "parameters": parameters})
        assert response.status_code == 200, response.text
        return response.json()

    def generate_stream(self, inputs, **parameters):
        """The events of `/generate_stream`, as they arrive."""
        return self.stream("/generate_stream", {"inputs": inputs, "parameters": parameters})

    def accepted_stream(self, inputs, **parameters):
        """As `generate_stream`, but returns only when the router has the request. That needs no running shard."""
        events = self._events("/generate_stream", {"inputs": inputs, "parameters": parameters})
        next(events)
        return events

    def stream(self, path, body):
        """Posts `body` and yields each event's JSON, or the text "[DONE]". Closing the iterator disconnects."""
        events = self._events(path, body)
        next(events)
        yield from events

    def _events(self, path, body):
        """Yields None first, at the headers."""
        with self.client.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            yield None
            # Not iter_lines, which also splits at separators that JSON leaves unescaped, such as U+2028.
            pending = b""
            for chunk in response.iter_bytes():
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        data = line.removeprefix(b"data:").strip().decode()
                        yield data if data == "[DONE]" else json.loads(data)


def wait_until(condition, what, seconds=DEADLINE_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.01)
    return value


def options_of(pid):
    """What the launcher gave to one of its Python children."""
    return json.loads(Path(f"/proc/{pid}/fd/0").read_text())


def is_running(pid):
    """A zombie does not count: in a container, nothing may reap an orphan."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
