"""An adapter's change to a product or to an embedding, by row: the self-test, its cases and the references.

In these every slot takes every row, since picking its own would need their number on the host.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_gen.backends.lora import LowRank, MatrixUpdate
from text_gen.backends.torch.adapter_layout import TermLayout
from text_gen.backends.torch.adapter_rows import TILE_ROWS, AdapterRows
from text_gen.backends.torch.adapter_slots import ProductSlots, TableSlots
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.weights import Matrix

# Rows with no adapter, with one that needs two tiles, and with one that has only a row.
_TESTED_SLOTS = (2, 0, 1, *[2] * TILE_ROWS, 0)


def random_update(tests: SelfTests, layout: TermLayout, ranks: list[int], *, is_affine: bool) -> MatrixUpdate:
    """Each term is about as large as the product."""

    def values(*shape: int) -> NDArray[np.float32]:
        return tests.random.standard_normal(shape, np.float32)

    terms = tuple(
        LowRank(first, values(rank, layout.inputs) * layout.inputs**-0.5, values(stop - first, rank) * rank**-0.5)
        for (first, stop), rank in zip(pairwise(layout.bounds), ranks, strict=True)
        if rank
    )
    return MatrixUpdate(terms, *(values(2, layout.outputs) if is_affine else ()))


def _test(tests: SelfTests, kernel: Callable[..., Tensor], layout: TermLayout, rank: int, has_bias: bool) -> None:
    own, terms = ProductSlots.empty(layout, 2, rank, tests.dtype, tests.device), range(layout.terms)
    for slot in (1, 2):
        own.load(tests.device, slot, [random_update(tests, layout, [rank for _ in terms], is_affine=True)])
    # This one leaves stale values behind its own, and has no term for every other layer.
    smaller = [(rank + 1) // 2 * (1 - term % 2) for term in terms]
    own.load(tests.device, 1, [random_update(tests, layout, smaller, is_affine=False)])
    rows = AdapterRows.stage(staging := StagingBuffer(), np.array(_TESTED_SLOTS), 2)
    staging.send(tests.device)
    x = tests.values(len(_TESTED_SLOTS), layout.inputs * (layout.terms if layout.by_head else 1))
    out = tests.values(len(x), layout.outputs, dtype=own.b.dtype)
    bias = tests.values(layout.outputs, dtype=own.b.dtype) if has_bias else None
    actual, expected = (add(out.clone(), x, bias, own, rows()) for add in (kernel, add_low_rank))
    # A row of very few outputs may be near zero by chance.
    require_close(*(values.flatten() if layout.outputs < 64 else values for values in (actual, expected)))


def _cases(shapes: Shapes) -> Cases:
    if not (slots := shapes.adapters):
        return []
    return dict.fromkeys(
        (own.layout, slots.rank, isinstance(layer, Matrix) and layer.has_bias) for layer, own in slots.products.items()
    )


@has_triton_kernel("low_rank", _test, _cases, takes_specs=True)
def add_low_rank(out: Tensor, x: Tensor, bias: Tensor | None, own: ProductSlots, rows: AdapterRows) -> Tensor:
    """`out` is the matrix's product with `x`, before any activation and with its own `bias`. It may be overwritten."""
    layout, indices = own.layout, (rows.slots - 1).clamp(min=0)
    is_affine = (rows.slots[:, None] > 0) & (own.ranks.index_select(0, indices)[:, -1:] > 0)
    scales, shifts = own.affine.index_select(0, indices).unbind(1)
    scaled = out * scales if bias is None else (out.float() - bias) * scales + bias
    parts = []
    for term, (first, stop) in enumerate(pairwise(layout.bounds)):
        inputs = x.narrow(1, term * layout.inputs * layout.by_head, layout.inputs).to(own.a.dtype)
        every = inputs @ own.a.select(2, term).flatten(0, 1).T
        factors = own.b.flatten(0, 1).narrow(1, first, stop - first)
        parts.append(_only_own(every, own.ranks.narrow(1, term, 1), rows) @ factors)
    return (torch.where(is_affine, scaled + shifts, out) + torch.cat(parts, 1)).to(out.dtype)


def update_embeddings(embeddings: Tensor, indices: Tensor, own: TableSlots, rows: AdapterRows) -> Tensor:
    """`embeddings` are the table's rows at `indices`."""
    scales = own.scales.index_select(0, (rows.slots - 1).clamp(min=0)).masked_fill_(rows.slots[:, None] == 0, 1)
    every = own.b.flatten(0, 1).index_select(1, indices).T
    return (embeddings * scales + _only_own(every, own.ranks, rows) @ own.a.flatten(0, 1)).to(embeddings.dtype)


def _only_own(every: Tensor, ranks: Tensor, rows: AdapterRows) -> Tensor:
    """`every` has a column for each rank of each slot. Another slot's may have overflowed, so no factor would do."""
    slots = torch.arange(1, len(ranks) + 1, device=every.device)[:, None]
    is_used = torch.arange(every.shape[1] // len(ranks), device=every.device) < ranks
    return every.masked_fill(~((rows.slots[:, None, None] == slots) & is_used).flatten(1), 0)
