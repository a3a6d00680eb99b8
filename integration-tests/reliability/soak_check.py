"""`make soak`: mixed traffic while shards are killed and paused, and then a crowd of connections.

SOAK_SECONDS shortens the first run. The figures are printed.
"""

import http.client
import itertools
import json
import os
import random
import signal
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from harness import Server

SECONDS = int(os.environ.get("SOAK_SECONDS", 600))
FAULT_INTERVAL = 30
WORDS = ["the", "sea", "harbour", "tide", "boat", "runs", "over", "quiet", "north", "light", "and", "of", "old", "rope"]
SCHEMA = {"properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}}, "required": ["name"]}
TOOL = {"type": "function", "function": {"name": "enrol", "parameters": SCHEMA}}

pytestmark = pytest.mark.timeout(4 * SECONDS + 900)


def make_request(number):
    """Each number has a request of its own, and a third of them begin alike."""
    draw = random.Random(number)
    shared = "The tide tables of the northern harbours are kept by the pilots. " * 6 * (number % 3 == 0)
    text = f"{shared}{number}: " + " ".join(draw.choices(WORDS, k=draw.choice([3, 20, 120])))
    body = {"max_tokens": draw.choice([4, 30, 80]), "seed": number, "temperature": draw.choice([0, 1]), "stream": True}
    chat = {"messages": [{"role": "user", "content": text}]}
    extra = draw.choice([
        {"prompt": text, "logprobs": 2},
        {"prompt": text, "stop": [" the ", "."], "top_p": 0.9},
        {"prompt": text, "response_format": {"type": "regex", "value": "([a-z]{2,6} ){5}[0-9]+!"}},
        {"prompt": text, "stream": False, "echo": True, "logprobs": 0},
        {**chat, "logprobs": True},
        {**chat, "response_format": {"type": "json", "value": SCHEMA}},
        {**chat, "tools": [TOOL], "tool_choice": "required"},
    ])  # fmt: skip
    return ("/v1/completions" if "prompt" in extra else "/v1/chat/completions"), body | extra


def connect(server):
    return http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port, timeout=600)


def ask(connection, path, body, leave_after=None):
    """The choices, or "overloaded" or "left". Anything else but exactly one good ending is an error."""
    connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    if leave_after == 0:
        connection.close()
        return "left"
    response = connection.getresponse()
    if response.status != 200 or not body["stream"]:
        reply = json.load(response)
        assert response.status in (200, 429), reply
        return reply.get("choices", "overloaded")
    events = list(itertools.islice((line[6:].strip() for line in response if line.startswith(b"data: ")), leave_after))
    if leave_after:
        connection.close()
        return "left"
    assert events.pop() == b"[DONE]" and b"error" not in [event[2:7] for event in events], events[-1:]
    choices = [json.loads(event)["choices"][0] for event in events]
    assert [choice["finish_reason"] is None for choice in choices] == [True] * (len(choices) - 1) + [False]
    for call in (call for choice in choices for call in choice.get("delta", {}).get("tool_calls", [])):
        call.pop("id", None)
    return choices


def use_of(server):
    """MiB and open files, of the two processes that last."""
    processes = {"launcher": psutil.Process(server.process.pid), "router": psutil.Process(server.children()["router"])}
    files = {name: process.num_fds() for name, process in processes.items()}
    return {name: (process.memory_info().rss / 2**20, files[name]) for name, process in processes.items()}


