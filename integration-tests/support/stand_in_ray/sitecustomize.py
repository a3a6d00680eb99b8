"""On the PYTHONPATH, this takes Ray's place. The real agent runs inside the relay, and its shards listen on loopback.

A test plays the network through the folder that NETWORK names. All that Ray would carry is added to `carried` there.
Each shard's `listening` event is written to `PID.sent`, and the launcher gets what the test puts in `PID.delivered`.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

if sys.orig_argv[-1] == "cluster":
    from text_gen.cluster import connection
    from text_gen.cluster.agent import Agent
    from text_gen.cluster.sizing import Host

    NETWORK, HOST = Path(os.environ["NETWORK"]), Host("id", "127.0.0.1", cpus=2, gpus=0)

    def carry(*values):
        with (NETWORK / "carried").open("a") as carried:
            print(*values, file=carried)

    def remote(method):
        def call(*arguments, **named):
            carry(arguments, named)
            method(*arguments, **named)

        return SimpleNamespace(remote=call)

    def intercept(line):
        draft, delivered = NETWORK / f"{os.getpid()}.draft", NETWORK / f"{os.getpid()}.delivered"
        draft.write_text(line)
        draft.rename(draft.with_suffix(".sent"))
        while not delivered.exists():
            time.sleep(0.01)
        return delivered.read_text()

    class Placement:
        def __init__(self, bundle, avoided=()):
            self._bundle = bundle

        def wait(self, seconds):
            return HOST

        def start_agent(self, request, host):
            carry(request)
            self._agent = Agent(request, self._bundle, host)
            return SimpleNamespace(check=remote(self._agent.check), serve=remote(self._agent.serve))

        def events(self, job):
            while True:
                for event in self._agent.poll():
                    carry(event)
                    if event["event"] == "relayed" and json.loads(event["line"]).get("event") == "listening":
                        event["line"] = intercept(event["line"])
                    yield event

        def release(self):
            pass

    connection.join = lambda address: None
    sys.modules["ray"] = sys.modules["ray.exceptions"] = SimpleNamespace(RayError=ConnectionError)
    sys.modules["text_gen.cluster.placement"] = SimpleNamespace(Placement=Placement, hosts=lambda: [HOST])
