"""Chooses and loads a shard's back end. torch takes seconds to import, so only the paths that need it do."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from text_gen import _native, formats, host, models
from text_gen.backends.base import Backend
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.draft import DraftModel
from text_gen.backends.loading import Loader, Progress
from text_gen.backends.mtp_head import uses_head
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.tensors import Tensor, read_tensors
from text_gen.checkpoint.wrappers import text_config
from text_gen.formats import gguf
from text_gen.layers import layout
from text_gen.layers.decoder import Decoder
from text_gen.layers.split import Rank
from text_gen.options import ShardOptions, cannot_quantize
from text_gen.shard.adapters import Adapters
from text_gen.shard.images import Images
from text_gen.vision.support import TEXT_MODEL, NoImages, Tower, find_tower

if TYPE_CHECKING:
    from text_gen.backends.torch.collectives import Collectives
    from text_gen.backends.torch.device import Device

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    backend: Backend
    images: Images | NoImages
    adapters: Adapters | None = None


def load_backend(config: Config, options: ShardOptions, progress: Progress) -> Backend:
    return load_model(config, options, progress).backend


def load_model(config: Config, options: ShardOptions, progress: Progress) -> Loaded:
    if options.capture_failed:
        options = replace(options, gpu=replace(options.gpu, graph_sizes=()))
    rank, quantize = Rank(options.rank, options.shards), options.quantize
    try:
        whole = models.describe(config, Rank(), trust_remote_code=options.trust_remote_code)
        stored = read_tensors(options.folder, through_torch=options.on_gpu)
        tensors = layout.arrange(whole, stored).tensors
    except NotNative as reason:
        if quantize and not formats.stored_schemes(config, quantize):
            raise cannot_quantize(quantize) from reason
        logger.info("%s: %s", reason.what, reason.why)
        why = "it runs through transformers, which serves only text. docs/images.md lists the families that take them"
        return Loaded(
            _through_transformers(options, rank), NoImages(why) if config.has("vision_config") else TEXT_MODEL
        )
    model, tensors = _describe(config, whole, tensors, options)
    loader, tower = Loader(model, tensors, progress), find_tower(config, stored, options)
    backend: Backend
    draft = _describe_draft_model(options.draft_folder, options) if options.draft_folder else None
    if options.on_gpu:
        from text_gen.backends.torch.native import load_native
        from text_gen.backends.torch.weights import Weights

        device, collectives = _claim_device(options, rank)
        dtype = device.choose_dtype(gguf.stored_dtype(config, loader.stored_dtype), options.dtype)
        fill = partial(Weights.load, loader=loader)
        tower_device, tower_dtype = str(device.where), str(dtype).removeprefix("torch.")
        backend = load_native(
            model,
            fill,
            dtype,
            device,
            collectives,
            options.gpu,
            draft,
            options.speculate,
            int8_cache=options.int8_cache,
            reserved_bytes=tower.nbytes(tower_dtype) if isinstance(tower, Tower) and options.rank == 0 else 0,
        )
    else:
        tower_device, tower_dtype = "cpu", "float32"
        backend = CpuBackend(model, loader, options.dtype, rank, _cpu_group(options), draft, options.kv_cache_dtype)
    images = Images(tower, model, options, tower_device, tower_dtype) if isinstance(tower, Tower) else tower
    return Loaded(backend, images, Adapters(backend, model, tensors, options) if options.max_loras else None)


def _describe(
    config: Config, whole: Decoder, tensors: dict[str, Tensor], options: ShardOptions
) -> tuple[Decoder, dict[str, Tensor]]:
    """This rank's part of a native model, and the tensors under its names."""
    config = text_config(config)
    if untied := layout.untied_if_needed(config, whole, tensors):
        if options.rank == 0:
            logger.warning("config.json ties the output head to the embedding, but they differ; using both as stored")
        config, whole = untied, models.describe(untied, Rank())
    if mtp := uses_head(config, tensors, options):
        whole = models.describe(config, Rank(), mtp=True)
        tensors = layout.arrange(whole, tensors).tensors
    weights = formats.choose_weights(config, whole, tensors, options.quantize)
    model = models.describe(config, Rank(options.rank, options.shards), weights, mtp=mtp)
    return model, tensors


def _describe_draft_model(folder: Path, options: ShardOptions) -> DraftModel:
    config = Config.read(folder)
    whole = models.describe(config, Rank())
    own = replace(options, quantize=None if formats.stored_format(config) else options.draft_quantize)
    model, tensors = _describe(config, whole, layout.arrange(whole, read_tensors(folder)).tensors, own)
    return DraftModel(model, Loader(model, tensors))


def _through_transformers(options: ShardOptions, rank: Rank) -> Backend:
    from text_gen.backends.fallback.loading import load_fallback
    from text_gen.backends.fallback.source import Source
    from text_gen.backends.torch.gpu import explaining_memory

    source = Source.find(options.folder, trust_remote_code=options.trust_remote_code)
    device, collectives = _claim_device(options, rank)
    with explaining_memory(device.where, "for the weights", "Free the GPU, or raise --num-shard"):
        return load_fallback(source, device, collectives, options.dtype, options.gpu, int8_cache=options.int8_cache)


def _cpu_group(options: ShardOptions) -> _native.Group | None:
    fd = options.shared_memory_fd
    return None if fd is None else _native.Group(fd, options.rank, options.shards)


def _claim_device(options: ShardOptions, rank: Rank) -> tuple["Device", "Collectives"]:
    import torch

    from text_gen.backends.torch.collectives import Collectives, Distributed, SharedMemory
    from text_gen.backends.torch.device import CudaDevice, Device
    from text_gen.backends.torch.gpu import claim

    torch.set_num_threads(threads := rank.threads(host.available_cpus()))
    if options.on_gpu:
        where = claim(rank)
        collectives = Distributed(rank, where, options.rendezvous_file) if rank.count > 1 else Collectives()
        return CudaDevice(where), collectives
    logger.info("Computing with torch on %d thread%s", threads, "s" * (threads > 1))
    group = _cpu_group(options)
    return Device(rank.count), SharedMemory(rank, group) if group else Collectives()