def test_mixed_traffic_through_kills_and_pauses(smol_folder):
    flags = ["--num-shard", 2, "--max-batch-total-tokens", 2048, "--max-concurrent-requests", 16]
    numbers, answers, outcomes, uses, faults = itertools.count(), {}, Counter(), [], random.Random(0)

    def client(index):
        draw, connection = random.Random(index), connect(server)
        while time.monotonic() < end:
            number = next(numbers)
            answer = ask(connection, *make_request(number), draw.choice([None] * 12 + [0, 1, 5]))
            outcomes[answer if isinstance(answer, str) else "answered"] += 1
            if answer == "overloaded":
                time.sleep(draw.uniform(0, 2))
            elif answer != "left":
                answers[number] = answer
        connection.close()

    with Server(*flags, model=smol_folder) as server, ThreadPoolExecutor(20) as pool:
        end = time.monotonic() + SECONDS
        clients = [pool.submit(client, index) for index in range(20)]
        signals = Counter()
        # The last fault too needs traffic after it.
        while time.monotonic() + FAULT_INTERVAL + 6 < end:
            time.sleep(FAULT_INTERVAL + faults.uniform(-3, 3))
            assert server.client.get("/health").status_code == 200
            assert server.metrics()["batch_current_size"] > 0
            uses.append(use_of(server))
            number = faults.choice([signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
            os.kill(server.children()[f"shard {faults.randrange(2)}"], number)
            signals[number.name] += 1
        for finished in clients:
            finished.result()
        metrics, log = server.metrics(), server.log

    print(f"\n{SECONDS} s: {dict(outcomes)}, {dict(signals)}")
    print({name: metrics[name] for name in ["shard_restarts", "request_replays", "request_preemptions"]})
    assert metrics["shard_restarts"] == signals.total() and metrics['request_failure{err="generation"}'] == 0
    assert metrics["request_blamed"] == 0 and "suspicion" not in log
    assert metrics["request_count"] == sum(
        v for k, v in metrics.items() if k.startswith(("request_success", "request_fail"))
    )
    assert min(outcomes[kind] for kind in ["answered", "left", "overloaded"]) > 0
    third = len(uses) // 3
    for name in ["launcher", "router"]:
        (memory, files), (last_memory, last_files) = (
            [statistics.median(column) for column in zip(*(use[name] for use in part), strict=True)]
            for part in (uses[third : 2 * third], uses[-third:])
        )
        print(f"{name}, middle and last third: {memory:.1f}, {last_memory:.1f} MiB; {files}, {last_files} files")
        assert last_memory < 1.1 * memory and last_files <= files + 2

    with Server("--num-shard", 2, model=smol_folder) as server, ThreadPoolExecutor(32) as pool:
        expected = pool.map(lambda number: ask(connect(server), *make_request(number)), answers)
        assert [number for number, answer in zip(answers, expected, strict=True) if answer != answers[number]] == []


def test_ten_times_more_connections_than_places(smol_folder):
    body = {"prompt": "The tide", "max_tokens": 8, "temperature": 0, "stream": True}
    refusals = itertools.count()

    def client(connection):
        while (answer := ask(connection, "/v1/completions", body)) == "overloaded":
            next(refusals)
            time.sleep(random.uniform(0, 4))
        return answer

    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    # The first to be answered fall idle, and are to stay connected.
    with (
        Server("--num-shard", 2, "--client-timeout", 900, model=smol_folder) as server,
        ThreadPoolExecutor(1280) as pool,
    ):
        connections = [connect(server) for _ in range(1280)]
        expected, idle = ask(connections[0], "/v1/completions", body), use_of(server)["router"]
        for connection in connections[1:]:
            connection.connect()
        clients, probes, uses = [pool.submit(client, connection) for connection in connections], [], []
        while not all(client.done() for client in clients):
            probe = server.client.get("/health")
            assert probe.status_code == 200
            probes.append(probe.elapsed.total_seconds() * 1000)
            uses.append(use_of(server)["router"])
            if len(probes) == 20:
                os.kill(server.children()["shard 1"], signal.SIGKILL)
            time.sleep(0.1)
        assert all(client.result() == expected for client in clients)
        assert server.metrics()["shard_restarts"] == 1 and uses[-1][1] > 1280
    print(f"\n1280 connections: all answered, after {next(refusals)} refusals")
    print(f"/health: median {statistics.median(probes):.1f} ms, worst {max(probes):.0f} ms")
    print(f"router: {idle[0]:.0f} MiB before, at most {max(uses)[0]:.0f} MiB")
