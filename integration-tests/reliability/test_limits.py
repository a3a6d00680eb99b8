"""Clients that send too much, too slowly or not at all, and clients that leave."""

import contextlib
import json
import os
import select
import signal
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from harness import LAUNCHER, Server, wait_until

COUNTING = "Counting: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
HEAD = "POST {} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n"
PERMITS = 4


@pytest.fixture(scope="module")
def small(smol_folder):
    """Few permits, a small cache and little patience."""
    flags = ["--max-concurrent-requests", PERMITS, "--max-batch-size", 2, "--max-batch-total-tokens", 4096]
    with Server(*flags, "--client-timeout", 4, model=smol_folder) as server:
        yield server


def connect(server, text="", receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(text.encode())
    return connection


def request(path, body):
    return HEAD.format(path, len(json.dumps(body))) + json.dumps(body)


def read_all(connection):
    with connection:
        return connection.makefile("rb").read().decode()


def wait_for_load(server, running, queued):
    def has_it():
        metrics = server.metrics()
        return (metrics["batch_current_size"], metrics["queue_size"]) == (running, queued)

    wait_until(has_it, f"{running} running and {queued} queued")


def assert_all_is_free(server):
    wait_for_load(server, 0, 0)
    wait_until(lambda: server.metrics()["kv_cache_usage"] == 0, "the cache to be free")
    body = {"prompt": "a", "n": PERMITS, "max_tokens": 1}
    assert server.client.post("/v1/completions", json=body).status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"prompt": "' + "a" * 2_000_000 + '"}', 413, "at most 2000000 bytes"),
        ('{"prompt": "a", "x": ' + "[" * 60_000, 400, "nested at most 127 deep"),
        (json.dumps({"prompt": [[0]] * 65_535}), 413, "at most 65536 lists and objects"),
        (json.dumps({"prompt": '"[{\\' * 70_000}), 400, "at most 8191 tokens"),
        (json.dumps({"prompt": "a " * 9000}), 400, "at most 8191 tokens. Given: 9001"),
        (json.dumps({"prompt": "é " * 200_000}), 400, "at most 8191 tokens. Given: more than 16382"),
        (json.dumps({"prompt": "a", "stop": ["a"] * 33}), 400, "at most 32 strings"),
        (json.dumps({"prompt": "a", "stop": "a" * 4097}), 400, "at most 4096 bytes"),
        (json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(16_385), 1)}), 400, "at most 16384 tokens"),
        (
            json.dumps({"prompt": "a", "response_format": {"type": "regex", "value": "(a{999}){999}&" * 999 + "("}}),
            400,
            "cannot be enforced",
        ),
    ],
    ids=["body", "nesting", "lists", "brackets in a text", "prompt", "huge prompt", "stops", "stop", "biases", "regex"],
)
def test_past_a_limit_comes_an_error_that_states_it(server, body, status, cause):
    response = server.client.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert (response.status_code, cause in response.text) == (status, True), response.text[:500]


def test_headers_that_are_too_large_get_431(server):
    assert server.client.get("/health", headers={"cookie": "a" * 30_000}).status_code == 200
    assert server.client.get("/health", headers={"cookie": "a" * 66_000}).status_code == 431


def test_slow_headers_and_bodies_get_408_and_silence_gets_nothing(small):
    texts = ["POST /generate HTTP/1.1\r\nhost:", HEAD.format("/generate", 100) + "{", ""]
    headers, body, silent = map(read_all, [connect(small, text) for text in texts])
    assert headers.startswith("HTTP/1.1 408") and "the headers must arrive within 4 s" in headers
    assert body.startswith("HTTP/1.1 408") and "the body must arrive within 4 s" in body
    assert silent == ""


def test_bodies_that_are_half_sent_share_a_bounded_room(server):
    half = HEAD.format("/tokenize", 2_000_000) + " " * 1_900_000
    large = {"inputs": "a", "padding": " " * 1_990_000}
    with contextlib.ExitStack() as stack:
        senders = [stack.enter_context(connect(server, half)) for _ in range(146)]

        def is_full():
            # Bodies that overflow it together are all refused, which can leave room. So those are sent again.
            for index, sender in enumerate(senders):
                if select.select([sender], [], [], 0)[0]:
                    senders[index] = stack.enter_context(connect(server, half))
                    sender.close()
            return server.client.post("/tokenize", json=large).status_code == 429

        wait_until(is_full, "the room to fill")
        assert server.generate(COUNTING, max_new_tokens=4)["generated_text"] == " 13,"
    wait_until(lambda: server.client.post("/tokenize", json=large).status_code == 200, "the room to empty")


