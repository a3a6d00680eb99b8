"""The launcher's child for work on a cluster. It prints the agent's events as its own."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from text_gen import events
from text_gen.checkpoint import files
from text_gen.cluster.agent import Event
from text_gen.cluster.job import Bundle, ClusterRequest, Incarnation, Manifest
from text_gen.cluster.placement import Placement, hosts
from text_gen.cluster.sizing import Host, choose_bundle
from text_gen.errors import Failure

logger = logging.getLogger(__name__)

# For room that the cluster has, but that another job holds or is just giving back.
_ROOM_SECONDS = 15
# How long a host that could not serve is passed over. It may have been mended by then.
_AVOID_SECONDS = 60


def check(request: ClusterRequest, run_directory: Path | None) -> None:
    """Checks on a host that could serve, since this machine need have neither the model nor the means to run it."""
    bundle = choose_bundle(request, hosts())
    placement = Placement(bundle)
    host = _first_host(placement, request, bundle)
    logger.info("Checking on %s. Each replica reserves %s", host.address, bundle)
    try:
        agent = placement.start_agent(request, host)
        for event in placement.events(agent.check.remote(is_start=run_directory is not None)):
            if event["event"] in ("checked", "refused", "failure"):
                break
            events.emit(**event)
    except Failure as failure:
        raise _on(host, failure) from None
    placement.release()
    if faults := [_on(host, fault) for fault in _faults(event)]:
        events.emit("refused", faults=[vars(fault) for fault in faults])
    elif run_directory:
        own = event["adapters"]
        manifest = asdict(
            Manifest(bundle, event["sha"], event["fingerprints"], own["adapters"], own["default_adapter"])
        )
        stored = _store(event, run_directory)
        events.emit("prepared", id=event["id"], sha=event["sha"], cluster=manifest, **stored, **own)


def serve(request: ClusterRequest, incarnation: Incarnation) -> None:
    """Goes on until the launcher ends it, or the host is lost."""
    bundle = incarnation.manifest.bundle
    avoided = {host.id for host in hosts() if host.address in incarnation.failed_hosts}
    if not _leaves_a_host(avoided, bundle):
        avoided.clear()
    while True:
        placement = Placement(bundle, avoided)
        host = placement.wait(_AVOID_SECONDS) if incarnation.is_restart else _first_host(placement, request, bundle)
        # Only to forgive a host is it worth losing the place in Ray's queue.
        while host is None and not avoided:
            host = placement.wait(_AVOID_SECONDS)
        if host is None:
            avoided.clear()
            placement.release()
            continue
        events.emit("placed", host=host.address)
        try:
            stream = _start_shards(placement, request, incarnation, host)
            break
        except Failure as failure:
            avoided.add(host.id)
            if not incarnation.is_restart or not _leaves_a_host(avoided, bundle):
                raise
            logger.error("%s\nwhy: %s\nfix: %s", *_on(host, failure).args)
            events.emit("placed", host=None)
            placement.release()
    logger.info("Starting the shards on %s", host.address)
    for event in stream:
        events.emit(**event)


def _leaves_a_host(avoided: set[str], bundle: Bundle) -> bool:
    return any(host.capacity(bundle) for host in hosts() if host.id not in avoided)


def _start_shards(
    placement: Placement, request: ClusterRequest, incarnation: Incarnation, host: Host
) -> Iterator[Event]:
    """Returns the events that follow."""
    # Each stage starts a Python, on a disk that may be cold. Saying this again restarts --startup-timeout.
    note_progress = partial(events.emit, "placed", host=host.address)
    stream = placement.events(placement.start_agent(request, host).serve.remote(incarnation))
    note_progress()
    while (event := next(stream))["event"] != "accepted":
        if faults := _faults(event):
            raise faults[0]
        if event["event"] in ("began", "plan"):
            note_progress()
        else:
            events.emit(**event)
    note_progress()
    return stream


def _first_host(placement: Placement, request: ClusterRequest, bundle: Bundle) -> Host:
    seconds = request.wait or _ROOM_SECONDS
    if host := placement.wait(seconds):
        return host
    raise Failure(
        "The Ray cluster has no room for a replica",
        f"no host has had {bundle} free for {seconds} s",
        "See with `ray status` what is using them, lower --ray-cpus, or wait longer with --ray-wait",
    )


def _faults(event: Event) -> list[Failure]:
    faults = [event] if event["event"] == "failure" else event.get("faults", [])
    return [Failure(fault["what"], fault["why"], fault["remedy"]) for fault in faults]


def _on(host: Host, failure: Failure) -> Failure:
    """The launcher does the same for a group that it has heard is placed."""
    return Failure(f"On {host.address}: {failure.what}", failure.why, failure.remedy)


def _store(checked: Event, run_directory: Path) -> dict[str, str | None]:
    """Writes the files that the router reads."""
    folder, config = run_directory / "tokenizer", run_directory / "tokenizer_config.json"
    contents = {folder / name: content for name, content in checked["files"].items()}
    if checked["tokenizer_config"]:
        contents[config] = checked["tokenizer_config"]
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        remedy = "Make room there, or set TMPDIR to another folder"
        raise Failure(f"Cannot copy the tokenizer to {folder}", error.strerror or str(error), remedy) from None
    return {"tokenizer": str(folder / files.TOKENIZER), "tokenizer_config": str(config) if config in contents else None}
