"""Chooses and loads a shard's back end. torch takes seconds to import, so only the paths that need it do."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from text_gen import _native, host, models
from text_gen.backends.base import Backend
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.loading import Loader, Progress
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.tensors import read_tensors
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.options import ShardOptions, cannot_quantize

if TYPE_CHECKING:
    import torch

    from text_gen.backends.torch.collectives import Alone, Distributed

logger = logging.getLogger(__name__)


def load_backend(config: Config, options: ShardOptions, progress: Progress) -> Backend:
    rank, quantize = Rank(options.rank, options.shards), options.quantize
    try:
        model = models.describe(config, rank, trust_remote_code=options.trust_remote_code)
        tensors = layout.arrange(model, read_tensors(options.folder)).tensors
    except NotNative as reason:
        if quantize:
            raise cannot_quantize(quantize) from reason
        logger.info("%s: %s", reason.what, reason.why)
        return _through_transformers(options, rank)
    if untied := layout.untied_if_needed(config, model, tensors):
        if rank.index == 0:
            logger.warning("config.json ties the output head to the embedding, but they differ; using both as stored")
        model = models.describe(untied, rank)
    loader = Loader(model, tensors, progress, quantize)
    if options.on_gpu:
        from text_gen.backends.torch.backend import CudaBackend
        from text_gen.backends.torch.device import CudaDevice
        from text_gen.backends.torch.gpu import choose_dtype
        from text_gen.backends.torch.weights import Weights

        where, collectives = _claim_gpu(options, rank)
        device = CudaDevice(where)
        dtype = choose_dtype(device.specs.capability, loader.stored_dtype, options.dtype)
        fill = partial(Weights.load, loader=loader)
        return CudaBackend(model, fill, dtype, device, collectives, options.gpu, quantize)
    return CpuBackend(model, loader, options.dtype, rank, _cpu_group(options))


def _through_transformers(options: ShardOptions, rank: Rank) -> Backend:
    import torch

    from text_gen.backends.eager.device import RankDevice
    from text_gen.backends.fallback.loading import load_fallback
    from text_gen.backends.fallback.paged import PagedBackend
    from text_gen.backends.fallback.source import Source
    from text_gen.backends.torch.collectives import Alone, SharedMemory
    from text_gen.backends.torch.device import CudaDevice
    from text_gen.backends.torch.gpu import explaining_memory

    source = Source.find(options.folder, trust_remote_code=options.trust_remote_code)
    if options.on_gpu:
        where, ranks = _claim_gpu(options, rank)
        with explaining_memory(where, "for the weights", "Free the GPU, or raise --num-shard"):
            backend = load_fallback(source, RankDevice(where, ranks, options.gpu.memory_fraction), options.dtype)
        if isinstance(backend, PagedBackend):
            backend.use_gpu_attention(CudaDevice(where), options.gpu.attention, ranks.least)
        elif options.gpu.attention != "auto":
            logger.warning("--attention does nothing for a model that keeps transformers' own cache")
        return backend
    threads = _set_torch_threads(rank)
    logger.info("Computing with torch on %d thread%s", threads, "s" * (threads > 1))
    group = _cpu_group(options)
    collectives = SharedMemory(rank, group) if group else Alone()
    return load_fallback(source, RankDevice(torch.device("cpu"), collectives), options.dtype)


def _cpu_group(options: ShardOptions) -> _native.Group | None:
    fd = options.shared_memory_fd
    return None if fd is None else _native.Group(fd, options.rank, options.shards)


def _claim_gpu(options: ShardOptions, rank: Rank) -> tuple["torch.device", "Alone | Distributed"]:
    from text_gen.backends.torch.collectives import Alone, Distributed
    from text_gen.backends.torch.gpu import claim

    _set_torch_threads(rank)
    where = claim(rank)
    return where, Distributed(rank, where, options.rendezvous_file) if rank.count > 1 else Alone()


def _set_torch_threads(rank: Rank) -> int:
    import torch

    torch.set_num_threads(threads := rank.threads(host.available_cpus()))
    return threads
