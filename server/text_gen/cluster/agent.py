"""The actor on a replica's host. It does there what the launcher does on its own machine, and queues the events."""

import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, Queue
from typing import Any

from text_gen import host
from text_gen.checkpoint import files
from text_gen.cluster.fingerprint import fingerprints, require_same, require_same_adapters
from text_gen.cluster.job import Bundle, ClusterRequest, Incarnation
from text_gen.cluster.processes import Child
from text_gen.cluster.sizing import Host
from text_gen.errors import Failure
from text_gen.scratch import scratch_folder

Event = dict[str, Any]

# An agent that nobody has polled for this long has lost its launcher, whatever Ray believes.
LEASE_SECONDS = 15
_POLL_SECONDS = 1
_MOST_EVENTS = 1000
_FOR_THE_ROUTER = (files.TOKENIZER, *files.TOKENIZER_SETTINGS)


class Agent:
    """Its methods return at once, so that silence means a lost host. Each does one job, and ends with its placement."""

    def __init__(self, request: ClusterRequest, bundle: Bundle, where: Host) -> None:
        self._request, self._bundle, self._host = request, bundle, where
        self._events: Queue[Event] = Queue(_MOST_EVENTS)
        self._polled = threading.Event()
        threading.Thread(target=self._keep_lease, daemon=True).start()

    def check(self, *, is_start: bool) -> None:
        """Ends with `checked`, `refused` or `failure`."""
        self._in_background(lambda: self._check(is_start=is_start))

    def serve(self, incarnation: Incarnation) -> None:
        """Says `began`, then `accepted` and starts the shards, or else ends with `refused` or `failure`."""
        self._emit("began")
        self._in_background(lambda: self._serve(incarnation))

    def poll(self) -> list[Event]:
        self._polled.set()
        events: list[Event] = []
        with suppress(Empty):
            while len(events) < _MOST_EVENTS:
                events.append(self._events.get(block=not events, timeout=_POLL_SECONDS))
        return events

    def _keep_lease(self) -> None:
        while self._polled.wait(LEASE_SECONDS):
            self._polled.clear()
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    def _emit(self, event: str, **fields: object) -> None:
        self._events.put({"event": event, **fields})

    def _report(self, task: str, done: int, total: int) -> None:
        self._emit("progress", task=task, done=done, total=total)

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Failure as failure:
                self._emit("failure", what=failure.what, why=failure.why, remedy=failure.remedy)
            except Exception as error:
                self._emit("log", level="error", message=traceback.format_exc())
                why, remedy = f"{type(error).__name__}: {error}", "Check the host's disk and limits, or report it"
                self._emit("failure", what="The work could not be started", why=why, remedy=remedy)

        threading.Thread(target=run, daemon=True).start()

    def _check(self, *, is_start: bool) -> None:
        prepared = self._prepare(run_directory=str(scratch_folder()) if is_start else None)
        if not is_start:
            return self._emit("checked")
        beside, config = Path(prepared["tokenizer"]).parent, prepared["tokenizer_config"]
        self._emit(
            "checked",
            id=prepared["id"],
            sha=prepared["sha"],
            fingerprints=fingerprints(Path(prepared["folder"]), self._report),
            files={name: (beside / name).read_bytes() for name in _FOR_THE_ROUTER if (beside / name).is_file()},
            tokenizer_config=config and Path(config).read_bytes(),
            adapters=_portable_adapters(prepared),
        )

    def _serve(self, incarnation: Incarnation) -> None:
        scratch, ranks = scratch_folder(), range(self._request.shards)
        manifest = incarnation.manifest
        pin = {"revision": manifest.sha} if manifest.sha else {}
        prepared = self._prepare(run_directory=str(scratch), lora_adapters=manifest.adapters, **pin)
        folder = Path(prepared["folder"]).resolve()
        require_same(folder, manifest.fingerprints, self._report)
        require_same_adapters(
            [*prepared.get("adapters", []), prepared.get("default_adapter")],
            [*manifest.adapters, manifest.default_adapter],
        )
        self._emit("accepted")

        fd = host.memory_file() if len(ranks) > 1 else None
        own = {"folder": str(folder), "ip": self._host.address, "router_certificate": incarnation.router_certificate}
        own |= {"rendezvous_file": str(scratch / "rendezvous"), "draft_folder": prepared["draft_folder"]}
        shards = [self._start(["serve", "--rank", str(rank)], own, fd) for rank in ranks]
        with ThreadPoolExecutor(len(ranks)) as pool:
            list(pool.map(self._follow_shard, ranks, shards))

    def _follow_shard(self, rank: int, shard: Child) -> None:
        def relay(line: str) -> None:
            self._emit("relayed", rank=rank, line=line)

        code = shard.follow(relay, lambda line: relay(json.dumps({"level": "warning", "message": line})))
        self._emit("exited", rank=rank, code=code, last_lines=list(shard.last_lines), oom_evidence=shard.oom_evidence())

    def _prepare(self, **own: object) -> Event:
        """Checks this host, and fetches the model if it lacks it."""
        child = self._start(["prepare"], own)
        prepared: Event = {}

        def sort(line: str) -> None:
            event = _parse(line)
            if event["event"] == "prepared":
                prepared.update(event)
            else:
                self._events.put(event)

        # The relay stops at the first failure, so this one counts only if the child has named none.
        if code := child.follow(sort, lambda line: self._emit("log", level="warning", message=line)):
            why = f"it was killed by signal {-code}" if code < 0 else f"it exited with status {code}"
            remedy = "Check the host's memory, and run text-gen-launcher --check there"
            raise Failure("The process that fetches the model failed", "\n".join([why, *child.last_lines]), remedy)
        return prepared

    def _start(self, arguments: list[str], own: Mapping[str, object], fd: int | None = None) -> Child:
        options = {**self._request.options, **own, "device": self._bundle.device, "shared_memory_fd": fd}
        variables = {"TEXT_GEN_REPLICAS": str(self._host.divisor(self._bundle, host.available_cpus()))}
        return Child(arguments, options, variables, self._request.working_folder, [] if fd is None else [fd])


def _portable_adapters(prepared: Event) -> Event:
    """The fields about adapters, with sources that mean the same on every host."""

    def portable(adapter: Event) -> Event:
        return adapter | {"source": adapter["portable"]}

    default = prepared.get("default_adapter")
    return {name: prepared.get(name) for name in ("max_loras", "max_lora_rank")} | {
        "adapters": list(map(portable, prepared.get("adapters", []))),
        "default_adapter": default and portable(default),
    }


def _parse(line: str) -> Event:
    """Libraries print what they like, and all of it belongs in the log."""
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict) and "event" in event:
            return event
    return {"event": "log", "level": "info", "message": line}
