"""Every call to CUDA's runtime that a step makes. The rest of the back end is torch, and runs on any device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.torch import gpu


class Specs(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    # The most that one block of threads can have.
    shared_bytes: int

    @property
    def has_large_shared_memory(self) -> bool:
        """As an A100 or an H100 has. An A10, an L4 and the GeForce GPUs have 99 KiB."""
        return self.shared_bytes >= 160 << 10


# Each waits for the device.
Download = Callable[[], NDArray[np.int32]]
Stopwatch = Callable[[], int]


class Device(Protocol):
    """All work goes into one stream, in order. So nothing on the device needs a second copy for the next step."""

    @property
    def where(self) -> torch.device: ...

    @property
    def specs(self) -> Specs: ...

    def bind(self) -> None:
        """Makes the GPU and its stream those of the calling thread."""

    def upload(self, size: int, parts: Sequence[tuple[int, NDArray[np.uint8]]]) -> torch.Tensor:
        """Queues one copy of `size` bytes, made of parts at their offsets."""

    def download(self, values: torch.Tensor) -> Download: ...

    def stopwatch(self) -> Callable[[], Stopwatch]:
        """Times what is queued from now until the result is called, in nanoseconds."""

    def capture(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Records `work` without running it. Returns what replays it, and where each replay leaves its output."""

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that `work` holds at once."""

    def free_bytes(self, fraction: float) -> int: ...


class CudaDevice:
    """Pinned buffers come from torch's pool, which hands one out again only when the copies queued on it are done.

    So the host cannot overwrite the inputs of a step in flight, however far ahead it runs.
    """

    def __init__(self, where: torch.device) -> None:
        properties = torch.cuda.get_device_properties(where)
        self.where = where
        self.specs = Specs(
            properties.name,
            (properties.major, properties.minor),
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
        )
        # The default stream cannot be captured. With one stream for all, a graph finds cuBLAS's workspace in place.
        self._stream = torch.cuda.Stream(where)  # type: ignore[no-untyped-call]
        # Graphs never run at once, and each one's output is read before the next runs, so they share their memory.
        self._pool = torch.cuda.graph_pool_handle()
        # torch refuses to capture into a pool whose graphs are all gone.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def bind(self) -> None:
        torch.cuda.set_device(self.where)
        torch.cuda.set_stream(self._stream)

    def upload(self, size: int, parts: Sequence[tuple[int, NDArray[np.uint8]]]) -> torch.Tensor:
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        staged = pinned.numpy()
        for offset, part in parts:
            staged[offset : offset + len(part)] = part
        return pinned.to(self.where, non_blocking=True)

    def download(self, values: torch.Tensor) -> Download:
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        pinned.copy_(values, non_blocking=True)
        arrived = self._mark()

        def wait() -> NDArray[np.int32]:
            self.bind()
            arrived.synchronize()
            return pinned.numpy()

        return wait

    def stopwatch(self) -> Callable[[], Stopwatch]:
        began = self._mark()

        def stop() -> Stopwatch:
            ended = self._mark()

            def wait() -> int:
                self.bind()
                ended.synchronize()
                return int(began.elapsed_time(ended) * 1e6)

            return wait

        return stop

    def capture(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog asks about events from a thread of its own, which would void a capture in the default mode.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = work()
        self._graphs.append(graph)
        return graph.replay, output

    def peak_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.synchronize(self.where)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.where)
        before = torch.cuda.memory_reserved(self.where)
        work()
        return torch.cuda.max_memory_reserved(self.where) - before

    def free_bytes(self, fraction: float) -> int:
        return gpu.free_bytes(self.where, fraction)

    def _mark(self) -> torch.cuda.Event:
        # A thread that waits for a blocking event sleeps, and leaves its core to the router.
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event
