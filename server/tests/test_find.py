"""Finding a model: in a folder, on a stand-in Hub on loopback, and in the cache."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from text_gen.checkpoint.find import find
from text_gen.errors import Failure

MODEL = "owner/tiny"
TOKEN = "hf_made_up"
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "chat_template.jinja": b"hello",
    "model.safetensors.index.json": b'{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}',
    "one.safetensors": b"1" * 3000,
    "two.safetensors": b"2" * 5000,
}
UNNEEDED = {"consolidated.safetensors": b"x", "pytorch_model.bin": b"y", "onnx/model.onnx": b"z"}


def save(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        if content is not None:
            (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("spelling", ["my model", "my model/", "./my model", "~/my model", "link"])
def test_a_folder_is_found_however_it_is_spelled(tmp_path, monkeypatch, spelling):
    folder = save(tmp_path / "my model", NEEDED)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    found = find(spelling)
    assert found.folder.is_absolute() and found.folder.samefile(folder)
    assert (found.id, found.sha) == (spelling.rstrip("/"), None)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "no config.json; it is empty"),
        ({"adapter_config.json": b"{}"}, "no config.json; it holds adapter_config.json"),
        (NEEDED | {"model.safetensors.index.json": None}, "neither model.safetensors nor"),
        (NEEDED | {"tokenizer.json": None}, "no tokenizer.json"),
        (NEEDED | {"two.safetensors": None}, "names two.safetensors, which it does not have"),
        (NEEDED | {"model.safetensors.index.json": b"{"}, "index.json: Expecting"),
        (NEEDED | {"model.safetensors.index.json": b"[]"}, "no weight_map"),
    ],
)
def test_an_incomplete_folder_is_refused_with_what_it_lacks(tmp_path, files, words):
    with pytest.raises(Failure, match=words):
        find(str(save(tmp_path / "model", files)))


def test_a_path_that_is_no_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(Failure, match=r"Cannot open the folder .*absent: no such file"):
        find(str(tmp_path / "absent"))
    with pytest.raises(Failure, match=r"Cannot open the folder .*: not a directory"):
        find(__file__)


class Hub(ThreadingHTTPServer):
    """The two routes that a download uses, for one model."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home = home
        self.sha = "a" * 40
        self.files = NEEDED | UNNEEDED
        self.refusals = {}
        self.requests = []

    def run(self, *arguments, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home), "HF_TOKEN": TOKEN}
        command = [sys.executable, "-m", "text_gen", *arguments]
        return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=120)

    def prepare(self, *arguments, **variables):
        return [json.loads(line) for line in self.run("prepare", MODEL, *arguments, **variables).stdout.splitlines()]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        status, code = next((refusal for part, refusal in hub.refusals.items() if part in self.path), (200, ""))
        if self.path.startswith(f"/{MODEL}/resolve/"):
            body = hub.files[self.path.split("/", 5)[5]]
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": MODEL, "sha": hub.sha, "siblings": siblings}).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", hub.sha)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def test_only_the_needed_files_are_downloaded_and_then_no_hub_is_needed(hub, tmp_path):
    cache = ("--huggingface-hub-cache", str(tmp_path / "elsewhere"))
    *events, prepared = hub.prepare(*cache)
    folder = Path(prepared["folder"])
    assert folder.is_relative_to(tmp_path / "elsewhere") and (prepared["id"], prepared["sha"]) == (MODEL, hub.sha)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == NEEDED
    assert {"event": "progress", "task": "Downloading two.safetensors", "done": 5000, "total": 5000} in events

    hub.requests.clear()
    assert hub.prepare(*cache, HF_HUB_OFFLINE="1") == [prepared]
    assert hub.prepare(*cache, "--revision", hub.sha) == [prepared]
    assert hub.requests == []

    hub.refusals["/"] = (503, "")
    *_, warning, last = hub.prepare(*cache)
    assert last == prepared and "cached copy" in warning["message"] and "503" in warning["message"]


def test_a_new_commit_replaces_the_old_only_once_it_is_complete(hub):
    old = hub.run("download-weights", MODEL).stdout.strip()
    assert Path(old).name == hub.sha

    hub.sha, hub.files["two.safetensors"] = "b" * 40, b"new"
    hub.refusals["two.safetensors"] = (403, "")
    assert hub.prepare()[-1]["folder"] == old
    assert hub.prepare(HF_HUB_OFFLINE="1")[-1]["folder"] == old

    hub.refusals.clear()
    assert hub.prepare()[-1]["sha"] == hub.sha
    assert Path(hub.prepare(HF_HUB_OFFLINE="1")[-1]["folder"], "two.safetensors").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("route", "status", "code", "words"),
    [
        ("/api/", 401, "RepoNotFound", "needs a valid token"),
        ("/resolve/", 403, "GatedRepo", "access has not been granted"),
        ("/api/", 404, "RepoNotFound", "it is not a folder, and the Hub has no such model"),
        ("/api/", 404, "RevisionNotFound", "no branch, tag or commit main"),
    ],
)
def test_each_refusal_by_the_hub_gets_its_own_short_message(hub, route, status, code, words):
    hub.refusals[route] = (status, code)
    result = hub.run("download-weights", MODEL)
    assert result.returncode == 1 and words in result.stderr
    assert len(result.stderr.splitlines()) == 3 and TOKEN not in result.stderr


def test_offline_with_an_empty_cache_says_how_to_fill_it(hub):
    [failure] = hub.prepare(HF_HUB_OFFLINE="1")
    assert "HF_HUB_OFFLINE" in failure["why"] and f"download-weights {MODEL}" in failure["remedy"]
    assert hub.requests == []
