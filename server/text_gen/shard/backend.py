"""Chooses and loads a shard's back end. torch takes seconds to import, so only the paths that need it do."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from text_gen import _native, host, models
from text_gen.backends.base import Backend
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.loading import Loader, Progress
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.tensors import read_tensors
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.options import GpuOptions

if TYPE_CHECKING:
    from text_gen.backends.eager.device import Device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """Where a shard runs, and how it reaches the other ranks."""

    rank: Rank
    on_gpu: bool
    shared_memory_fd: int | None
    meeting_file: Path
    gpu: GpuOptions = field(default_factory=GpuOptions)

    def cpu_group(self) -> _native.Group | None:
        fd = self.shared_memory_fd
        return None if fd is None else _native.Group(fd, self.rank.index, self.rank.count)


def load_backend(
    config: Config, place: Place, dtype: str | None, progress: Progress, *, trust_remote_code: bool
) -> Backend:
    folder = config.path.parent
    try:
        model = models.describe(config, place.rank)
        tensors = layout.arrange(model, read_tensors(folder)).tensors
    except NotNative as reason:
        logger.info("%s: %s", reason.what, reason.why)
        from text_gen.backends.fallback.loading import load_fallback
        from text_gen.backends.fallback.source import Source

        return load_fallback(Source.find(folder, trust_remote_code=trust_remote_code), _torch_device(place), dtype)
    if untied := layout.untied_if_needed(config, model, tensors):
        if place.rank.index == 0:
            logger.warning("config.json ties the output head to the embedding, but they differ; using both as stored")
        model = models.describe(untied, place.rank)
    loader = Loader(model, tensors, progress)
    if place.on_gpu:
        from text_gen.backends.eager.backend import EagerBackend

        return EagerBackend(model, loader, dtype, _torch_device(place))
    return CpuBackend(model, loader, dtype, place.rank, place.cpu_group())


def _torch_device(place: Place) -> "Device":
    import torch

    from text_gen.backends.eager.collectives import Alone, Distributed, SharedMemory
    from text_gen.backends.eager.device import Device, claim_gpu

    rank = place.rank
    threads = rank.threads(host.available_cpus())
    torch.set_num_threads(threads)
    if place.on_gpu:
        gpu = claim_gpu(rank)
        return Device(gpu, Distributed(rank, gpu, place.meeting_file) if rank.count > 1 else Alone())
    logger.info("Computing with torch on %d thread%s", threads, "s" * (threads > 1))
    group = place.cpu_group()
    return Device(torch.device("cpu"), SharedMemory(rank, group) if group else Alone())
