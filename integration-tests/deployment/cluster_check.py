"""Serving from a Ray cluster of a head and three workers, each in its own namespaces. `make test-cluster` runs it."""

import contextlib
import json
import re
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from harness import SMOL, wait_until
from hosts import HEAD, UNROUTED_ADDRESS, Cluster, ServerOn, make_network

from text_gen._native import VERSION
from text_gen.proto.shard_pb2 import StartRequest
from text_gen.proto.shard_pb2_grpc import ShardStub

pytestmark = pytest.mark.timeout(600)

STORY = {"max_tokens": 120, "ignore_eos": True, "logprobs": 1, "stream": True}
REQUESTS = [
    {**STORY, "prompt": prompt, **sampling}
    for prompt in ["Once upon a time", "A harbour is", "Tides are"]
    for sampling in [{"temperature": 0}, {"temperature": 1.2, "top_p": 0.9, "seed": 7, "repetition_penalty": 1.1}]
]


@pytest.fixture(scope="module")
def machines(smol_folder):
    make_network()
    # Short, since Ray keeps sockets in it.
    with tempfile.TemporaryDirectory(prefix="tg", dir="/tmp") as disk:
        cluster = Cluster(Path(disk), smol_folder)
        try:
            cluster.start()
            yield cluster
        finally:
            for host in cluster.hosts:
                host.stop()


@pytest.fixture
def cluster(machines):
    while len(machines.workers) < 3:
        machines.add_worker()
    yield machines
    # One that a failed test has left would fail all the others.
    for host in [host for host in machines.workers if host.is_cut_off]:
        machines.remove(host)
    machines.wait_until_idle()
    assert [host.tries_to_leave() for host in machines.hosts] == [0] * len(machines.hosts)


def open_streams(server):
    """Streams that are known to be in flight, each with the event that proves it."""
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        streams = [server.stream("/v1/completions", request) for request in REQUESTS]
        opened = list(zip(pool.map(next, streams), streams, strict=True))
    assert server.metrics()["batch_current_size"] == len(REQUESTS)
    return opened


def finish(streams):
    return [[event if event == "[DONE]" else event["choices"] for event in [first, *rest]] for first, rest in streams]


def wait_for_replicas(server, count):
    def has_them():
        assert server.client.get("/health").status_code == 200
        time.sleep(0.1)
        return server.metrics()["shard_groups"] == count

    wait_until(has_them, f"{count} replicas")


def answers(server):
    return server.generate("The capital of France is", max_new_tokens=2) == {"generated_text": " Paris."}


def refusal(server):
    began = time.monotonic()
    with server:
        assert server.wait_for_exit() == 1
    assert "Traceback" not in server.log
    message = server.log.partition("\nerror: ")[2]
    print(f"\nRefused after {time.monotonic() - began:.1f} s: {message}", end="")
    return message


@contextlib.contextmanager
def replaced(hosts, name, text):
    """Gives a file on these hosts another content for a while, or with None takes it away."""
    paths = [host.files / name for host in hosts]
    links = [path.readlink() if path.is_symlink() else None for path in paths]
    for path in paths:
        path.unlink(missing_ok=True)
        if text is not None:
            path.write_text(text)
    try:
        yield
    finally:
        for path, link in zip(paths, links, strict=True):
            path.unlink(missing_ok=True)
            if link:
                path.symlink_to(link)


