"""What an adapter slot holds on a device. The check reads this too, so it imports no torch.

A graph keeps the addresses that it was captured with. So a slot has room for the largest rank in every layer.
"""

from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

from text_gen.layers.decoder import Decoder
from text_gen.layers.latent import HeadLinear
from text_gen.layers.lora import Adaptable
from text_gen.layers.per_layer_inputs import PerLayerInput
from text_gen.layers.weights import Matrix, Stack, find_all, linears


class TermLayout(NamedTuple):
    """The low-rank terms of one product. Each stored layer has its own, as Q, K and V do."""

    # Where each term's outputs start, and where the last one's end.
    bounds: tuple[int, ...]
    inputs: int
    # Whether each term has `inputs` columns of a row to itself, as a head does. Otherwise all read the same.
    by_head: bool = False
    # Held in float32, as its matrix is.
    exact: bool = False

    @staticmethod
    def of(layer: Matrix | HeadLinear) -> "TermLayout":
        if isinstance(layer, HeadLinear):
            bounds = accumulate((matrix.outputs for matrix in layer.matrices), initial=0)
            return TermLayout(tuple(bounds), layer.matrices[0].inputs, by_head=True)
        runs = groupby(layer.pieces, lambda piece: piece.linear.name)
        sizes = (sum(len(piece.outputs) for piece in run) for _, run in runs)
        return TermLayout(tuple(accumulate(filter(None, sizes), initial=0)), layer.inputs, exact=layer.exact)

    @property
    def terms(self) -> int:
        return len(self.bounds) - 1

    @property
    def outputs(self) -> int:
        return self.bounds[-1]


@dataclass(frozen=True)
class SlotLayout:
    products: dict[Matrix | HeadLinear, TermLayout]
    tables: list[Matrix]

    @staticmethod
    def of(model: Decoder) -> "SlotLayout":
        """`model` is a rank's part."""
        adaptable, by_head = Adaptable.of(model), [own for own in find_all(HeadLinear, model.layers) if own.matrices]
        apart = {*_left_out(model), *(matrix for linear in by_head for matrix in linear.matrices)}
        alone, tables = ([own for own in matrices if own.size and own not in apart] for matrices in adaptable)
        layers: list[Matrix | HeadLinear] = [*alone, *by_head]
        return SlotLayout({layer: TermLayout.of(layer) for layer in layers}, tables)

    def nbytes(self, rank: int, float_bytes: int) -> int:
        """Of one slot. Scales and biases are float32."""
        products = sum(
            rank * (own.terms * own.inputs + own.outputs) * (4 if own.exact else float_bytes) + 8 * own.outputs
            for own in self.products.values()
        )
        return products + sum(rank * (own.inputs + own.outputs) * float_bytes + 4 * own.inputs for own in self.tables)


def layers_without_room(model: Decoder) -> dict[str, str]:
    """What each layer is that an adapter may change on a CPU but not on a GPU, by its name."""
    return {linear.name: what for matrix, what in _left_out(model).items() for linear in linears(matrix)}


def _left_out(model: Decoder) -> dict[Matrix, str]:
    """Room for these would take gigabytes in every slot, whether or not its adapter changes them."""
    experts = {matrix: "a routed expert" for stack in find_all(Stack, model.layers) for matrix in stack.matrices}
    return experts | {own.table: "a per-layer embedding" for own in find_all(PerLayerInput, model.layers)}
