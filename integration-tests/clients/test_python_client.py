"""Where the Python client sends its key, when it tries again, and what a deployment inherits and keeps."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from checkpoints import edit_json
from harness import wait_until

import text_gen as mii
from text_gen.sdk import options, records, wire

ANSWER = [{"generated_text": "ok", "prompt_length": 1, "generated_length": 1, "finish_reason": "stop"}]
FULL = {"error": "It is full", "error_type": "overloaded"}


@pytest.fixture(autouse=True)
def private(tmp_path, monkeypatch):
    monkeypatch.setenv("MII_CACHE_PATH", str(tmp_path))
    monkeypatch.setenv("API_KEY", "inherited")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@contextlib.contextmanager
def scripted(answer=lambda _: (200, {}, ANSWER)):
    """Yields a URL, and the time and key of each POST to it. `answer` gets the number of those before."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {}, {"max_concurrent_requests": 2})

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            with lock:
                before = len(seen)
                seen.append((time.monotonic(), self.headers["authorization"]))
            self.reply(*answer(before))

        def reply(self, status, headers, body):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    lock = threading.Lock()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_url_gets_only_a_key_that_is_passed():
    with scripted() as (url, seen):
        for client in [mii.client(url), mii.Client(url), mii.client(url, api_key="passed")]:
            client("a")
        with pytest.raises(ValueError, match="line break") as error:
            mii.client(url, api_key="sesame\n")
    assert [key for _, key in seen] == [None, None, "Bearer passed"] and "sesame" not in str(error.value)


def test_a_key_follows_no_redirect():
    with scripted() as (other, seen), scripted(lambda _: (307, {"location": other}, "")) as (url, _):
        client = mii.client(url, api_key="passed")
        with pytest.raises(mii.RequestError, match=f"redirects to '{other}'"):
            client("a")
    assert not seen


def test_an_inherited_proxy_is_never_shown_a_key(monkeypatch):
    with scripted() as (proxy, seen):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        assert mii.client("http://llm.invalid")("a").response == ["ok"] and len(seen) == 1
    for url, key, is_local, may_use_proxy in [
        ("http://llm.invalid", "k", False, False),
        ("https://llm.invalid", "k", False, True),
        ("http://llm.invalid", None, True, False),
        ("http://127.0.0.2", None, False, False),
    ]:
        assert wire.settings(url, key, is_local=is_local)["trust_env"] == may_use_proxy


def test_retry_after_is_obeyed():
    with scripted(lambda before: (200, {}, ANSWER) if before else (503, {"retry-after": "2"}, FULL)) as (url, seen):
        assert mii.client(url)("a").response == ["ok"]
    (first, _), (second, _) = seen
    assert second - first >= 2


async def drain(pieces):
    return [piece async for piece in pieces]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.chat("a"),
        lambda client: client(["a"] * 50),
        lambda client: list(client.stream("a")),
        lambda client: asyncio.run(drain(client.astream("a"))),
    ],
    ids=["chat", "list", "stream", "astream"],
)
def test_a_pause_that_would_pass_max_wait_ends_the_call(call):
    for pause in ["3600", formatdate(time.time() + 3600, usegmt=True)]:
        with scripted(lambda _, pause=pause: (429, {"retry-after": pause}, FULL)) as (url, seen):
            client = mii.client(url)
            with pytest.raises(mii.RequestError, match="It is full") as error:
                call(client)
        assert len(seen) <= 2 and "max_wait" in error.value.__notes__[0]


def test_a_server_that_stays_full_is_given_up_on():
    with scripted(lambda _: (429, {}, FULL)) as (url, seen), pytest.raises(mii.RequestError, match="It is full"):
        mii.client(url, max_wait=1.5)("a")
    assert len(seen) == 2


def test_a_list_waits_for_as_long_as_its_own_prompts_fill_the_server():
    def answer(before):
        if before == 0:
            time.sleep(0.5)
        return (429, {}, FULL) if before == 1 else (200, {}, ANSWER)

    with scripted(answer) as (url, _):
        client = mii.client(url, max_wait=0)
        assert client(["a", "b", "c"]).response == ["ok"] * 3


def test_a_deployment_gets_the_inherited_key_and_its_log_survives_a_crash(tiny):
    def start():
        return mii.serve(tiny, deployment_name="n", port_number=0)

    with start() as client:
        assert httpx.get(f"{client.url}/info", trust_env=False).status_code == 401
        assert len(client("w1", max_new_tokens=1) + mii.client("n")("w1", max_new_tokens=1)) == 2
        log = Path((record := records.read("n")).log)
        wait_until(lambda: "Success" in log.read_text(), "the log")
        os.kill(record.process.pid, signal.SIGKILL)
    with pytest.raises(mii.StartError):
        mii.serve(tiny, deployment_name="n", dtype="int3")
    with start():
        assert "int3" in Path(f"{log}.1").read_text() and "Success" in Path(f"{log}.2").read_text()


def test_an_empty_inherited_key_stops_serve(tiny, monkeypatch):
    monkeypatch.setenv("API_KEY", "")
    with pytest.raises(mii.StartError, match="set but empty"):
        mii.serve(tiny, port_number=0).terminate_server()


@pytest.mark.parametrize("variable", ["TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE"])
def test_trust_remote_code_false_wins_over_the_environment(tiny, tmp_path, monkeypatch, variable):
    model, trace = shutil.copytree(tiny, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(f"open({str(trace)!r}, 'w').close()\n")
    edit_json(
        model / "config.json", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}
    )
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv(variable, "true")
    with pytest.raises(mii.StartError, match="--trust-remote-code"):
        mii.pipeline(model, trust_remote_code=False)
    assert not trace.exists()


def test_other_arguments_win_over_variables_of_other_names(monkeypatch):
    for name, value in {"SHARDED": "true", "DEVICE": "cpu", "TEXT_GEN_RAY_ADDRESS": "auto"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert options.plan("a/b", {}).variables == {}
    variables = options.plan("a/b", {"tensor_parallel": 1, "device_map": 1}).variables
    assert variables == {"SHARDED": "", "DEVICE": "", "TEXT_GEN_RAY_ADDRESS": "", "CUDA_VISIBLE_DEVICES": "1"}