def test_stopping_one_host_and_cutting_off_another_loses_no_request(cluster):
    with cluster.serve("--num-replicas", 2, "--startup-timeout", 20, "--max-restarts", 1) as server:
        print("\nReady after", server.wait_for_log(r"Ready at \S+ after (.*)")[1])
        undisturbed = finish(open_streams(server))
        assert all(len(answer) > 100 for answer in undisturbed)
        cache = server.client.get("/info").json()["max_batch_total_tokens"]
        stopped, cut = cluster.busy_workers()
        assert not cluster.head.shards()

        def survives(fault, name):
            replays, streams = server.metrics()["request_replays"], open_streams(server)
            began = time.monotonic()
            fault()
            wait_until(lambda: server.metrics()["request_replays"] > replays, "streams to move")
            print(f"{name}: its streams moved after {time.monotonic() - began:.1f} s")
            assert finish(streams) == undisturbed
            return began

        began = survives(lambda: cluster.remove(stopped), "A host stopped")
        wait_for_replicas(server, 2)
        print(f"Its replica served on the spare host within {time.monotonic() - began:.1f} s")
        assert len(cluster.busy_workers()) == 2

        began = survives(cut.cut_off, "A host was cut off")
        wait_until(lambda: not cut.shards(), "the shard that is cut off to end itself", 30)
        print(f"Its shard ended itself within {time.monotonic() - began:.1f} s")
        assert f"On {stopped.address}: " in server.log and f"On {cut.address}: " in server.log
        assert "answered no ping for 5 s" in server.log
        # With no host to go to, a replica outwaits --startup-timeout while the other serves.
        while time.monotonic() - began < 35:
            assert answers(server) and server.metrics()["shard_groups"] == 1
            time.sleep(1)
        assert server.log.count("Starting the shards of replica") == 2
        cluster.remove(cut)
        cluster.add_worker()
        wait_for_replicas(server, 2)
        print(f"Its replica served on a new host within {time.monotonic() - began:.1f} s")
        assert finish(open_streams(server)) == undisturbed
        assert server.client.get("/info").json()["max_batch_total_tokens"] == cache


