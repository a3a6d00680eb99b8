"""Mutual TLS between a real router and real shards, which listen on TCP as they do on Ray."""

import contextlib
import json
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import psutil
import pytest
from harness import DEADLINE_SECONDS, STAND_IN_RAY, Server, wait_until

from text_gen._native import VERSION, generate_identity
from text_gen.proto import shard_pb2, shard_pb2_grpc

# The tiny model's word wN has the id N.
IDS = [17, 203, 99, 42, 150, 8]
PROMPT = " ".join(f"w{token}" for token in IDS)


class Proxy:
    """Passes one connection on to `address`, and records both directions."""

    def __init__(self, address):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = urlsplit(address).hostname, urlsplit(address).port
        self.address = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        self.to_shard, self.to_router = bytearray(), bytearray()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with (
            self._listener,
            self._listener.accept()[0] as self._router,
            socket.create_connection(self._target) as shard,
        ):
            threading.Thread(target=self._copy, args=(shard, self._router, self.to_router), daemon=True).start()
            self._copy(self._router, shard, self.to_shard)

    @staticmethod
    def _copy(source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                target.sendall(data)

    def hang_up(self):
        self._router.shutdown(socket.SHUT_WR)


class Launch(Server):
    """Its shard's `listening` event passes through the test."""

    def __init__(self, model, network, *flags):
        network.mkdir(exist_ok=True)
        env = STAND_IN_RAY | {"NETWORK": network, "LOG_LEVEL": "trace"}
        super().__init__("--ray-address", "auto", "--max-restarts", 0, *flags, model=model, env=env, wait=False)
        self.network = network

    def listening(self):
        def sent():
            assert self.process.poll() is None
            return next(self.network.glob("*.sent"), None)

        self._sent = wait_until(sent, "a shard")
        return json.loads(self._sent.read_text())

    def deliver(self, event):
        self._sent.write_text(json.dumps(event))
        self._sent.rename(self._sent.with_suffix(".delivered"))


def start(address, certificate=None, identity=(None, None)):
    """Calls a shard: with TLS if its certificate is given, and as the owner of `identity` if that is."""
    target = address.removeprefix("https://")
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "text-gen")]
    if certificate:
        tls = grpc.ssl_channel_credentials(*(part and part.encode() for part in (certificate, *identity)))
        channel = grpc.secure_channel(target, tls, options)
    else:
        channel = grpc.insecure_channel(target, options)
    request = shard_pb2.StartRequest(version=VERSION, max_step_tokens=8, slots=2, tokenizer_size=211)
    with channel:
        return shard_pb2_grpc.ShardStub(channel).Start.future(request, timeout=DEADLINE_SECONDS).code()


def test_neither_tokens_nor_keys_can_be_read_on_the_way(tiny, tmp_path):
    with Launch(tiny, tmp_path) as server:
        event = server.listening()
        proxy = Proxy(event["address"])
        server.deliver(event | {"address": proxy.address})
        server.wait_until_ready()
        before = len(proxy.to_shard)
        details = server.generate(PROMPT, max_new_tokens=4, decoder_input_details=True)["details"]
        assert [token["id"] for token in details["prefill"]][-len(IDS) :] == IDS
        assert len(proxy.to_shard) > before + 4 * len(IDS)
        for plain in [struct.pack(f"<{len(IDS)}I", *IDS), b"PRI * HTTP/2.0", VERSION.encode(), b"float32"]:
            assert plain not in proxy.to_shard and plain not in proxy.to_router

        carried = (tmp_path / "carried").read_text()
        assert carried.count("BEGIN CERTIFICATE") == 2 and "PRIVATE KEY" not in carried + server.log
        for process in psutil.Process(server.process.pid).children(recursive=True):
            assert "PRIVATE KEY" not in str([process.cmdline(), process.environ()])
        [relay] = [child for child in psutil.Process(server.process.pid).children() if "cluster" in child.cmdline()]
        assert "PRIVATE KEY" not in Path(f"/proc/{relay.pid}/fd/0").read_text()

        proxy.hang_up()
        assert server.wait_for_exit() == 1
    assert "The router lost shard 0\n  why: It closed the connection." in server.log


def test_a_shard_takes_only_the_caller_with_the_routers_key(tiny, tmp_path):
    router = generate_identity()
    options = {"folder": str(tiny), "device": "cpu", "rendezvous_file": str(tmp_path / "rendezvous")}
    command = [sys.executable, "-m", "text_gen", "serve", "--rank", "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shard:
        try:
            with shard.stdin:
                json.dump(options | {"ip": "127.0.0.1", "router_certificate": router[1]}, shard.stdin)
            event = next(event for event in map(json.loads, shard.stdout) if event["event"] == "listening")
            address, certificate = event["address"], event["certificate"]
            assert start(address) == grpc.StatusCode.UNAVAILABLE
            assert start(address, certificate) == grpc.StatusCode.UNAVAILABLE
            assert start(address, certificate, generate_identity()) == grpc.StatusCode.UNAVAILABLE
            assert start(address, certificate, router) == grpc.StatusCode.OK
        finally:
            shard.kill()


@pytest.mark.parametrize("mistake", ["another shard", "another shard and its certificate", "no TLS"])
def test_a_router_does_not_serve_from_a_shard_of_another_launch(tiny, tmp_path, mistake):
    with Launch(tiny, tmp_path / "first") as server, Launch(tiny, tmp_path / "second") as other:
        own, foreign = server.listening(), other.listening()
        event, report = {
            "another shard": (own | {"address": foreign["address"]}, "invalid peer certificate"),
            "another shard and its certificate": (foreign, "Shard 0 failed to start"),
            "no TLS": (own | {"address": own["address"].replace("https", "http")}, "it has no TLS"),
        }[mistake]
        server.deliver(event)
        assert server.wait_for_exit() == 1 and report in server.log.partition("\nerror: ")[2]
        other.deliver(foreign)
        other.wait_until_ready()
        assert other.generate(PROMPT, max_new_tokens=1)


def test_a_host_finds_the_draft_model_for_its_shards(tiny, tmp_path):
    with Launch(tiny, tmp_path, "--draft-model", tiny) as server:
        server.deliver(server.listening())
        server.wait_until_ready()
        assert server.client.get("/info").json()["draft_source"] == "draft_model"
