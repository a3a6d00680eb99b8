"""`text-gen-server bench`, against the real server and against others that answer in their own ways."""

import contextlib
import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from typer.testing import CliRunner

from text_gen.cli import app

SMALL = ["--concurrency", "1,3", "--requests", "2", "--prompt-words", "9", "--max-tokens", "5"]


def bench(*arguments):
    return CliRunner().invoke(
        app,
        ["bench", *map(str, arguments)],
        env={"API_KEY": "of another server", "BENCH_API_KEY": None},
        catch_exceptions=False,
    )


@pytest.fixture
def other_server():
    """Answers each POST with the next of `replies`, whole and not chunked, and keeps what it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            status, events = server.replies.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write("".join(f"data:{json.dumps(event)}\r\n\r\n" for event in events).encode())

        def handle(self):
            # When one stream fails, the client drops the others.
            with contextlib.suppress(ConnectionError):
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def chat_events(*words, finished=True):
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words)]
    end = [{"choices": [{"delta": {}, "finish_reason": "stop"}]}] * finished
    return [*({"choices": [{"delta": delta}]} for delta in deltas), *end]


@pytest.mark.parametrize("chat", [False, True])
def test_a_sweep_gives_a_table_json_and_a_chart(server, tmp_path, chat):
    address = f"127.0.0.1:{server.client.base_url.port}/v1/"
    result = bench(address, *SMALL, *["--chat"] * chat, "--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg")
    assert result.exit_code == 0, result.output
    levels = json.loads((tmp_path / "a.json").read_text())["levels"]
    assert [(level["streams"], level["requests"], level["tokens_out"]) for level in levels] == [(1, 2, 5), (3, 6, 5)]
    for level, row in zip(levels, result.stdout.splitlines()[2:], strict=True):
        assert level["tokens_in"] > 30 if chat else 9 <= level["tokens_in"] <= 11
        assert 0 < level["first_token_median"] < level["request_median"]
        assert row.split("|")[2].strip() == f"{level['tokens_a_second']:.1f}"
    assert "Output tokens a second" in (tmp_path / "a.svg").read_text()


def test_a_server_with_a_key_a_prefix_and_no_usage(other_server, tmp_path):
    other_server.replies = [(200, chat_events("a", "b", "c"))] * 9
    flags = ["--chat", "--no-ignore-eos", "--model", "m", "--api-key", "k3y", "--json", tmp_path / "a.json"]
    assert bench(f"{other_server.url}/llm/v1", *SMALL, *flags).exit_code == 0
    written = (tmp_path / "a.json").read_text()
    assert [(level["tokens_in"], level["tokens_out"]) for level in json.loads(written)["levels"]] == [(None, 3)] * 2
    assert "k3y" not in written
    assert {(path, key) for path, key, _ in other_server.seen} == {("/llm/v1/chat/completions", "Bearer k3y")}
    assert not any("ignore_eos" in body for *_, body in other_server.seen)
    assert len({body["messages"][0]["content"] for *_, body in other_server.seen}) == 9


def test_the_key_of_the_users_own_server_is_not_sent(other_server):
    other_server.replies = [(200, chat_events("a"))] * 9
    assert bench(other_server.url, *SMALL, "--chat", "--model", "m").exit_code == 0
    assert {key for _, key, _ in other_server.seen} == {None}


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ((429, ["busy"]), "answered 429"),
        ((200, [{"error": "lost"}]), "ended with an error: 'lost'"),
        ((200, chat_events("a", finished=False)), "closed unfinished, after 1 tokens"),
        ((200, [7]), "no JSON object"),
    ],
)
def test_a_failure_keeps_the_levels_before_it(other_server, tmp_path, reply, why):
    other_server.replies = [(200, chat_events("a"))] * 3 + [reply] * 6
    result = bench(other_server.url, *SMALL, "--chat", "--model", "m", "--json", tmp_path / "a.json")
    assert result.exit_code == 1 and "among 3 streams" in result.stderr and why in result.stderr
    assert [level["streams"] for level in json.loads((tmp_path / "a.json").read_text())["levels"]] == [1]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--concurrency", "1,0"], "whole numbers from 1 up"),
        (["--chart", "a.txt"], "names no format"),
        (["--json", "no/such/folder.json"], "Cannot write"),
        (["--api-key", "a\r\nb: c"], "printable ASCII"),
    ],
)
def test_bad_options_are_refused_before_any_request(other_server, flags, said):
    result = bench(other_server.url, "--model", "m", *flags)
    assert result.exit_code == 1 and said in result.stderr and not other_server.seen


def test_a_bad_address_says_why():
    assert "must be http or https" in bench("ftp://127.0.0.1").stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = bench(f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 1 and "the connection to http://127.0.0.1" in result.stderr
