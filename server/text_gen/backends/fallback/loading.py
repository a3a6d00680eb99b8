"""Loads a transformers model the best way that works: split and paged, paged, or on its own cache."""

import gc
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from text_gen.backends.base import Backend
from text_gen.backends.eager.device import RankDevice
from text_gen.backends.fallback import splitting, traits
from text_gen.backends.fallback.own_cache import OwnCacheBackend
from text_gen.backends.fallback.paged import PagedBackend, Unfit, probe_logits
from text_gen.backends.fallback.source import Source, explained

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def load_fallback(source: Source, device: RankDevice, dtype: str | None) -> Backend:
    rank = device.collectives.rank
    stored = str(getattr(source.config, "dtype", None)).removeprefix("torch.")
    target = getattr(torch, device.choose_dtype(stored, dtype))
    model = source.load(target)
    attention, reason = model.config._attn_implementation, traits.why_not_paged(model)
    if reason is None and (cuts := splitting.plan_cuts(model, rank)):
        try:
            return _split(model, cuts, device)
        except Unfit as unfit:
            logger.info("The model's plan for splitting it cannot be used, because %s", unfit)
        del model, cuts
        # Cycles may hold its weights, and two copies need not fit.
        gc.collect()
        model = source.load(target)
    if rank.count > 1:
        logger.warning("This model cannot be split, so every shard holds all of it; --num-shard 1 would be faster")
    model.to(device.where)
    if reason is None:
        try:
            backend = _on_all_ranks(device, lambda: PagedBackend(model, device))
            logger.info("Serving through transformers with paged attention")
            return backend
        except Unfit as unfit:
            reason = str(unfit)
            model.set_attn_implementation(attention)
    logger.info("Serving through transformers' own cache, one request after another, because %s", reason)
    return OwnCacheBackend(model, device)


def _split(model: Any, cuts: list[splitting.Cut], device: RankDevice) -> PagedBackend:
    with explained("transformers cannot run the model"):
        unsplit = probe_logits(model)
    splitting.apply_cuts(cuts, device.collectives.rank)
    # First with no collective, so that a rank whose part raises leaves no other waiting.
    backend = _on_all_ranks(device, lambda: PagedBackend(model.to(device.where), device))
    splitting.sum_over_ranks(cuts, device.collectives)
    _on_all_ranks(device, lambda: backend.check_against(unsplit))
    logger.info("Serving through transformers with paged attention, %d modules split among the shards", len(cuts))
    return backend


def _on_all_ranks(device: RankDevice, probe: Callable[[], Result]) -> Result:
    """Raises `Unfit` on every rank if the probe does on any."""

    def failures(own: int) -> float:
        return float(device.collectives.all_reduce(torch.tensor([float(own)], device=device.where)))

    try:
        result = probe()
    except Unfit:
        failures(1)
        raise
    if failures(0):
        raise Unfit("its probe failed on another shard")
    return result
