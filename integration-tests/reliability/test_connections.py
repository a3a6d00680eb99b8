"""More connections than the server holds: idle ones make room, and busy ones are never cut off."""

import contextlib
import http.client
import json
import os
import resource
import select
import signal
import socket

import httpx
import pytest
from harness import LAUNCHER, Server, wait_until

# The server keeps 128 files for other uses, and holds 32 connections besides the busy ones.
FILES, BUSY, OPEN = 136, 8, 40
BODY = {"inputs": "w1", "parameters": {"max_new_tokens": 2}}
HEAD = "POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: 100\r\n\r\n"


@pytest.fixture(scope="module")
def narrow(tiny, tmp_path_factory):
    """No connection times out here, so only making room can close one."""
    wrapper = tmp_path_factory.mktemp("connections") / "launcher"
    wrapper.write_text(f'#!/bin/sh\nulimit -n {FILES}\nexec "{LAUNCHER}" "$@"\n')
    wrapper.chmod(0o700)
    with Server("--client-timeout", 3600, model=tiny, launcher=wrapper) as server:
        yield server


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def connect(stack, server, text=""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60))
    connection.sendall(text.encode())
    return connection


def begin(stack, server, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port, timeout=60)
    stack.callback(connection.close)
    connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    return connection


def call(server, method, path):
    """On a new connection."""
    return httpx.request(method, server.url + path, json=BODY, timeout=60, trust_env=False)


def is_closed(connection):
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def test_4300_silent_connections_keep_out_neither_probes_nor_work(server, stack):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 5000), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    silent = [connect(stack, server) for _ in range(4300)]
    assert (call(server, "GET", "/live").status_code, call(server, "POST", "/generate").status_code) == (200, 200)
    closed = [is_closed(connection) for connection in silent]
    assert all(closed[:100]) and not any(closed[300:])


@pytest.mark.parametrize(
    ("text", "last_status"),
    [("GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n", b"200"), (HEAD[:30], b"429"), (HEAD + "{", b"429")],
    ids=["after a reply", "in the headers", "in the body"],
)
def test_a_connection_that_has_gone_quiet_makes_room(narrow, stack, text, last_status):
    first, *_, last = (connect(stack, narrow, text) for _ in range(OPEN + 20))
    assert call(narrow, "POST", "/generate").status_code == 200
    said = first.makefile("rb").read()
    assert (said.count(b"HTTP/1.1"), said.split()[1], is_closed(last)) == (1, last_status, False)


def test_a_request_that_makes_room_is_told_so_in_the_shape_of_its_api(narrow, stack):
    first, *_ = (connect(stack, narrow, HEAD.replace("/generate", "/v1/messages") + "{") for _ in range(OPEN + 20))
    said = json.loads(first.makefile("rb").read().partition(b"\r\n\r\n")[2])
    assert (said["type"], said["error"]["type"]) == ("error", "rate_limit_error")


def test_a_reply_that_is_read_slowly_is_not_cut_off(narrow, stack):
    # Far more than the sockets' buffers hold.
    reply = begin(stack, narrow, "/tokenize", {"inputs": "w1 " * 300_000}).getresponse()
    silent = [connect(stack, narrow) for _ in range(OPEN + 20)]
    wait_until(lambda: is_closed(silent[10]), "room to be made")
    assert len(json.load(reply)) == 300_000


def test_when_all_are_busy_work_gets_429_and_probes_an_answer(narrow, stack):
    shard = narrow.children()["shard 0"]
    os.kill(shard, signal.SIGSTOP)
    try:
        streams = [begin(stack, narrow, "/generate_stream", BODY).getresponse() for _ in range(BUSY)]
        for _ in range(OPEN):
            connect(stack, narrow)
        assert call(narrow, "GET", "/live").status_code == 200
        for path in ["/generate", "/v1/completions", "/v1/responses", "/v1/messages", "/mii/any"]:
            refusal = call(narrow, "POST", path)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            narrow.wait_for_log(f"Refused: .*{BUSY} connections.*{refusal.headers['x-request-id']}")
    finally:
        os.kill(shard, signal.SIGCONT)
    assert all(b'"generated_text":"' in stream.read() for stream in streams)
    assert call(narrow, "POST", "/generate").status_code == 200
