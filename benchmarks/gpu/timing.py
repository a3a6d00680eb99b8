"""How the stages time a kernel."""

import time
from collections.abc import Callable

from text_gen.backends.torch import tuning
from text_gen.backends.torch.device import GpuDevice


def seconds(device: GpuDevice, work: Callable[[], object]) -> float:
    """On the GPU and with a cold L2 cache, after a run that compiles. A stand-in's time means nothing."""
    began = time.perf_counter()
    work()
    return tuning.gpu_seconds(work) if device.specs.can_time else time.perf_counter() - began
