"""Made-up batches, on which attentions and their tiles are timed against each other."""

import statistics
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from text_gen.backends.torch import tuning
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.attention.reference import kinds_of_heads
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.layers.ops import Heads

# Counts and lengths: one stream, many, a chunk of a long prompt, and a turn of a chat.
_BATCHES = ([1], [1000]), ([1] * 32, [1000] * 32), ([2048], [4096]), ([40], [8000])
# A graph's tables are as wide as the context, and a library may pay for that.
_CONTEXT = 32768

Call = tuple[torch.Tensor, LayerCache, AttentionMetadata]


def made_up_metadata(
    counts: Sequence[int], lengths: Sequence[int], page: int, where: torch.device, context: int = 0
) -> tuple[AttentionMetadata, int]:
    """For sequences in scattered pages. Also says how many pages they have."""
    held = -(-np.array(lengths) // page)
    tables = np.zeros((len(held), max(held.max(), context // page)), np.int32)
    tables[np.arange(tables.shape[1]) < held[:, None]] = np.random.default_rng(0).permutation(held.sum())
    columns = [torch.tensor(own, dtype=torch.int32, device=where) for own in (np.cumsum([0, *counts]), lengths, tables)]
    metadata = AttentionMetadata(columns[0], columns[1], columns[2], np.array(counts), np.array(lengths), max(counts))
    return metadata, int(held.sum())


def made_up_call(
    heads: Heads, dtype: torch.dtype, where: torch.device, page: int, counts: Sequence[int], lengths: Sequence[int]
) -> Call:
    """Of random values, since a GPU multiplies zeros faster."""
    lengths = [min(length, count + (heads.window or length)) for count, length in zip(counts, lengths, strict=True)]
    context = min(heads.window or _CONTEXT, _CONTEXT) if max(counts) == 1 else 0
    metadata, pages = made_up_metadata(counts, lengths, page, where, context)
    random = partial(torch.randn, dtype=dtype, device=where)
    cache = LayerCache.over(heads, random(pages, 2 * page * heads.num_kv_heads * heads.head_dim))
    return random(sum(counts), heads.num_heads, heads.head_dim), cache, metadata


def typical_seconds(attention: Attention, layers: list[Heads], dtype: torch.dtype, where: torch.device) -> float:
    """The geometric mean over some batches, so that each counts alike."""
    times = []
    for heads in kinds_of_heads(layers):
        for counts, lengths in _BATCHES:
            call = made_up_call(heads, dtype, where, attention.block_size, counts, lengths)
            work = partial(attention.decode if max(counts) == 1 else attention.prefill, *call)
            began = time.perf_counter()
            work()
            # Chunks come in ever new shapes. What a library does on the host for a new one, all layers share.
            preparing = (time.perf_counter() - began) / len(layers) if max(counts) > 1 else 0
            times.append(tuning.gpu_seconds(work) + preparing)
    return statistics.geometric_mean(times) if times else 0.0