def test_huge_prompts_hold_up_no_other_while_they_are_tokenized(server):
    huge = {"inputs": " ".join(map(str, range(60_000))), "parameters": {"truncate": 1, "max_new_tokens": 1}}
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(server.client.post, "/generate", json=huge) for _ in range(6)]
        wait_until(lambda: any(reply.done() for reply in replies), "the first reply")
        assert server.client.post("/tokenize", json={"inputs": "a"}).status_code == 200
        assert sum(reply.done() for reply in replies) <= 3
        assert {reply.result().status_code for reply in replies} == {200}


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_with_a_full_queue_probes_pass_and_clients_that_leave_free_everything(small, path):
    before, shard = small.metrics(), small.children()["shard 0"]
    with contextlib.ExitStack() as stack:
        for _ in range(PERMITS):
            stack.enter_context(
                connect(small, request(path, {"inputs": COUNTING, "parameters": {"max_new_tokens": 2000}}))
            )
        wait_for_load(small, 2, PERMITS - 2)
        os.kill(shard, signal.SIGSTOP)
        try:
            assert small.client.post(path, json={"inputs": "a"}).status_code == 429
            assert [small.client.get(probe).status_code for probe in ["/health", "/live"]] == [200, 200]
            stack.close()
            wait_for_load(small, 0, 0)
            sent = small.metrics()['batch_inference_count{method="decode"}']
        finally:
            os.kill(shard, signal.SIGCONT)
    assert_all_is_free(small)
    after = small.metrics()
    assert after['batch_inference_count{method="decode"}'] == sent
    assert after['request_failure{err="dropped"}'] - before['request_failure{err="dropped"}'] == PERMITS


def test_a_request_that_waits_does_not_hold_its_parsed_body(small):
    router = psutil.Process(small.children()["router"])
    before, body = router.memory_info().rss, {"inputs": COUNTING, "parameters": {"max_new_tokens": 2000}}
    with contextlib.ExitStack() as stack:
        for _ in range(PERMITS):
            stack.enter_context(connect(small, request("/", body | {"unknown": [0] * 660_000})))
        wait_for_load(small, 2, PERMITS - 2)
        assert router.memory_info().rss - before < 50 << 20
    assert_all_is_free(small)


def test_a_client_that_never_reads_loses_its_connection_and_its_place(small):
    dropped = small.metrics()['request_failure{err="dropped"}']
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "logprobs": 20, "stream": True}
    with connect(small, request("/v1/completions", body), receive_buffer=1024):
        wait_for_load(small, 1, 0)
        assert small.generate(COUNTING, max_new_tokens=4)["generated_text"] == " 13,"
        wait_until(lambda: small.metrics()['request_failure{err="dropped"}'] > dropped, "the cancel")
    assert_all_is_free(small)


def open_files(pids):
    files = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            files.add((link, link.readlink()))
    return files


def test_thousands_of_different_requests_leave_memory_and_open_files_flat(tiny):
    def ask(number):
        prompt = [3 + number // 10**place % 10 for place in range(4)] * 10
        body = {"prompt": prompt, "max_tokens": 2, "stream": number % 2 == 0}
        with connect(server, request("/v1/completions", body).replace("HTTP/1.1", "HTTP/1.0")) as connection:
            assert read_all(connection).split()[1] == "200"

    def memory_after(numbers):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, numbers))
        # A client sees its reply end a moment before the router lets go of the socket.
        wait_until(lambda: open_files(pids) <= at_start, "all that the requests opened to be closed", seconds=20)
        return [psutil.Process(pid).memory_info().rss for pid in pids]

    with Server("--max-batch-total-tokens", 1024, model=tiny) as server:
        pids = [server.process.pid, *(server.children()[role] for role in ["router", "shard 0"])]
        at_start = open_files(pids)
        uses = zip(memory_after(range(1500)), memory_after(range(1500, 4500)), strict=True)
    for memory, later_memory in uses:
        # Less than a prompt and its settings would take, for each request.
        assert later_memory - memory < 3000 * 400


