"""Shards that die or hang under real traffic. Every fault is a signal from outside."""

import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import FAULTY, Server, is_running, wait_until

COUNTING = "Counting: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"
STORY = {"prompt": "Once upon a time", "max_tokens": 90, "ignore_eos": True, "logprobs": 1}
REQUESTS = [
    {**STORY, "temperature": 0},
    {**STORY, "temperature": 1.2, "top_p": 0.9, "seed": 7, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    # Until the very end, all of the text could be the start of the stop string.
    {"prompt": COUNTING, "temperature": 0, "stop": "".join(f" {n}," for n in range(14, 36)), "max_tokens": 200},
    {"prompt": "Digits:", "seed": 1, "response_format": {"type": "regex", "value": "(😀[0-9]{7}){10}"}},
]


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    """While this file exists, new shards do not finish loading."""
    return tmp_path_factory.mktemp("recovery") / "hold"


@pytest.fixture(scope="module")
def sturdy(smol_folder, hold):
    flags = ["--num-shard", 2, "--step-timeout", 8, "--max-restarts", 100]
    with Server(*flags, model=smol_folder, env={**FAULTY, "HOLD": hold}) as server:
        yield server


def open_streams(server):
    """Streams that are known to be in flight, each with the event that proves it."""
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        streams = [server.stream("/v1/completions", {**request, "stream": True}) for request in REQUESTS]
        return list(zip(pool.map(next, streams), streams, strict=True))


def finish(streams):
    return [[event if event == "[DONE]" else event["choices"] for event in [first, *rest]] for first, rest in streams]


@pytest.fixture(scope="module")
def undisturbed(sturdy):
    answers = finish(open_streams(sturdy))
    assert all(len(answer) > 80 for answer in answers)
    return answers


@pytest.mark.parametrize(
    ("role", "number", "cause"),
    [
        ("shard 0", signal.SIGKILL, "Shard 0 was killed by signal 9"),
        ("shard 1", signal.SIGTERM, "Shard 1 was killed by signal 15"),
        ("shard 1", signal.SIGSTOP, "a step has had no answer for 8 s"),
    ],
    ids=["kill", "term", "stop"],
)
def test_streams_go_on_with_the_very_same_tokens(sturdy, undisturbed, role, number, cause):
    before, children = sturdy.metrics(), sturdy.children()
    streams = open_streams(sturdy)
    os.kill(children[role], number)
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(sturdy.generate, COUNTING, max_new_tokens=4)

        def has_restarted():
            assert [sturdy.client.get(path).status_code for path in ["/health", "/live"]] == [200, 200]
            return sturdy.metrics()["shard_restarts"] > before["shard_restarts"]

        wait_until(has_restarted, "the restart")
        assert late.result()["generated_text"] == " 13,"
    assert finish(streams) == undisturbed
    assert sturdy.metrics()["request_replays"] - before["request_replays"] >= len(REQUESTS)
    assert cause in sturdy.log
    assert not is_running(children["shard 0"]) and not is_running(children["shard 1"])


def test_shards_that_die_again_while_they_load_are_started_once_more(sturdy, undisturbed, hold):
    streams = open_streams(sturdy)
    first, earlier = sturdy.children()["shard 0"], len(sturdy.log)
    hold.touch()
    os.kill(first, signal.SIGKILL)
    os.kill(wait_until(lambda: {sturdy.children().get("shard 0")} - {first, None}, "a new shard").pop(), signal.SIGKILL)
    hold.unlink()
    assert finish(streams) == undisturbed
    wait_until(lambda: "serve again" in sturdy.log[earlier:], "the restart's log line")
    assert re.findall("Starting the shards again|serve again", sturdy.log[earlier:]) == [
        *["Starting the shards again"] * 2,
        "serve again",
    ]


def steps_in_flight(server):
    metrics = server.metrics()
    sent, answered, lost = (
        sum(value for name, value in metrics.items() if name.startswith(f"batch_inference_{kind}{{"))
        for kind in ["count", "success", "failure"]
    )
    return sent - answered - lost


def test_freezing_the_whole_server_past_every_timeout_restarts_nothing(sturdy, undisturbed):
    children, streams = sturdy.children(), open_streams(sturdy)
    processes = [sturdy.process.pid, *children.values()]
    # The step timeout only runs while a step is unanswered, so the shards freeze first.
    for role in ["shard 0", "shard 1"]:
        os.kill(children[role], signal.SIGSTOP)
    wait_until(lambda: steps_in_flight(sturdy) > 0, "an unanswered step")
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(11)
    # The launcher wakes first, and finds its shards still paused.
    for pid in processes:
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.2)
    assert finish(streams) == undisturbed
    assert sturdy.children() == children


