"""Hands the shard's steps to whatever traces them."""

import time
from collections.abc import Callable

from text_gen.proto.shard_pb2 import Step

# Each is given a step, and when it began and ended in nanoseconds since the epoch.
_observers: list[Callable[[Step, int, int], None]] = []


def export_to(endpoint: str, service_name: str, rank: int) -> None:
    """Only this imports OpenTelemetry, which is slow to load."""
    from text_gen.shard import spans

    _observers.append(spans.start(endpoint, service_name, rank))


def record(step: Step, began: int) -> None:
    """To be called for every step, in order, once it is done. `began` is from `time.perf_counter_ns`."""
    for observe in _observers:
        ended = time.time_ns()
        observe(step, ended - (time.perf_counter_ns() - began), ended)
