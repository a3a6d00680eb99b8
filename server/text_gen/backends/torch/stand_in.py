"""A GPU played by the CPU, so that all that the back end does on a GPU can be run without one."""

from collections.abc import Callable

import torch

from text_gen.backends.torch.device import GpuDevice, Specs

_SPECS = Specs("a CPU standing in for a GPU", (9, 0), 1, 227 << 10)


class StandInDevice(GpuDevice):
    """Its memory is only a figure. Triton's kernels run on it if `TRITON_INTERPRET=1` was set before its import."""

    def __init__(self, specs: Specs = _SPECS, memory: int = 4 << 30) -> None:
        self.specs, self._memory = specs, memory

    def capture(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Like a graph, a replay sees only the tensors and host values that `work` had, and has one output."""
        output = torch.full_like(work(), torch.nan)

        def replay() -> None:
            output.copy_(work())

        return replay, output

    def peak_bytes(self, work: Callable[[], object]) -> int:
        work()
        return 0

    def free_bytes(self, gpu_fraction: float) -> int:
        return int(self._memory * gpu_fraction)
