"""What a client and an operator see of a request: its id, its line in the log, and when to try again."""

import gzip
import json
import os
import re
import signal
import socket

import httpx
import pytest
from harness import Server, wait_until

KEY = "sesame"
BODY = {"inputs": "w1", "parameters": {"max_new_tokens": 2}}
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def logged(tiny):
    with Server("--json-output", "--max-concurrent-requests", 1, model=tiny, env={"API_KEY": KEY}) as server:
        server.client.headers["authorization"] = f"Bearer {KEY}"
        yield server


def records(server):
    """All that the requests so far have logged, since the log is in order."""
    server.wait_for_log(server.client.post("/generate", json=BODY).headers["x-request-id"])
    return [json.loads(line)["fields"] for line in server.log.splitlines()]


def lines_of(server, reply):
    return [fields for fields in records(server) if fields.get("request_id") == reply.headers["x-request-id"]]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_each_request_has_an_id_of_its_own_in_its_reply_and_its_log_line(logged, path):
    replies = [logged.client.post(path, json=BODY) for _ in range(2)]
    assert [[fields["message"] for fields in lines_of(logged, reply)] for reply in replies] == [["Success"]] * 2
    assert logged.client.get("/live").headers["x-request-id"]


def test_a_clients_id_is_kept_as_text_if_it_is_sane(logged):
    for given in ["007", "true", "Root=1-5f;a/b", "a" * 128]:
        reply = logged.client.post("/generate", json=BODY, headers={"x-request-id": given})
        assert reply.headers["x-request-id"] == given and len(lines_of(logged, reply)) == 1
    for given in [b"", b"a b", b"a\tstatus=200", b'"a', b"\xc2\x9b2J", b"a" * 129]:
        reply = logged.client.post("/generate", json=BODY, headers={b"x-request-id": given})
        assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "options", "status", "cause"),
    [
        ("/generate", {"content": "{zq", "headers": JSON}, 400, "not JSON"),
        ("/v1/completions", {"json": {"prompt": "zq", "max_tokens": "zq"}}, 400, "wrong type"),
        ("/v1/completions", {"json": {"prompt": "zq", "logit_bias": {"zq": 1}}}, 400, "logit_bias"),
        ("/generate?zq", {"json": BODY, "headers": {"authorization": "Bearer zq"}}, 401, "key is wrong"),
        ("/generate", {"json": BODY, "headers": {"authorization": ""}}, 401, "key is missing"),
        ("/zq", {}, 404, "Not Found"),
        ("/info", {}, 405, "Not Allowed"),
        ("/generate", {"json": {"inputs": "zq" * 1_000_001}}, 413, "--payload-limit"),
        ("/generate", {"json": BODY, "headers": {"content-type": "zq"}}, 415, "Content-Type"),
        ("/generate", {"json": {"inputs": "zq", "parameters": {"top_p": 2}}}, 422, "top_p"),
        ("/mii/zq", {"json": {"prompts": "zq", "zq": 1}}, 422, "unknown"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_leaves_one_line_with_its_cause_and_none_of_the_request(logged, path, options, status, cause):
    reply = logged.client.post(path, **options)
    [line] = lines_of(logged, reply)
    assert (reply.status_code, line["status"], cause in line["message"]) == (status, status, True), line
    assert "zq" not in json.dumps(line) and KEY not in logged.log


def test_what_is_not_http_is_logged_too(logged):
    with socket.create_connection(("127.0.0.1", httpx.URL(logged.url).port), 60) as connection:
        connection.sendall(b"zq\0\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 400")
    logged.wait_for_log("Refused: the request cannot be read as HTTP")


def test_a_flood_of_refusals_is_counted_and_hides_no_other(logged):
    def told():
        lines = [fields for fields in records(logged)[before:] if fields.get("status") == 405]
        return sum(fields.get("count", 1) for fields in lines) == 400 and lines

    before = len(records(logged))
    for _ in range(400):
        logged.client.get("/generate")
    assert len(lines_of(logged, logged.client.get("/absent"))) == 1
    assert any("count" in fields for fields in wait_until(told, "all to be counted"))


def test_a_compressed_body_is_named(logged):
    content = gzip.compress(json.dumps(BODY).encode())
    for headers in [JSON | {"content-encoding": "gzip"}, JSON]:
        reply = logged.client.post("/generate", content=content, headers=headers)
        assert reply.status_code == 415 and re.search("compressed: .*gzip", reply.json()["error"])
    assert logged.client.post("/generate", json=BODY, headers={"content-encoding": "identity"}).status_code == 200


def test_503_says_when_to_try_again_on_every_api(tiny):
    with Server(model=tiny) as server:
        shard = server.children()["shard 0"]
        os.kill(shard, signal.SIGSTOP)
        try:
            stream = server.accepted_stream("w1", max_new_tokens=1)
            server.process.terminate()
            probe = wait_until(lambda: (reply := server.client.get("/health")).is_error and reply, "the drain")
            paths = ["/generate", "/v1/chat/completions", "/mii/any", "/invocations", "/vertex"]
            replies = [server.client.get("/info"), *(server.client.post(path, json=BODY) for path in paths)]
        finally:
            os.kill(shard, signal.SIGCONT)
        list(stream)
        server.wait_for_exit()
    assert {(reply.status_code, reply.headers["retry-after"]) for reply in [probe, *replies]} == {(503, "5")}
    assert [server.log.count(reply.headers["x-request-id"]) for reply in [probe, *replies]] == [0] + [1] * 6
