"""Attention by our Triton kernel: which tile a call gets, and among how many programs its keys are split."""

from functools import cache, lru_cache, partial

import torch

from text_gen.backends.torch import tuning
from text_gen.backends.torch.attention.timing import made_up_metadata
from text_gen.backends.torch.cache import LatentCache, LayerCache
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels.attention import SPLIT_UNIT, Operands, Splits, Tile, attend
from text_gen.backends.torch.kernels.common import power_of_two, tiles
from text_gen.backends.torch.stored_heads import divide
from text_gen.layers.cache import CacheFormat, LatentSpec
from text_gen.layers.ops import Heads

# The fewest that the tensor cores take. Most decodes have no more.
_FEW_PAIRS, _MOST_PAIRS = 16, 128
_MOST_SPLITS = 128
# Splits of chunks stop at this many programs for each processor, since each writes a partial result.
_MOST_WAVES = 4
# Starting a program and writing its partial result take about as long as this many keys.
_OVERHEAD_KEYS = 384
_LONGEST_WINDOW = 2**30


class TritonAttention:
    name = "triton"
    block_size = 32
    can_capture = True

    def __init__(self, specs: Specs) -> None:
        self._specs = specs

    def spare_bytes(self, heads: Heads, max_length: int) -> int:
        return 4 * _MOST_WAVES * self._specs.processors * _MOST_PAIRS * (heads.head_dim + 1)

    def prefill(self, queries: torch.Tensor, cache: LayerCache, metadata: AttentionMetadata) -> torch.Tensor:
        heads = cache.heads
        window = min(heads.window, _LONGEST_WINDOW) if heads.window else None
        ahead = (0 if metadata.is_causal else _LONGEST_WINDOW) if heads.bidirectional_images else None
        options = window, heads.softcap or None, cache.slopes, cache.sinks, ahead
        return attend_tuned(
            self._specs, Operands(queries, cache.keys, cache.values, metadata, float(heads.scale), None, *options)
        )

    decode = prefill


def attend_tuned(specs: Specs, operands: Operands) -> torch.Tensor:
    (_, heads, width), (_, _, kv_heads, size) = operands.queries.shape, operands.keys.numbers.shape
    is_few = operands.metadata.max_query_len * heads <= _FEW_PAIRS * kv_heads
    features = operands.window is None, operands.softcap, operands.slopes is None, operands.sinks is None
    dtypes = operands.queries.dtype, operands.keys.numbers.dtype, operands.values and operands.values.numbers.dtype
    key = "attention", is_few, dtypes, heads, kv_heads, width, size, features, operands.ahead is None
    is_int8 = (operands.values or operands.keys).scales is not None
    candidates = _candidates(specs, is_few, power_of_two(size), operands.queries.itemsize, is_int8)
    samples: list[Operands] = []

    def run(tile: Tile) -> None:
        if not samples:
            samples.append(_sample(operands, is_few))
        attend(samples[0], tile, _splits(specs, samples[0], tile))

    tile = tuning.fastest(specs, key, candidates, run)
    return attend(operands, tile, _splits(specs, operands, tile))


@cache
def _candidates(specs: Specs, is_few: bool, size: int, itemsize: int, is_int8: bool) -> tuple[Tile, ...]:
    """The first has 16 KiB of keys where it can, and fits every GPU."""
    keys = min(max((16 << 10) // (size * itemsize), 16), 64)
    if size * itemsize > 1024 or itemsize > 2:
        return (Tile(_FEW_PAIRS, min(keys, 32), 8, 1 if size > 256 else 2),)
    if is_few:
        return Tile(_FEW_PAIRS, keys, 4, 3), Tile(_FEW_PAIRS, 2 * keys, 8, 3)
    if size > 256:
        return Tile(32, 16, 8, 2), Tile(32, 32, 8, 3)
    if size > 128:
        return Tile(64, 32, 8, 2), Tile(128, 32, 8, 3)
    if is_int8 and specs.capability < (9, 0):
        # Widened values take registers, and 64 keys' would spill.
        return Tile(128, 32, 8, 2), Tile(128, 32, 8, 3)
    return Tile(128, 64, 8, 2), Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)


def _sample(operands: Operands, is_few: bool) -> Operands:
    """A typical call for such heads, of random values, since a GPU multiplies zeros faster."""
    queries, (_, page, kv_heads, size) = operands.queries, operands.keys.numbers.shape
    counts, lengths = ([1] * 24, [1000] * 24) if is_few else ([1024], [4096])
    metadata, pages = made_up_metadata(counts, lengths, page, queries.device)
    random = partial(torch.randn, dtype=queries.dtype, device=queries.device)
    stored = [own for own in (operands.keys, operands.values, operands.rope_keys) if own]
    parts = [(own.numbers.shape[3], own.scales is not None) for own in stored]
    form = CacheFormat(page, queries.itemsize)
    head_bytes = sum(form.bytes_of(width, "int8" if int8 else "float") for width, int8 in parts)
    memory = queries.new_empty(pages, page * kv_heads * head_bytes // queries.itemsize)
    if operands.rope_keys:
        keys, other = LatentCache.over(LatentSpec(size, parts[1][0]), memory, int8=parts[0][1])
    else:
        keys, other = divide(memory, kv_heads, parts)
    for own in (keys, other):
        own.numbers.copy_(random(own.numbers.shape) * (1 if own.scales is None else 16))
        if own.scales is not None:
            own.scales.fill_(1 / 16)
    return operands._replace(
        queries=random(sum(counts), *queries.shape[1:]),
        keys=keys,
        values=other if operands.values else None,
        rope_keys=other if operands.rope_keys else None,
        metadata=metadata,
        window=operands.window and _LONGEST_WINDOW,
        ahead=operands.ahead and 0,
    )


def _splits(specs: Specs, operands: Operands, tile: Tile) -> Splits:
    (tokens, heads, _), (_, page, kv_heads, _) = operands.queries.shape, operands.keys.numbers.shape
    (rows, width), group = operands.metadata.block_tables.shape, heads // kv_heads
    programs = kv_heads * max(tiles(tokens * group, tile.pairs), rows)
    # Not by the lengths, which change between the replays of a graph. Elsewhere the tables are no wider than those.
    if tokens == rows or operands.metadata.max_query_len * group <= _FEW_PAIRS:
        return _decode_splits(specs.processors, programs, tile.pairs, width * page)
    return _chunk_splits(specs.processors, programs, width * page)


@lru_cache(1024)
def _decode_splits(processors: int, programs: int, pairs: int, longest: int) -> Splits:
    """Two programs on each processor keep the memory busy. Even more are split, lest one long row hold up the rest."""
    least_keys = min(max(4 * programs, SPLIT_UNIT.value), 512)
    for_long_rows = min(max(_MOST_WAVES * _MOST_PAIRS * processors // (programs * pairs), 2), 8)
    return Splits(
        min(max(2 * processors // programs, for_long_rows), _MOST_SPLITS, tiles(longest, least_keys)), least_keys
    )


@lru_cache(1024)
def _chunk_splits(processors: int, programs: int, longest: int) -> Splits:
    """As many as end soonest, if each processor runs one program at a time."""
    most = max(min(_MOST_WAVES * processors // programs, _MOST_SPLITS, tiles(longest, SPLIT_UNIT.value)), 1)

    def duration(splits: int) -> float:
        return tiles(programs * splits, processors) * (longest / splits + _OVERHEAD_KEYS * (splits > 1))

    return Splits(min(range(1, most + 1), key=duration), SPLIT_UNIT.value)
