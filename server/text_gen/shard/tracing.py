"""Hands the shard's steps to whatever traces them."""

import time
from collections.abc import Callable
from typing import Any

# Each is given a `Step` message, and when it began and ended in nanoseconds since the epoch.
_observers: list[Callable[[Any, int, int], None]] = []


def record(step: Any, began: int) -> None:
    """To be called for every `Step` message, in order, once it is done. `began` is from `time.perf_counter_ns`."""
    for observe in _observers:
        ended = time.time_ns()
        observe(step, ended - (time.perf_counter_ns() - began), ended)
