"""The launcher's end: signals, dead children, and nothing left behind."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
from harness import Server, is_running, wait_until

PROMPT = "Counting: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12,"


@pytest.fixture
def launch(smol_folder):
    """Starts servers. Their sockets go in the folder `launch.sockets`."""
    # Not tmp_path, which can be too deep for sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, contextlib.ExitStack() as servers:

        def launch(*flags, **options):
            server = Server("--shard-uds-path", f"{sockets}/run", *flags, model=smol_folder, **options)
            servers.callback(lambda: print(server.log))
            return servers.enter_context(server)

        launch.sockets = Path(sockets)
        yield launch


def open_stream(server, tokens):
    """A stream that is known to be in flight: its first event has been taken."""
    stream = server.generate_stream(PROMPT, max_new_tokens=tokens)
    assert "token" in next(stream)
    return stream


def assert_nothing_left(children, sockets):
    assert children and not [role for role, pid in children.items() if is_running(pid)]
    assert not list(sockets.iterdir())


@pytest.mark.parametrize("stop", [Server.press_ctrl_c, lambda server: server.process.terminate()], ids=["int", "term"])
def test_a_signal_lets_open_streams_finish(launch, stop):
    server = launch("--num-shard", 2)
    children = server.children()
    assert set(children) == {"router", "shard 0", "shard 1"}
    begun = open_stream(server, 60)
    # With the shard paused, the second cannot end before the signal arrives, however slow this test is.
    os.kill(children["shard 0"], signal.SIGSTOP)
    waiting = server.accepted_stream(PROMPT, max_new_tokens=60)
    stop(server)
    wait_until(lambda: server.client.get("/health").status_code == 503, "health to fail")
    os.kill(children["shard 0"], signal.SIGCONT)

    for events, count in [(list(begun), 59), (list(waiting), 60)]:
        assert len(events) == count and events[-1]["generated_text"].startswith(" 13, 14,")
    assert server.wait_for_exit() == 0
    assert "ERROR" not in server.log and "WARN" not in server.log
    assert_nothing_left(children, launch.sockets)


@pytest.mark.parametrize(("grace", "signals"), [(1, 1), (3600, 2)], ids=["timeout", "second signal"])
def test_a_drain_that_cannot_finish_is_cut_short(launch, grace, signals):
    server = launch("--graceful-termination-timeout", grace)
    children = server.children()
    stream = open_stream(server, 2000)
    os.kill(children["shard 0"], signal.SIGSTOP)
    server.process.terminate()
    server.wait_for_log("Stopping")
    if signals == 2:
        # One that comes sooner is taken for a copy of the first.
        time.sleep(0.6)
        server.process.terminate()
    assert "error" in list(stream)[-1]
    assert server.wait_for_exit() == 0
    assert_nothing_left(children, launch.sockets)


@pytest.mark.parametrize(
    ("role", "number", "words"),
    [
        ("shard 1", signal.SIGKILL, ["error: Shard 1 was killed by signal 9", "ran out of memory"]),
        ("shard 0", signal.SIGABRT, ["error: Shard 0 was killed by signal 6", "Its last output:"]),
        ("router", signal.SIGKILL, ["error: The router was killed by signal 9"]),
    ],
    ids=["shard killed", "shard crashed", "router killed"],
)
def test_the_last_lines_name_the_child_that_died(launch, tmp_path, role, number, words):
    server = launch("--num-shard", 2, "--max-restarts", 0, cwd=tmp_path)
    children = server.children()
    with contextlib.closing(open_stream(server, 2000)):
        os.kill(children[role], number)
        assert server.wait_for_exit() == 1
    _, report = server.log.split("\n\nerror:")
    assert all(word in f"error:{report}" for word in words) and report.splitlines()[-1].startswith("  fix: ")
    assert_nothing_left(children, launch.sockets)


@pytest.mark.parametrize("stage", ["preparing", "loading", "serving", "restarting"])
def test_nothing_outlives_a_killed_launcher_and_the_same_command_starts_again(launch, tmp_path, stage):
    # Left to itself, that child could be done before it is seen.
    (tmp_path / "sitecustomize.py").write_text("import signal, sys\nif 'prepare' in sys.orig_argv: signal.pause()")
    env = {"PYTHONPATH": tmp_path} if stage == "preparing" else {}
    server = launch("--num-shard", 2, wait=stage in ("serving", "restarting"), env=env)
    port = server.wait_for_log(r"starting on \S+:(\d+)")[1]
    role, dead = "prepare" if stage == "preparing" else "shard 1", None
    if stage == "restarting":
        os.kill(dead := server.children()[role], signal.SIGKILL)
    children = wait_until(lambda: (now := server.children()).get(role, dead) != dead and now, role)
    if stage == "serving":
        stream = open_stream(server, 2000)
    os.kill(children[role], signal.SIGSTOP)
    server.process.kill()

    wait_until(lambda: not any(map(is_running, children.values())), "the children to go", seconds=20)
    assert_nothing_left(children, launch.sockets)
    if stage == "serving":
        stream.close()
    assert launch("--port", port).client.get("/health").status_code == 200
