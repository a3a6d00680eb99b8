"""Attention in a few lines of torch, and the self-test that holds every implementation to it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.cache import LayerCache, block_items
from text_gen.backends.torch.inputs import AttentionMetadata, live_blocks
from text_gen.backends.torch.registry import one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.ops import Heads

# The counts and lengths that a start tests: chunks and decodes, each with a row long enough for its keys to be split.
# A chunk of over 16 tokens gets the tile for many queries, whatever the heads.
SELF_TEST_BATCHES = ([3, 17], [557, 17]), ([1, 1], [557, 5])
# More queries than any tile has, and more keys than any pipeline holds. The short decodes make for fewer splits.
LONG_LOOP_BATCHES = ([140], [781]), ([1] * 8, [909, *range(1, 8)])


def attend_plainly(
    heads: Heads,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None = None,
    is_causal: bool = True,
) -> torch.Tensor:
    """The queries are those of the sequence's last positions."""
    grouped = queries.float().reshape(len(queries), heads.num_kv_heads, -1, heads.head_dim)
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * heads.scale
    positions = torch.arange(len(keys), device=keys.device)
    distances = positions[-len(queries) :, None] - positions
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    if heads.alibi_slopes:
        scores -= torch.tensor(heads.alibi_slopes, device=keys.device).view(heads.num_kv_heads, -1, 1, 1) * distances
    hidden = ((distances < 0) & is_causal) | (distances >= (heads.window or len(keys)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(heads.num_kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)


def self_test(
    tests: SelfTests,
    attention: Attention,
    heads: Heads,
    counts: Sequence[int],
    lengths: Sequence[int],
    int8: bool = False,
    is_causal: bool = True,
) -> None:
    """Of the last `counts` positions of sequences in scattered pages.

    The rest of the cache is NaN, as are the pages behind a window, and another layer's part of each page.
    """
    page, where, shape = attention.block_size, tests.device.where, (heads.num_kv_heads, heads.head_dim)
    width, expected = -(-max(lengths) // page), []
    tables = tests.random.permutation(len(lengths) * width).reshape(-1, width)
    items = block_items(heads.cache, page, tests.dtype, int8)
    memory = torch.full((tables.size, 2, items), torch.nan, dtype=tests.dtype, device=where)
    sinks = 2 + tests.values(heads.num_heads, dtype=torch.float32) if heads.sinks else None
    cache = replace(LayerCache.over(heads, memory[:, 1], int8), sinks=sinks)
    # Scores are then near 1 at any scale. Large ones would magnify harmless roundings.
    queries = tests.values(sum(counts), heads.num_heads, heads.head_dim) / (heads.scale * heads.head_dim**0.5)
    for table, own, length in zip(tables, queries.split_with_sizes(list(counts)), lengths, strict=True):
        keys, values = tests.values(2, length, *shape)
        rounded = cache.keys.rounded(keys), cache.values.rounded(values)
        expected.append(attend_plainly(heads, own, *rounded, sinks, is_causal))
        first = max(length - len(own) + 1 - (heads.window or length), 0) // page * page
        indices, offsets = np.divmod(np.arange(first, length), page)
        live = torch.from_numpy(table[indices]).to(where), torch.from_numpy(offsets).to(where)
        cache.keys.write(*live, keys[first:])
        cache.values.write(*live, values[first:])
    staging, query_lens = StagingBuffer(), np.array(counts)
    live_lengths, tables = live_blocks(
        tables, np.arange(len(tables)), query_lens, np.array(lengths), heads.window, page
    )
    metadata = AttentionMetadata.stage(staging, query_lens, live_lengths, tables)
    staging.send(tests.device)
    attend = attention.prefill if max(counts) > 1 else attention.decode
    actual = attend(queries, cache, replace(metadata(), is_causal=is_causal))
    require_close(actual, torch.cat(expected).to(tests.dtype))


def ways_to_attend(heads: Heads, counts: Sequence[int]) -> tuple[bool, ...]:
    """The values of `is_causal` that such a batch may have in such a layer."""
    return (True, False) if heads.bidirectional_images and max(counts) > 1 else (True,)


def kind_of(heads: Heads) -> tuple[object, ...]:
    sizes = heads.num_heads, heads.num_kv_heads, heads.head_dim
    return *sizes, heads.softcap, heads.window, not heads.sinks, heads.has_wide_keys, heads.bidirectional_images


def kinds_of_heads(layers: list[Heads]) -> Iterable[Heads]:
    return one_of_each([heads for heads in layers if heads.num_heads], kind_of)
