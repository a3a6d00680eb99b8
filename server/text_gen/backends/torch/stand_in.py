"""A GPU played by the CPU, so that all the rest of the back end can be run without one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.torch.device import Download, Specs, Stopwatch

_SPECS = Specs("a CPU standing in for a GPU", (9, 0), 1, 227 << 10)


@dataclass
class StandInDevice:
    """Its memory is only a figure. Triton's kernels run on it if `TRITON_INTERPRET=1` was set before its import."""

    specs: Specs = _SPECS
    memory: int = 4 << 30
    where = torch.device("cpu")

    def bind(self) -> None:
        pass

    def upload(self, size: int, parts: Sequence[tuple[int, NDArray[np.uint8]]]) -> torch.Tensor:
        staged = np.empty(size, np.uint8)
        for offset, part in parts:
            staged[offset : offset + len(part)] = part
        return torch.from_numpy(staged)

    def download(self, values: torch.Tensor) -> Download:
        return values.clone().numpy

    def stopwatch(self) -> Callable[[], Stopwatch]:
        began = time.perf_counter_ns()

        def stop() -> Stopwatch:
            elapsed = time.perf_counter_ns() - began
            return lambda: elapsed

        return stop

    def capture(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Like a graph, a replay sees only the tensors and host values that `work` had, and has one output."""
        output = torch.full_like(work(), torch.nan)

        def replay() -> None:
            output.copy_(work())

        return replay, output

    def peak_bytes(self, work: Callable[[], object]) -> int:
        work()
        return 0

    def free_bytes(self, fraction: float) -> int:
        return int(self.memory * fraction)
