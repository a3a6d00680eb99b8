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
from text_gen.options import GpuOptions, Quantize, cannot_quantize

if TYPE_CHECKING:
    import torch

    from text_gen.backends.eager.collectives import Alone, Distributed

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
    config: Config,
    place: Place,
    dtype: str | None,
    progress: Progress,
    *,
    quantize: Quantize | None = None,
    trust_remote_code: bool,
) -> Backend:
    folder = config.path.parent
    try:
        model = models.describe(config, place.rank)
        tensors = layout.arrange(model, read_tensors(folder)).tensors
    except NotNative as reason:
        if quantize:
            raise cannot_quantize(quantize) from reason
        logger.info("%s: %s", reason.what, reason.why)
        return _through_transformers(folder, place, dtype, trust_remote_code=trust_remote_code)
    if untied := layout.untied_if_needed(config, model, tensors):
        if place.rank.index == 0:
            logger.warning("config.json ties the output head to the embedding, but they differ; using both as stored")
        model = models.describe(untied, place.rank)
    loader = Loader(model, tensors, progress, quantize)
    if place.on_gpu:
        from text_gen.backends.cuda.backend import CudaBackend
        from text_gen.backends.cuda.card import CudaCard
        from text_gen.backends.eager.gpu import choose_dtype

        where, collectives = _claim_gpu(place)
        card = CudaCard(where)
        dtype = choose_dtype(card.specs.capability, loader.stored_dtype, dtype)
        return CudaBackend(model, lambda weights: weights.load(loader), dtype, card, collectives, place.gpu, quantize)
    return CpuBackend(model, loader, dtype, place.rank, place.cpu_group())


def _through_transformers(folder: Path, place: Place, dtype: str | None, *, trust_remote_code: bool) -> Backend:
    import torch

    from text_gen.backends.cuda.card import CudaCard
    from text_gen.backends.eager.collectives import Alone, SharedMemory
    from text_gen.backends.eager.device import Device
    from text_gen.backends.eager.gpu import explaining_memory
    from text_gen.backends.fallback.loading import load_fallback
    from text_gen.backends.fallback.paged import PagedBackend
    from text_gen.backends.fallback.source import Source

    source = Source.find(folder, trust_remote_code=trust_remote_code)
    if place.on_gpu:
        where, ranks = _claim_gpu(place)
        with explaining_memory(where, "for the weights", "Free the GPU, or raise --num-shard"):
            backend = load_fallback(source, Device(where, ranks, place.gpu.memory_fraction), dtype)
        if isinstance(backend, PagedBackend):
            backend.use_gpu_attention(CudaCard(where), place.gpu.attention, ranks.least)
        elif place.gpu.attention != "auto":
            logger.warning("--attention does nothing for a model that keeps transformers' own cache")
        return backend
    threads = _set_torch_threads(place.rank)
    logger.info("Computing with torch on %d thread%s", threads, "s" * (threads > 1))
    group = place.cpu_group()
    collectives = SharedMemory(place.rank, group) if group else Alone()
    return load_fallback(source, Device(torch.device("cpu"), collectives), dtype)


def _claim_gpu(place: Place) -> tuple["torch.device", "Alone | Distributed"]:
    from text_gen.backends.eager.collectives import Alone, Distributed
    from text_gen.backends.eager.gpu import claim

    _set_torch_threads(place.rank)
    where = claim(place.rank)
    return where, Distributed(place.rank, where, place.meeting_file) if place.rank.count > 1 else Alone()


def _set_torch_threads(rank: Rank) -> int:
    import torch

    torch.set_num_threads(threads := rank.threads(host.available_cpus()))
    return threads
