"""A rank's device. Every call to CUDA's runtime that a step makes is here, so the rest runs on any device."""

import gc
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen import gpus, host

# CUDA's own share of a process, which torch does not count.
_CONTEXT_BYTES = 512 << 20


class Specs(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    # The most that one block of threads can have.
    shared_bytes: int
    # Only a real GPU's times can choose between kernels.
    can_time: bool = False

    @property
    def has_large_shared_memory(self) -> bool:
        """As an A100 or an H100 has. An A10, an L4 and the GeForce GPUs have 99 KiB."""
        return self.shared_bytes >= 160 << 10


# Each waits for the device.
Download = Callable[[], NDArray[np.int32]]
Stopwatch = Callable[[], int]


class Device:
    """The CPU, which some ranks share. It has done its work by the time that a call returns."""

    kind = "cpu"
    where = torch.device("cpu")

    def __init__(self, ranks: int = 1) -> None:
        self._ranks = ranks

    def choose_dtype(self, stored: str, asked: str | None) -> str:
        return asked or "float32"

    def bind(self) -> None:
        """Makes the device and its stream those of the calling thread."""

    def zeros(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Of `size` bytes. NumPy's zeros, unlike torch's, take no memory until they are written."""
        return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype) if size else torch.empty(0, dtype=dtype)

    def upload(self, size: int, parts: Sequence[tuple[int, NDArray[np.uint8]]]) -> torch.Tensor:
        """Queues one copy of `size` bytes, made of parts at their offsets."""
        return _pack(torch.empty(size, dtype=torch.uint8), parts)

    def write(self, target: torch.Tensor, values: NDArray[Any]) -> None:
        """Queues a copy into a contiguous tensor, whose type the values are converted to on the host."""
        target.copy_(_on_host(values))

    def download(self, values: torch.Tensor) -> Download:
        return values.clone().numpy

    def stopwatch(self) -> Callable[[], Stopwatch]:
        """Times what is queued from now until the result is called, in nanoseconds."""
        began = time.perf_counter_ns()

        def stop() -> Stopwatch:
            elapsed = time.perf_counter_ns() - began
            return lambda: elapsed

        return stop

    def free_bytes(self, gpu_fraction: float) -> int:
        return host.available_memory() // self._ranks


class GpuDevice(Device, ABC):
    """All work goes into one stream, in order. So nothing on the device needs a second copy for the next step."""

    kind = "cuda"
    specs: Specs

    def choose_dtype(self, stored: str, asked: str | None) -> str:
        # Older GPUs only emulate bfloat16, though torch says that they support it.
        has_bfloat16 = self.specs.capability >= (8, 0)
        if asked == "bfloat16" and not has_bfloat16:
            raise gpus.no_bfloat16()
        return asked or gpus.default_dtype(stored, has_bfloat16=has_bfloat16)

    def zeros(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(size // dtype.itemsize, dtype=dtype, device=self.where)

    @abstractmethod
    def capture(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """Records `work` without running it. Returns what replays it, and where each replay leaves its output."""

    def break_graph(self, launch: Callable[..., None], *tensors: torch.Tensor) -> None:
        """Calls `launch` with the tensors. Within the `work` of a capture, each replay does so, between two graphs."""
        launch(*tensors)

    def limit_memory(self, more_bytes: int) -> None:
        """Holds torch's pool to what it has and that many more, so that it gives memory back rather than grow."""

    @abstractmethod
    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that `work` holds at once."""


class CudaDevice(GpuDevice):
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
            can_time=True,
        )
        # The default stream cannot be captured. With one stream for all, a graph finds cuBLAS's workspace in place.
        self._stream = torch.cuda.Stream(where)  # type: ignore[no-untyped-call]
        # Graphs never run at once, and each one's output is read before the next runs, so they share their memory.
        self._pool = torch.cuda.graph_pool_handle()
        # torch refuses to capture into a pool whose graphs are all gone.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # During a capture: what a replay is to call, so far.
        self._pieces: list[Callable[[], None]] | None = None

    def bind(self) -> None:
        torch.cuda.set_device(self.where)
        torch.cuda.set_stream(self._stream)

    def upload(self, size: int, parts: Sequence[tuple[int, NDArray[np.uint8]]]) -> torch.Tensor:
        return _pack(torch.empty(size, dtype=torch.uint8, pin_memory=True), parts).to(self.where, non_blocking=True)

    def write(self, target: torch.Tensor, values: NDArray[Any]) -> None:
        pinned = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
        target.copy_(pinned.copy_(_on_host(values)), non_blocking=True)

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
        torch.cuda.synchronize(self.where)
        self._pieces = pieces = []
        # Freeing a pinned buffer, a graph or one of Triton's modules calls CUDA in ways that a capture forbids.
        collects = gc.isenabled()
        gc.disable()
        try:
            self._begin_graph()
            output = work()
            pieces.append(self._end_graph())
        finally:
            if collects:
                gc.enable()
        self._pieces = None

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay, output

    def break_graph(self, launch: Callable[..., None], *tensors: torch.Tensor) -> None:
        if self._pieces is None:
            launch(*tensors)
        else:
            self._pieces.append(self._end_graph())
            self._pieces.append(partial(launch, *(_without_ownership(own) if own.numel() else own for own in tensors)))
            self._begin_graph()

    def peak_bytes(self, work: Callable[[], object]) -> int:
        torch.cuda.synchronize(self.where)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.where)
        before = torch.cuda.memory_reserved(self.where)
        work()
        return torch.cuda.max_memory_reserved(self.where) - before

    def free_bytes(self, gpu_fraction: float) -> int:
        """What this process may still take, if all that it has must stay within that fraction of the GPU."""
        torch.cuda.synchronize(self.where)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.where)
        return max(min(free, int(gpu_fraction * total) - torch.cuda.memory_reserved(self.where) - _CONTEXT_BYTES), 0)

    def limit_memory(self, more_bytes: int) -> None:
        total = torch.cuda.mem_get_info(self.where)[1]
        share = (torch.cuda.memory_reserved(self.where) + more_bytes) / total
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), self.where)

    def _begin_graph(self) -> None:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # NCCL's watchdog asks about events from a thread of its own, which would void a capture in the default mode.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end_graph(self) -> Callable[[], None]:
        with warnings.catch_warnings():
            # Two breaks may follow each other.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graphs[-1].capture_end()
        return self._graphs[-1].replay

    def _mark(self) -> torch.cuda.Event:
        # A thread that waits for a blocking event sleeps, and leaves its core to the router.
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event


def _without_ownership(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, which the graphs' pool may hand out again. Else each graph would keep every layer's operands."""
    storage = tensor.untyped_storage()
    layout = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=tensor.device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _on_host(values: NDArray[Any]) -> torch.Tensor:
    """torch warns of an array that cannot be written, such as a view of a file."""
    return torch.from_numpy(np.require(values, requirements="W"))


def _pack(buffer: torch.Tensor, parts: Sequence[tuple[int, NDArray[np.uint8]]]) -> torch.Tensor:
    staged = buffer.numpy()
    for offset, part in parts:
        staged[offset : offset + len(part)] = part
    return buffer
