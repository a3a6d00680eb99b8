"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "owner/tiny"
TOKEN = "hf_made_up"
UNNEEDED = {"consolidated.safetensors": b"x", "pytorch_model.bin": b"y", "onnx/model.onnx": b"z"}


class Hub(ThreadingHTTPServer):
    """The two routes that a download uses, for one model."""

    def __init__(self, home, needed):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home = home
        self.sha = "a" * 40
        self.needed = needed
        self.files = needed | UNNEEDED
        self.serves_ranges = True
        self.breaks_off = None
        self.sizes = {}
        self.downloaded = []
        self.refusals = {}
        self.headers = {}
        self.before_reply = lambda request: None
        self.requests = []
        self.authorizations = set()

    def command(self, *arguments, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home), "HF_TOKEN": TOKEN}
        return {"args": [Path(sys.executable).with_name("text-gen-server"), *arguments], "env": env | variables}

    def run(self, *arguments, **variables):
        return subprocess.run(**self.command(*arguments, **variables), capture_output=True, text=True, timeout=120)

    def prepare(self, options=None, **variables):
        """The events of the launcher's first child, given these fields of `CheckOptions`."""
        command = self.command(**variables) | {"args": [sys.executable, "-m", "text_gen", "prepare"]}
        with tempfile.TemporaryDirectory() as scratch:
            given = json.dumps({"model": MODEL, "device": "auto", "run_directory": scratch} | (options or {}))
            result = subprocess.run(**command, input=given, capture_output=True, text=True, timeout=120)
        return [json.loads(line) for line in result.stdout.splitlines()]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, None
        hub.requests.append(self.path)
        hub.before_reply(self)
        hub.authorizations.add(self.headers["Authorization"])
        status, code = next((refusal for part, refusal in hub.refusals.items() if part in self.path), (200, ""))
        if self.path.startswith(f"/{MODEL}/resolve/"):
            name = self.path.split("/", 5)[5]
            body = hub.files[name]
        else:
            siblings = [
                {"rfilename": name, "size": hub.sizes.get(name, len(content))} for name, content in hub.files.items()
            ]
            body = json.dumps({"id": MODEL, "sha": hub.sha, "siblings": siblings}).encode()
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        etag = hashlib.sha256(body).hexdigest()
        if status == 200 and span and hub.serves_ranges:
            start, end = int(span[1]), int(span[2] or len(body) - 1)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end}/{len(body)}")
            body = body[start : end + 1]
        else:
            self.send_response(status)
            body = body if status == 200 else b'{"error": "refused"}'
        for header in hub.headers.items():
            self.send_header(*header)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", hub.sha)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            if name and not span:
                hub.downloaded.append(name)
            if name and not span and name == hub.breaks_off:
                body, hub.breaks_off = body[: len(body) // 2], None
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(home, folder):
    with Hub(home, {path.name: path.read_bytes() for path in folder.iterdir()}) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