def test_only_the_router_can_drive_the_shards_and_they_end_with_a_killed_launcher(cluster):
    with cluster.serve("--num-shard", 2, "--ray-cpus", 1, env={"LOG_LEVEL": "trace"}) as server:
        [host] = cluster.busy_workers()
        pids = {shard.pid for shard in host.shards()}
        rows = [line.split() for line in Path(f"/proc/{min(pids)}/net/tcp6").read_text().splitlines()[1:]]
        rows += [line.split() for line in Path(f"/proc/{min(pids)}/net/tcp").read_text().splitlines()[1:]]
        sockets = {str(fd.readlink()) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
        ports = [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
        assert len(ports) == 2
        for port in ports:
            with grpc.insecure_channel(f"{host.address}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
                call = ShardStub(channel).Start.future(StartRequest(version=VERSION), timeout=30)
                assert call.code() == grpc.StatusCode.UNAVAILABLE
        assert answers(server) and server.metrics()["shard_restarts"] == 0
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        assert server.client.post("/v1/chat/completions", json=chat).status_code == 200

        assert "PRIVATE KEY" not in server.log
        for machine in [cluster.head, host]:
            for process in machine.processes():
                with contextlib.suppress(psutil.Error):
                    assert "PRIVATE KEY" not in str([process.cmdline(), process.environ()])
            logs = [path for path in machine.files.glob("ray/session_2*/logs/**/*") if path.is_file()]
            assert logs and not [path for path in logs if b"PRIVATE KEY" in path.read_bytes()]

        assert cluster.state() == (4, 1)
        began = time.monotonic()
        server.signal(signal.SIGKILL)
        wait_until(lambda: not host.shards(), "the shards to end", 30)
        print(f"\nThe shards ended {time.monotonic() - began:.1f} s after their launcher was killed")


def test_a_remote_shards_log_and_death_reach_the_launcher_and_a_restart_keeps_to_the_model(cluster, smol_folder):
    other = json.dumps(json.loads((smol_folder / "config.json").read_text()) | {"rope_theta": 10})
    with cluster.serve("--max-restarts", 2) as server:
        assert re.search(r"shard 0 +Computing with \S+ kernels on 1 thread", server.log)
        [first] = cluster.busy_workers()
        good, bad = [host for host in cluster.workers if host is not first]
        with replaced([first, bad], "model/config.json", other):
            first.shards()[0].send_signal(signal.SIGSEGV)
            assert answers(server) and cluster.busy_workers() == [good]
            assert f"On {first.address}: Shard 0 was killed by signal 11" in server.log
            assert re.search(r"Its last output:\n(.*\n)*? .*service.py", server.log)
            with replaced([good], "model/config.json", other):
                good.shards()[0].kill()
                assert server.wait_for_exit() == 1
    assert re.search(r"error: On [\d.]+: The model is not the one .*\n.*differs in config.json", server.log)


def test_a_restart_passes_over_the_hosts_on_which_the_shards_cannot_start(cluster):
    crash = "import os, sys; 'serve' in sys.orig_argv and os._exit(3)"
    with cluster.serve("--max-restarts", 3) as server:
        [first] = cluster.busy_workers()
        with replaced(cluster.workers, "site/sitecustomize.py", crash):
            first.shards()[0].kill()
            # Ray chooses the order, so the host that it has left for last is the one to be mended.
            wait_until(lambda: server.log.count("Starting the shards on") == 3, "a second host")
            tried = re.findall(r"Starting the shards on (\S+)", server.log)[1:]
            [good] = [host for host in cluster.workers if host.address not in tried]
            (good.files / "site/sitecustomize.py").unlink()
            assert answers(server) and cluster.busy_workers() == [good]
            assert re.findall(r"On (\S+): Shard 0 exited with status 3", server.log) == tried


def test_from_python_with_a_hub_model(cluster, smol_folder):
    program = f"""if True:
        import text_gen
        flags = ["--huggingface-hub-cache", {str(smol_folder.parents[2])!r}]
        with text_gen.pipeline({SMOL!r}, ray_address="auto", replica_num=3, flags=flags) as pipe:
            print(pipe("The capital of France is", max_new_tokens=2, do_sample=False)[0].generated_text)
            print(pipe.log.read_text())
    """
    answer, log = cluster.head.run(sys.executable, "-c", program).split("\n", 1)
    assert answer == " Paris." and "Ignoring --revision" not in log
    assert set(re.findall(r"Starting the shards on (\S+)", log)) == {host.address for host in cluster.workers}


def test_the_check_is_of_a_worker(cluster):
    with cluster.serve("--check", "--json-output", wait=False, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as server:
        assert server.wait_for_exit() == 0
    [plan] = [line["plan"] for line in map(json.loads, server.log.splitlines()) if "ok" in line]
    assert (plan["device"], len(plan["shards"])) == ("cpu", 1)


def test_a_cluster_that_is_too_small_or_full_is_refused_unless_it_may_grow(cluster):
    assert "there is room for 3: " in refusal(cluster.serve("--num-replicas", 4, wait=False))
    assert "1 CPU and 1 GPU on one host" in refusal(cluster.serve("--device", "cuda", wait=False))
    with cluster.serve("--num-replicas", 4, "--ray-wait", 120, wait=False) as server:
        wait_until(lambda: server.log.count("Starting the shards on") == 3, "three replicas")
        assert "no host has had 1 CPU free for 2 s" in refusal(cluster.serve("--ray-wait", 2, wait=False))
        extra = cluster.add_worker()
        server.wait_until_ready()
        assert answers(server)
    cluster.remove(extra)


def test_what_a_worker_lacks_is_named_with_the_worker(cluster):
    with replaced(cluster.workers, "model/model.safetensors", None):
        assert re.match(r"On [\d.]+: There are no weights", refusal(cluster.serve(wait=False)))
    with replaced(cluster.workers[:1], "model/config.json", None):
        message = refusal(cluster.serve("--num-replicas", 3, wait=False))
        assert message.startswith(f"On {cluster.workers[0].address}: There is no model in")
    assert "Cannot open the folder /absent" in refusal(cluster.serve(model="/absent", wait=False))

    absent = "raise ModuleNotFoundError(\"No module named 'text_gen'\")"
    older = "import sys; VERSION = '0.0.1'; sys.modules['text_gen._native'] = sys.modules[__name__]"
    for text, cause in [(absent, "is not installed"), (older, f"0.0.1, and the launcher is version {VERSION}")]:
        with replaced(cluster.workers, "site/text_gen.py", text):
            assert cause in refusal(cluster.serve(wait=False))


def test_a_launcher_that_cannot_join_says_why(cluster):
    def refused(host, address=HEAD, **options):
        return refusal(ServerOn(host, "--ray-address", address, model=cluster.model, wait=False, **options))

    outsider = cluster.add_host()
    assert "this machine is not one of its nodes" in refused(outsider)
    assert "Could not find any running Ray" in refused(outsider, "auto")
    assert "token" in refused(cluster.head, env={"RAY_AUTH_TOKEN": "wrong"}).partition("fix:")[0]
    outsider.cut_off()
    assert re.search("timed out|no route to host", refused(outsider))
    # This also shows that the count of tries to leave, which ends every test, counts.
    assert not outsider.tries_to_leave()
    assert "network is unreachable" in refused(outsider, f"{UNROUTED_ADDRESS}:6379")
    with pytest.raises(AssertionError, match="outside the cluster"):
        cluster.remove(outsider)
