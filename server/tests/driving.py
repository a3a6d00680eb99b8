"""Drives an engine without a router."""

import os
from functools import partial
from queue import SimpleQueue
from threading import Thread

import numpy as np

from text_gen import _native, formats, models
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.fallback.loading import load_fallback
from text_gen.backends.fallback.source import Source
from text_gen.backends.loading import Loader
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.native import load_native
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import Weights
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.checkpoint.wrappers import text_config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, SCORE, Admit, Limits, Step
from text_gen.host import memory_file
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.options import GpuOptions
from text_gen.sampling.types import SamplingParams

ALONE = Rank()
GREEDY = SamplingParams()
SLOT_BLOCKS = 8
RANK_SECONDS = 120


def arranged(folder, through_torch=False):
    """The tensors under the names that the family knows."""
    return layout.arrange(
        models.describe(Config.read(folder), ALONE), read_tensors(folder, through_torch=through_torch)
    ).tensors


def describe(folder, rank=ALONE, quantize=None):
    config = text_config(Config.read(folder))
    weights = formats.choose_weights(config, models.describe(config, ALONE), arranged(folder), quantize)
    return models.describe(config, rank, weights)


def load_backend(folder, kind="cpu", rank=ALONE, group=None, dtype="float32", quantize=None, kv_cache_dtype=None):
    """`group` is the native one for the CPU back end, and `Collectives` for the others, which are torch on the CPU."""
    int8_cache = kv_cache_dtype == "int8"
    if kind == "fallback":
        return load_from_transformers(folder, dtype, Device(), group, int8_cache)
    if kind == "torch":
        return load_cuda(folder, dtype, Device(), group, quantize, int8_cache=int8_cache)
    model = describe(folder, rank, quantize)
    return CpuBackend(model, Loader(model, arranged(folder)), dtype, rank, group, kv_cache_dtype=kv_cache_dtype)


def load_cuda(
    folder, dtype="float32", device=None, collectives=None, quantize=None, max_drafts=0, int8_cache=False, **options
):
    """A native model on the torch runner, by default with the CPU standing in for a GPU."""
    collectives = collectives or Collectives()
    model = describe(folder, collectives.rank, quantize)
    fill = partial(Weights.load, loader=Loader(model, arranged(folder, through_torch=True)))
    options = GpuOptions(**{"graph_sizes": (1, 4)} | options)
    return load_native(
        model,
        fill,
        dtype,
        device or StandInDevice(),
        collectives,
        options,
        max_drafts=max_drafts,
        int8_cache=int8_cache,
    )


def load_from_transformers(folder, dtype, device, collectives=None, int8_cache=False, **options):
    source = Source.find(folder, trust_remote_code=False)
    return load_fallback(
        source, device, collectives or Collectives(), dtype, GpuOptions(**options), int8_cache=int8_cache
    )


def start_engine(backend, is_driver=True):
    tokens = SLOT_BLOCKS * backend.cache_layout.block_size
    # The small step only keeps a GPU's dummy run short.
    return Engine(
        backend, Limits(4, backend.info.vocab_size, tokens, 4 * tokens, step_tokens=6), [], is_driver=is_driver
    )


def in_group(count, work):
    """What `work(rank, group)` returns for each rank, on threads that share a native group.

    A rank that raises leaves the others in a collective for good. So nothing joins them, as a pool would.
    """
    fd, ended, results = memory_file(), SimpleQueue(), [None] * count
    groups = [_native.Group(fd, index, count) for index in range(count)]
    os.close(fd)

    def run(index):
        try:
            results[index] = work(Rank(index, count), groups[index])
        except BaseException as error:
            ended.put(error)
        else:
            ended.put(None)

    for index in range(count):
        Thread(target=run, args=[index], daemon=True).start()
    for _ in range(count):
        if error := ended.get(timeout=RANK_SECONDS):
            raise error
    return results


def on_ranks(folder, count, work, quantize=None):
    """Runs `work(engine)` on each rank, and returns what the first returns."""

    def run(rank, group):
        return work(
            start_engine(load_backend(folder, "cpu", rank, group, quantize=quantize), is_driver=rank.index == 0)
        )

    return in_group(count, run)[0]


def admit(slot, ids, params=GREEDY, prompt_length=None):
    return Admit(slot, np.array(ids, np.uint32), prompt_length or len(ids), params)


def step(engine, rows, admissions=(), masks=None):
    return launch(engine, rows, admissions, masks)()


def own_blocks(layout, slot):
    for group, (kind, _, _) in enumerate(layout.groups):
        first = (group * 4 + slot) * SLOT_BLOCKS
        blocks = [slot] if kind == "state" else range(first, first + SLOT_BLOCKS)
        yield from ((slot, group, index, block) for index, block in enumerate(blocks))


def launch(engine, rows, admissions=(), masks=None):
    """`rows` are (slot, start, count, flags). Each slot has blocks of its own."""
    edits = [edit for admission in admissions for edit in own_blocks(engine.cache_layout, admission.slot)]
    slots, starts, counts, flags = np.array(rows, np.uint32).T.copy()
    message = Step(admissions, np.array(edits, np.uint32).reshape(-1, 4), slots, starts, counts, bytes(flags.tolist()))
    return engine.launch(message, lambda: masks)


def complete(engine, ids, new_tokens, chunk=40):
    """The prompt and its greedy continuation, and the logprob of each of their tokens but the first."""
    tokens, logprobs = list(ids), []
    spans = [(start, min(chunk, len(ids) - start)) for start in range(0, len(ids), chunk)]
    for start, count in spans + [(len(ids) + index, 1) for index in range(new_tokens - 1)]:
        flags = SCORE | SAMPLE * (start + count >= len(ids))
        result = step(engine, [(0, start, count, flags)], [] if start else [admit(0, ids)])
        assert not result.errors
        logprobs += (result.details[0].prompt_logprobs if result.details else []) + result.logprobs
        tokens += result.tokens
    return tokens, logprobs
