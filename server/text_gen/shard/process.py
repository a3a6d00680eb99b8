"""From a model's folder to a listening shard."""

import os
import time
from pathlib import Path
from typing import NoReturn

from text_gen import _native, events, models
from text_gen.backends.base import Backend
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.loading import Loader, Progress
from text_gen.checkpoint.config import Config, end_of_sequence_ids
from text_gen.checkpoint.tensors import read_tensors
from text_gen.layers.split import Rank
from text_gen.shard.service import Service


def serve(
    folder: Path,
    *,
    rank: int,
    world_size: int,
    socket: Path,
    device: str,
    dtype: str | None,
    shared_memory_fd: int | None,
) -> NoReturn:
    own = Rank(rank, world_size)
    config = Config.read(folder)
    model, end_ids = models.describe(config, own), end_of_sequence_ids(config)
    loader = Loader(model, read_tensors(folder), _progress_events())
    backend: Backend
    if device == "cuda" or (device == "auto" and _has_gpu()):
        # torch takes seconds to import, and the CPU path has no need of it.
        from text_gen.backends.eager.backend import EagerBackend
        from text_gen.backends.eager.device import claim_gpu, join_group

        gpu = claim_gpu(own)
        if world_size > 1:
            join_group(gpu, own, socket.with_name(f"{socket.name.rpartition('-')[0]}-meeting"))
        backend = EagerBackend(model, loader, dtype, own, gpu)
    else:
        group = None if shared_memory_fd is None else _native.Group(shared_memory_fd, rank, world_size)
        backend = CpuBackend(model, loader, dtype, own, group)

    service = Service(backend, end_ids, leads=rank == 0)
    service.listen(socket)
    events.emit("listening")
    service.wait()


def _has_gpu() -> bool:
    """By the driver's device files: NVIDIA's own, or WSL's together with its CUDA library."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return Path("/dev/nvidiactl").exists() or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def _progress_events() -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last > 0.1:
            last = time.monotonic()
            events.progress("Loading weights", done, total)

    return report
