"""The adapters on a device. A load overwrites a slot in place, so graphs stay valid and no memory is taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_gen.backends.lora import AdapterWeights, MatrixUpdate
from text_gen.backends.torch.adapter_layout import SlotLayout, TermLayout, layers_without_room
from text_gen.backends.torch.device import Device
from text_gen.errors import Failure
from text_gen.layers.decoder import Decoder
from text_gen.layers.latent import HeadLinear
from text_gen.layers.weights import Matrix

_UNCHANGED = MatrixUpdate(())


@dataclass(frozen=True)
class ProductSlots:
    """Every slot's update of one product. Slot 1 is at index 0.

    What lies past a term's rank is stale, but finite, so that it does no harm where it is multiplied by zero.
    """

    layout: TermLayout
    # The layout's, as int32.
    bounds: Tensor
    # `(slots, rank, terms, inputs)` and `(slots, rank, outputs)`, so that what an adapter uses of each is contiguous.
    a: Tensor
    b: Tensor
    # `(slots, 2, outputs)` in float32: the scales, and then the bias.
    affine: Tensor
    # `(slots, terms + 1)` in int32: each term's rank, and then whether `affine` applies.
    ranks: Tensor

    @staticmethod
    def empty(layout: TermLayout, slots: int, rank: int, dtype: torch.dtype, device: Device) -> "ProductSlots":
        dtype, bounds = torch.float32 if layout.exact else dtype, _zeros(device, torch.int32, len(layout.bounds))
        device.write(bounds, np.array(layout.bounds))
        return ProductSlots(
            layout,
            bounds,
            _zeros(device, dtype, slots, rank, layout.terms, layout.inputs),
            _zeros(device, dtype, slots, rank, layout.outputs),
            _zeros(device, torch.float32, slots, 2, layout.outputs),
            _zeros(device, torch.int32, slots, layout.terms + 1),
        )

    def load(self, device: Device, slot: int, updates: Sequence[MatrixUpdate]) -> None:
        """There is one update for a matrix, or one for each head."""
        layout, width = self.layout, self.layout.outputs // len(updates)
        terms = [(index * width + own.first, own) for index, update in enumerate(updates) for own in update.terms]
        ranks = np.zeros(layout.terms + 1, np.int32)
        if rank := max((len(own.a) for _, own in terms), default=0):
            a = np.zeros((rank, layout.terms, layout.inputs), np.float32)
            b = np.zeros((rank, layout.outputs), np.float32)
            for first, own in terms:
                term = layout.bounds.index(first)
                ranks[term] = len(own.a)
                a[: len(own.a), term], b[: len(own.a), first : first + len(own.b)] = own.a, own.b.T
            device.write(self.a[slot - 1, :rank], a)
            device.write(self.b[slot - 1, :rank], b)
        if any(update.scales is not None or update.bias is not None for update in updates):
            ranks[-1] = 1
            scales = [np.ones(width, np.float32) if own.scales is None else own.scales for own in updates]
            biases = [np.zeros(width, np.float32) if own.bias is None else own.bias for own in updates]
            device.write(self.affine[slot - 1], np.stack([np.concatenate(scales), np.concatenate(biases)]))
        device.write(self.ranks[slot - 1], ranks)


class TableSlots(NamedTuple):
    """Every slot's update of one table of embeddings, as `ProductSlots` has it."""

    # `(slots, rank, width)` and `(slots, rank, rows)`.
    a: Tensor
    b: Tensor
    # `(slots, width)` in float32.
    scales: Tensor
    # `(slots, 1)` in int32.
    ranks: Tensor

    @staticmethod
    def empty(table: Matrix, slots: int, rank: int, dtype: torch.dtype, device: Device) -> "TableSlots":
        return TableSlots(
            _zeros(device, dtype, slots, rank, table.inputs),
            _zeros(device, dtype, slots, rank, table.outputs),
            _zeros(device, torch.float32, slots, table.inputs),
            _zeros(device, torch.int32, slots, 1),
        )

    def load(self, device: Device, slot: int, update: MatrixUpdate) -> None:
        for _, a, b in update.terms:
            device.write(self.a[slot - 1, : len(a)], a)
            device.write(self.b[slot - 1, : len(a)], b.T)
        scales = np.ones(self.scales.shape[1], np.float32) if update.scales is None else update.scales
        device.write(self.scales[slot - 1], scales)
        device.write(self.ranks[slot - 1], np.array([sum(len(term.a) for term in update.terms)]))


class AdapterSlots:
    def __init__(self, model: Decoder, count: int, rank: int, dtype: torch.dtype, device: Device) -> None:
        """`model` is this rank's part."""
        self._model, self.count, self.rank, self._dtype, self._device = model, count, max(rank, 1), dtype, device
        layout, sizes = SlotLayout.of(model), (count, self.rank, dtype, device)
        self.products = {layer: ProductSlots.empty(own, *sizes) for layer, own in layout.products.items()}
        self.tables = {table: TableSlots.empty(table, *sizes) for table in layout.tables}
        self._with_room = {*self.tables, *(matrix for layer in self.products for matrix in _matrices_of(layer))}

    def load(self, slot: int, weights: AdapterWeights) -> None:
        """The copies go into the steps' own stream, so every step that is launched later sees them."""
        for matrix, update in (*weights.linears.items(), *weights.embeddings.items()):
            if matrix.size:
                self._require_room(matrix, update)
        self._device.bind()
        for layer, product in self.products.items():
            product.load(self._device, slot, [weights.linears.get(own, _UNCHANGED) for own in _matrices_of(layer)])
        for matrix, table in self.tables.items():
            table.load(self._device, slot, weights.embeddings.get(matrix, _UNCHANGED))

    def _require_room(self, matrix: Matrix, update: MatrixUpdate) -> None:
        names = list(dict.fromkeys(piece.linear.name for piece in matrix.pieces))
        what = f"The adapter's change to {' or '.join(f'`{name}`' for name in names)} cannot be loaded"
        if matrix not in self._with_room:
            why = f"it is {layers_without_room(self._model)[names[0]]}, which an adapter can change only on a CPU"
            raise Failure(what, why, "Merge the adapter into the model, or pass --device cpu")
        if (rank := max((len(term.a) for term in update.terms), default=0)) > self.rank:
            why = f"it needs rank {rank}, and a slot on a GPU has room for {self.rank}"
            raise Failure(what, why, f"Start the server with --max-lora-rank {rank}")
        dtype = torch.float32 if matrix.exact else self._dtype
        factors = [values for term in update.terms for values in (term.a, term.b)]
        vectors = [values for values in (update.scales, update.bias) if values is not None]
        if not (_fit(factors, dtype) and _fit(vectors, torch.float32)):
            why = f"it has values that are not finite in {str(dtype).removeprefix('torch.')}"
            raise Failure(what, why, "Pass --dtype bfloat16 if they are only too large, or train the adapter again")


def _matrices_of(layer: Matrix | HeadLinear) -> Sequence[Matrix]:
    return layer.matrices if isinstance(layer, HeadLinear) else (layer,)


def _fit(arrays: Sequence[NDArray[np.float32]], dtype: torch.dtype) -> bool:
    return all(np.abs(values).max() <= torch.finfo(dtype).max for values in arrays)


def _zeros(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    return device.zeros(int(np.prod(shape)) * dtype.itemsize, dtype).view(shape)
