"""Room for one replica, on one host. Ray takes it back, and ends the agent there, when this process ends."""

import logging
import time
from collections.abc import Collection, Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from text_gen import _native
from text_gen.cluster.agent import Agent, Event
from text_gen.cluster.job import Bundle, ClusterRequest
from text_gen.cluster.sizing import Host
from text_gen.errors import Failure

logger = logging.getLogger(__name__)

# For a worker process to start, on a disk that may be cold.
_START_SECONDS = 60
# Longer than the router waits for a ping, and shorter than the agent's lease.
_SILENCE_SECONDS = 10
_QUIET_SECONDS = 3
_LOOK_AT_THE_HOST = "Check the host and the network, and `ray status`"


def hosts() -> list[Host]:
    return [
        Host(
            node["NodeID"], node["NodeManagerAddress"], *(int(node["Resources"].get(key, 0)) for key in ("CPU", "GPU"))
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


class Placement:
    def __init__(self, bundle: Bundle, avoided: Collection[str] = ()) -> None:
        self._bundle, self._asked, self._has_logged = bundle, time.monotonic(), False
        # One bundle, since ranks share memory, and need to see each other's GPUs.
        resources = {"CPU": bundle.cpus} | ({"GPU": bundle.gpus} if bundle.gpus else {})
        selector = [{"ray.io/node-id": f"!in({','.join(avoided)})"}] if avoided else None
        self._group = ray.util.placement_group([resources], bundle_label_selector=selector)

    def wait(self, seconds: float) -> Host | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._group.wait(1):
                node = self._node()
                # If it has died since, Ray is finding another.
                if host := next((host for host in hosts() if host.id == node), None):
                    return host
            if not self._has_logged and time.monotonic() - self._asked > _QUIET_SECONDS:
                self._has_logged = True
                logger.info("Waiting for a host with %s free", self._bundle)
        return None

    def start_agent(self, request: ClusterRequest, host: Host) -> Any:
        # Nested, so that Ray sends its code, and it runs where text-gen is missing too.
        def describe() -> tuple[str, str | None, str]:
            import importlib
            import sys

            try:
                return sys.executable, importlib.import_module("text_gen._native").VERSION, ""
            except Exception as error:
                return sys.executable, None, str(error)

        options = {"scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, 0), "num_cpus": 0}
        task = ray.remote(describe).options(**options, max_retries=0).remote()
        python, version, fault = _get(task, _START_SECONDS)
        if self._node() != host.id:
            raise Failure("The host was lost", "Ray has moved the placement to another", _LOOK_AT_THE_HOST)
        remedy = f"Install text-gen {_native.VERSION} on every host, in the environment that `ray start` runs in"
        if version is None:
            raise Failure("text-gen is not installed", f"{python} cannot import it ({fault})", remedy)
        if version != _native.VERSION:
            why = f"{python} has version {version}, and the launcher is version {_native.VERSION}"
            raise Failure("text-gen is of another release", why, remedy)

        options |= {"num_cpus": self._bundle.cpus, "num_gpus": self._bundle.gpus, "enable_task_events": False}
        self._agent = ray.remote(Agent).options(**options).remote(request, self._bundle, host)
        return self._agent

    def events(self, job: Any) -> Iterator[Event]:
        """Those of the agent's `job`, for as long as its host answers."""
        _get(job, _START_SECONDS)
        while True:
            yield from _get(self._agent.poll.remote(), _SILENCE_SECONDS)

    def release(self) -> None:
        ray.util.remove_placement_group(self._group)

    def _node(self) -> str:
        return str(ray.util.placement_group_table(self._group)["bundles_to_node_id"][0])


def _get(answer: Any, seconds: int) -> Any:
    try:
        return ray.get(answer, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise Failure("The host was lost", f"it has not answered for {seconds} s", _LOOK_AT_THE_HOST) from None
    except ray.exceptions.RayError as error:
        raise Failure("Ray's worker was lost", str(error).strip(), _LOOK_AT_THE_HOST) from None