def test_a_log_that_nobody_reads_stops_nothing(tiny):
    command = [LAUNCHER, "--model-id", tiny, "--port", "0", "--max-total-tokens", "64"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "HOSTNAME": ""}) as launcher:
        try:
            url = next(line for line in launcher.stdout if "Ready at" in line).split()[-4]
            # A pipe holds 64 KiB, and each sequence logs some 300 bytes. There are two pipes to fill.
            body = {"prompt": ["a"] * 8, "n": 16, "max_tokens": 1}
            for _ in range(6):
                assert httpx.post(f"{url}/v1/completions", json=body, timeout=60, trust_env=False).status_code == 200
            launcher.terminate()
            assert launcher.wait(60) == 0
        finally:
            launcher.kill()


def test_sockets_and_shared_memory_are_private(tiny):
    with Server("--num-shard", 2, model=tiny) as server:
        for pid in server.children().values():
            process = psutil.Process(pid)
            listening = [one.laddr for one in process.net_connections("all") if one.status == "LISTEN"]
            assert {address.port for address in listening} <= {httpx.URL(server.url).port}
            for path in {one.laddr for one in process.net_connections("unix")} - {""}:
                assert any(stat.S_IMODE(folder.stat().st_mode) == 0o700 for folder in Path(path).parents), path
            assert not [one for one in process.memory_maps() if one.path.startswith("/dev/shm")]
        assert "memfd:text-gen" in Path(f"/proc/{server.children()['shard 1']}/maps").read_text()


def test_a_requests_text_reaches_no_log_header_or_metric(server):
    text = 'zq\r\nx-zq: 1\x1b[2J"} 1\n'
    bodies = [
        {"prompt": text, "model": text, "stop": text, "max_tokens": 1, "user": text},
        {"prompt": "a", "response_format": {"type": "regex", "value": f"({text}"}},
        {"prompt": "a", "logit_bias": {text: 1}},
    ]
    responses = [server.client.post("/v1/completions", json=body) for body in bodies]
    responses.append(server.client.post("/zq%0D%0Ax-zq:1", json={}))
    assert [response.status_code for response in responses] == [200, 400, 400, 404]
    # The log is in order, so with this line it has all that the others caused.
    server.generate("a", max_new_tokens=1, do_sample=True, seed=975_318_642)
    server.wait_for_log("975318642")
    assert (
        "zq" not in str([response.headers for response in responses]) + server.client.get("/metrics").text + server.log
    )


def test_prompts_at_and_past_the_edges_of_the_context_harm_no_stream():
    with Server(model="distilbert/distilgpt2") as server:
        stream = server.generate_stream("Once upon a time", max_new_tokens=200)
        first = next(stream)
        replies = [
            server.client.post("/generate", json={"inputs": " a" * n, "parameters": {}}) for n in (0, 1023, 1024, 3000)
        ]
        assert [reply.status_code for reply in replies] == [422, 200, 422, 422]
        assert all(
            f"at most 1023 tokens. Given: {n}" in reply.text for n, reply in zip((1024, 3000), replies[2:], strict=True)
        )
        assert [first, *stream][-1]["generated_text"] == server.generate("Once upon a time", max_new_tokens=200)[
            "generated_text"
        ]


def test_sixteen_requests_that_each_grow_to_300_tokens_share_a_cache_of_512(tiny):
    body = {"prompt": [[number] * 10 for number in range(16)], "max_tokens": 290, "seed": 1}

    def ask(cache_tokens):
        with Server("--max-batch-total-tokens", cache_tokens, model=tiny) as server:
            reply = server.client.post("/v1/completions", json=body).json()
            assert reply["usage"]["total_tokens"] == 16 * 300
            return reply["choices"], server.metrics()["request_preemptions"] > 0

    choices, is_preempted = ask(8192)
    assert not is_preempted and ask(512) == (choices, True)