def test_when_one_of_two_replicas_dies_its_streams_go_on_in_the_other(smol_folder):
    with Server("--num-replicas", 2, model=smol_folder) as server:
        expected = finish(open_streams(server))
        shards = [child for child in psutil.Process(server.process.pid).children() if "--rank" in child.cmdline()]
        streams = open_streams(server)
        shards[1].kill()
        # The new shard is held back, so only the other replica can take them.
        family = psutil.Process(server.process.pid)
        [new] = wait_until(
            lambda: [one for one in family.children() if one not in shards and "--rank" in one.cmdline()], "a shard"
        )
        new.suspend()
        wait_until(lambda: (m := server.metrics())["shard_groups"] == 1 and m["queue_size"] == 0, "the streams to move")
        assert server.metrics()["request_replays"] > 0 and server.client.get("/health").status_code == 200
        new.resume()
        assert finish(streams) == expected
        wait_until(lambda: server.metrics()["shard_groups"] == 2, "the replica to come back")
        assert re.search(r"Shard 0 of replica \d was killed", server.log)


def test_past_the_budget_the_launcher_exits_with_the_cause(smol_folder):
    with Server("--max-restarts", 2, model=smol_folder) as server:
        stream = server.generate_stream(COUNTING, max_new_tokens=2000)
        assert "token" in next(stream)
        killed = {None}
        for _ in range(3):
            pid = wait_until(lambda: {server.children().get("shard 0")} - killed, "a new shard").pop()
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        assert "Shard 0 was killed" in list(stream)[-1]["error"]
        assert server.wait_for_exit() == 1
    assert re.findall(r"Starting the shards again(.*);", server.log) == ["", " in 0.5 s"]
    assert server.log.splitlines()[-3].startswith("error: Shard 0 was killed by signal 9")


def test_a_restart_keeps_to_the_first_files_or_says_that_they_changed(smol_folder, tmp_path):
    first, link = tmp_path / "first", tmp_path / "current"
    first.mkdir()
    for path in smol_folder.iterdir():
        (shutil.copy if path.name == "config.json" else os.symlink)(path, first / path.name)
    link.symlink_to(first)
    with Server(model=link) as server:
        expected = server.generate(COUNTING, max_new_tokens=4)
        link.unlink()
        link.symlink_to(tmp_path / "absent")
        os.kill(server.children()["shard 0"], signal.SIGKILL)
        assert server.generate(COUNTING, max_new_tokens=4) == expected

        config = json.loads((first / "config.json").read_text())
        (first / "config.json").write_text(json.dumps(config | {"rope_theta": 10}))
        os.kill(server.children()["shard 0"], signal.SIGKILL)
        assert server.wait_for_exit() == 1
    assert f"{first / 'config.json'} has changed since the first start" in server.log.splitlines()[-2]


def test_a_drain_outlasts_a_crash(smol_folder):
    with Server(model=smol_folder) as server:
        shard = server.children()["shard 0"]
        streams = [server.generate_stream(COUNTING, max_new_tokens=100) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            assert all("token" in event for event in pool.map(next, streams))
        os.kill(shard, signal.SIGSTOP)
        # It keeps the drain going, even if the others were done before the pause.
        streams.append(server.accepted_stream(COUNTING, max_new_tokens=100))
        server.process.terminate()
        wait_until(lambda: server.client.get("/health").status_code == 503, "readiness to drop")
        assert server.client.post("/generate", json={"inputs": "a"}).status_code == 503
        assert server.client.get("/live").status_code == 200
        os.kill(shard, signal.SIGKILL)
        assert [list(stream)[-1]["index"] for stream in streams] == [100] * 5
        assert server.wait_for_exit() == 0
