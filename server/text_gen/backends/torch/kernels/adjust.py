"""Watermarks, penalties, masks and biases, for the rows that have any."""

import torch
import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import power_of_two, tiles
from text_gen.backends.torch.kernels.launch import Chained, await_previous, release_next
from text_gen.backends.torch.kernels.summaries import INFINITY, LARGEST
from text_gen.backends.torch.sampler.adjust import Adjustment, Adjustments

_ROW, _SLOT, _REPETITION, _FREQUENCY, _PRESENCE, _GREEN_LIST, _DELTA, _MASK = (
    tl.constexpr(column.value) for column in Adjustment
)
_DRAFTS = tl.constexpr(len(Adjustment))
# For the kernels over lists of tokens, which are short in most steps.
_ENTRIES = 256


@Chained
@triton.jit(do_not_specialize=["columns"])
def _adjust(
    logits: tl.tensor,
    table: tl.tensor,
    uses: tl.tensor,
    bitsets: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    table += place * columns
    inside = ids < SIZE
    release_next()
    await_previous()
    row, slot = tl.load(table + _ROW).to(tl.int64), tl.load(table + _SLOT).to(tl.int64)
    green_list, mask = tl.load(table + _GREEN_LIST).to(tl.int64), tl.load(table + _MASK).to(tl.int64)
    values = tl.load(logits + row * SIZE + ids, inside).to(tl.float32)
    if green_list >= 0:
        values += tl.where(_is_set(bitsets + green_list * ((SIZE + 7) // 8), ids, inside), tl.load(table + _DELTA), 0.0)
    if slot >= 0:
        counts, repetition = tl.load(uses + slot * SIZE + ids, inside, 0), tl.load(table + _REPETITION)
        for column in range(_DRAFTS, columns):
            counts += tl.where(ids == tl.load(table + column).to(tl.int32), 2, 0)
        values = tl.where(counts > 0, tl.where(values < 0, values * repetition, values / repetition), values)
        penalties = tl.load(table + _FREQUENCY) * (counts >> 1) + tl.where(counts > 1, tl.load(table + _PRESENCE), 0.0)
        values = _finite(values) - penalties
    values = _finite(values)
    if mask >= 0:
        values = tl.where(_is_set(bitsets + mask * ((SIZE + 7) // 8), ids, inside), values, -INFINITY)
    tl.store(out + place * SIZE + ids, values, inside)


@triton.jit
def _is_set(bitset: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return (tl.load(bitset + (ids >> 3), inside, 0).to(tl.int32) >> (ids & 7)) & 1 != 0


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, -LARGEST), LARGEST)


def adjust(logits: torch.Tensor, adjustments: Adjustments, uses: torch.Tensor) -> torch.Tensor:
    (rows, columns), size = adjustments.table.shape, logits.shape[1]
    out, tile = logits.new_empty((rows, size), dtype=torch.float32), min(power_of_two(size), 2048)
    arguments = logits, adjustments.table, uses, adjustments.bitsets, out, columns
    _adjust((tiles(size, tile), rows), arguments, (size, tile))
    return out


@Chained
@triton.jit(do_not_specialize=["count"])
def _add_biases(logits: tl.tensor, indices: tl.tensor, biases: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    entries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = entries < count
    release_next()
    await_previous()
    pointers, amounts = logits + tl.load(indices + entries, inside, 0), tl.load(biases + entries, inside, 0.0)
    values = tl.load(pointers, inside, 0.0)
    tl.store(pointers, tl.where(tl.minimum(values, amounts) == -INFINITY, -INFINITY, _finite(values + amounts)), inside)


def add_biases(logits: torch.Tensor, indices: torch.Tensor, biases: torch.Tensor) -> None:
    count = indices.shape[0]
    _add_biases((tiles(count, _ENTRIES),), (logits, indices, biases, count), (_ENTRIES,))


@Chained
@triton.jit(do_not_specialize=["count"])
def _count_tokens(
    uses: tl.tensor,
    entries: tl.tensor,
    last_sampled: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    own = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = own < count
    release_next()
    await_previous()
    slots, ids = tl.load(entries + own, inside, 0).to(tl.int64), tl.load(entries + count + own, inside, 0)
    ids = tl.where(ids < 0, tl.load(last_sampled + slots), ids)
    tl.atomic_add(uses + slots * SIZE + ids, tl.load(entries + 2 * count + own, inside, 0), inside, sem="relaxed")


def count_tokens(uses: torch.Tensor, entries: torch.Tensor, last_sampled: torch.Tensor) -> None:
    count = entries.shape[1]
    _count_tokens((tiles(count, _ENTRIES),), (uses, entries, last_sampled, count), (uses.shape[1], _ENTRIES))
