"""Loads a transformers model the best way that works: split and paged, paged, or on its own cache."""

import gc
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from text_gen.backends.base import Backend
from text_gen.backends.fallback import splitting, traits
from text_gen.backends.fallback.own_cache import OwnCacheBackend
from text_gen.backends.fallback.paged import PagedModel, Unfit, probe_logits
from text_gen.backends.fallback.source import Source, explained
from text_gen.backends.fallback.widening import Storage
from text_gen.backends.torch.backend import TorchBackend
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device, GpuDevice
from text_gen.backends.torch.selection import choose_attention
from text_gen.checkpoint.tensors import read_tensors
from text_gen.options import GpuOptions, no_int8_cache

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def load_fallback(
    source: Source,
    device: Device,
    collectives: Collectives,
    dtype: str | None,
    options: GpuOptions,
    *,
    int8_cache: bool = False,
) -> Backend:
    def on_runner(paged: PagedModel) -> Backend:
        attention = choose_attention(
            options.attention, paged.shapes.layers, paged.dtype, device, collectives, int8_cache
        )
        return TorchBackend(paged, attention, device, collectives, options, int8_cache=int8_cache)

    device.bind()
    rank, stored = collectives.rank, str(getattr(source.config, "dtype", None)).removeprefix("torch.")
    target = getattr(torch, device.choose_dtype(stored, dtype))
    # On a GPU the default is a 16-bit type throughout.
    may_narrow = not dtype and not isinstance(device, GpuDevice)
    storage = Storage.of(source.as_floats(read_tensors(source.folder))) if may_narrow else None
    if storage:
        logger.info("Keeping the matrices in %s, and computing in float32", str(storage.dtype).removeprefix("torch."))
    model = source.load(target, storage)
    attention, reason = model.config._attn_implementation, traits.why_not_paged(model)
    if reason is None and (cuts := splitting.plan_cuts(model, rank)):
        try:
            return on_runner(_split(model, cuts, device, collectives))
        except Unfit as unfit:
            logger.info("The model's plan for splitting it cannot be used, because %s", unfit)
        del model, cuts
        # Cycles may hold its weights, and two copies need not fit.
        gc.collect()
        model = source.load(target, storage)
    if rank.count > 1:
        logger.warning("This model cannot be split, so every shard holds all of it; --num-shard 1 would be faster")
    model.to(device.where)
    if reason is None:
        try:
            paged = _on_all_ranks(collectives, lambda: PagedModel(model, device))
            logger.info("Serving through transformers with paged attention")
            return on_runner(paged)
        except Unfit as unfit:
            reason = str(unfit)
            model.set_attn_implementation(attention)
    if int8_cache:
        raise no_int8_cache()
    logger.info("Serving through transformers' own cache, one request after another, because %s", reason)
    if isinstance(device, GpuDevice) and options.attention != "auto":
        logger.warning("--attention does nothing for a model that keeps transformers' own cache")
    return OwnCacheBackend(model, device, collectives, options.memory_fraction)


def _split(model: Any, cuts: list[splitting.Cut], device: Device, collectives: Collectives) -> PagedModel:
    with explained("transformers cannot run the model"):
        unsplit = probe_logits(model)
    splitting.apply_cuts(cuts, collectives.rank)
    # First with no collective, so that a rank whose part raises leaves no other waiting.
    paged = _on_all_ranks(collectives, lambda: PagedModel(model.to(device.where), device, cuts))
    splitting.sum_over_ranks(cuts, collectives)
    _on_all_ranks(collectives, lambda: paged.check_against(unsplit))
    logger.info("Serving through transformers with paged attention, %d modules split among the shards", len(cuts))
    return paged


def _on_all_ranks(collectives: Collectives, probe: Callable[[], Result]) -> Result:
    """Raises `Unfit` on every rank if the probe does on any."""
    try:
        result = probe()
    except Unfit:
        collectives.least(0)
        raise
    if not collectives.least(1):
        raise Unfit("its probe failed on another shard")
    return result
