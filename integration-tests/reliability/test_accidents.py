"""Requests that crash the shards, kills that are nobody's fault, a service manager's stop, and cleaned files."""

import itertools
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from harness import FAULTY, LAUNCHER, Server, is_running, wait_until

CRASH, KILL = "w13 w13", "w14 w14"


def probes(server):
    return [server.client.get(path).status_code for path in ["/health", "/live"]]


def test_requests_that_crash_the_shards_spend_no_restart_and_fail_the_probes_until_one_succeeds(tiny):
    with Server("--max-restarts", 1, model=tiny, env=FAULTY) as server:
        for number in range(3):
            assert probes(server) == [200, 200]
            body = {"inputs": f"{CRASH} w{number}", "parameters": {"max_new_tokens": 4}}
            reply = server.client.post("/generate", json=body)
            assert (reply.status_code, reply.json()["error_type"]) == (424, "generation")
        wait_until(lambda: probes(server) == [503, 503], "the probes to fail")
        repeat = server.client.post("/generate_stream", json=body)
        assert repeat.status_code == 424 and "crashed the shards before" in repeat.text

        server.generate("w1 w2", max_new_tokens=4)
        wait_until(lambda: probes(server) == [200, 200], "the probes to pass")
        assert (server.metrics()["request_blamed"], server.metrics()["shard_restarts"]) == (3, 12)
        assert "killed by signal 11" in server.log and "The server is broken" in server.log


def test_a_request_outlives_four_kills_even_at_one_position(tiny, tmp_path):
    for name in "abcd":
        (tmp_path / name).touch()
    with Server(model=tiny, env=FAULTY | {"KILLS": tmp_path}) as server:
        assert server.generate(KILL, max_new_tokens=8) == server.generate(KILL, max_new_tokens=8)
        assert (server.metrics()["request_blamed"], server.metrics()["shard_restarts"]) == (0, 4)
        assert "suspicion" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_to_every_process_at_once_drains(smol_folder, number):
    with Server("--num-shard", 2, model=smol_folder) as server:
        children, counts = server.children(), itertools.count(1)
        shard = children["shard 0"]

        def grammar_sandboxes():
            """The router keeps the process that tries grammars only if it was quick."""
            server.generate("a", max_new_tokens=1, grammar={"type": "regex", "value": "a" * next(counts)})
            return [one.pid for one in psutil.Process(children["router"]).children() if is_running(one.pid)]

        # A drain ends an idle one, so it gets the signal a little earlier.
        [sandbox] = wait_until(grammar_sandboxes, "a grammar sandbox")
        os.kill(sandbox, number)
        time.sleep(0.2)
        assert is_running(sandbox)

        os.kill(shard, signal.SIGSTOP)
        stream = server.accepted_stream("Counting: 1, 2, 3,", max_new_tokens=20)
        for pid in [*children.values(), server.process.pid]:
            os.kill(pid, number)
        # A terminal that closes sends it again, and systemd can add it.
        server.wait_for_log("Stopping")
        server.process.send_signal(signal.SIGHUP)
        # Longer than the launcher takes to act on a signal that only a child has got.
        time.sleep(1.6)
        assert server.children() == children
        os.kill(shard, signal.SIGCONT)
        assert list(stream)[-1]["index"] == 20
        assert server.wait_for_exit() == 0
    assert "ERROR" not in server.log and "WARN" not in server.log
    wait_until(lambda: not any(map(is_running, [sandbox, *children.values()])), "all processes to go")


def test_under_nohup_a_hangup_stops_nothing_and_sigterm_to_the_router_drains(tiny):
    server = Server(model=tiny)
    server.command[:1] = ["nohup", str(LAUNCHER)]
    with server:
        for pid in [server.process.pid, *server.children().values()]:
            os.kill(pid, signal.SIGHUP)
        time.sleep(1.6)
        assert probes(server) == [200, 200] and server.metrics()["shard_restarts"] == 0
        os.kill(server.children()["router"], signal.SIGTERM)
        assert server.wait_for_exit() == 0
    assert "The router was sent signal 15" in server.log and "ERROR" not in server.log


def test_a_shard_restarts_after_its_files_are_touched_and_the_temporary_folder_is_cleaned(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    # Not tmp_path, which can be too deep for sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        temporary = Path(parent) / "tmp"
        temporary.mkdir()
        flags = ["--rope-scaling", "linear", "--rope-factor", 4, "--weights-cache-override", model]
        with Server(*flags, model=model, env={"TMPDIR": temporary}) as server:

            def answer():
                return server.generate("w1 w2 w3", max_new_tokens=8, details=True)["details"]["tokens"]

            expected = answer()
            for _ in range(2):
                assert list(temporary.glob("*/model/config.json"))
                shutil.rmtree(temporary)
                for path in model.iterdir():
                    path.touch()
                os.kill(server.children()["shard 0"], signal.SIGKILL)
                assert answer() == expected

            weights = model / "model.safetensors"
            before = weights.stat()
            weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
            os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
            os.kill(server.children()["shard 0"], signal.SIGKILL)
            assert server.wait_for_exit() == 1
        assert "model.safetensors has changed since the first start" in server.log
        assert not list(temporary.iterdir())
