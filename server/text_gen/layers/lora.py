"""A LoRA adapter as changes to whole stored layers, and the layers of a model that one may change."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_gen.layers.blocks import AddPositions
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Convolution
from text_gen.layers.per_layer_inputs import PerLayerInput
from text_gen.layers.weights import Matrix, find_all


@dataclass(frozen=True)
class LoraLayer:
    """A `Linear`'s weight becomes `W + b @ a`. An embedding is one too, with an output for each token."""

    # `(rank, inputs)` and `(outputs, rank)`, also where the layer is stored transposed. LoRA's scale is in one of them.
    # The rank may be 0.
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    # DoRA: the length to which each row of the new weight is then scaled, or in an embedding each column.
    magnitude: NDArray[np.float32] | None = None
    # Added to `b @ a @ x`, so DoRA scales it too. LoRA's scale is in it.
    lora_bias: NDArray[np.float32] | None = None
    # Takes the place of the stored bias.
    bias: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Adapter:
    """By `Linear.name`. A tied output head has the embedding's name, and each changes without the other."""

    linears: Mapping[str, LoraLayer]
    embeddings: Mapping[str, LoraLayer] = field(default_factory=dict)


class Adaptable(NamedTuple):
    """The matrices that are multiplied by, and those that are looked up in. A tied one is in both."""

    linears: list[Matrix]
    embeddings: list[Matrix]

    @staticmethod
    def of(model: Decoder) -> "Adaptable":
        """All but the filters of convolutions, and an MTP head, which drafts without the adapter."""
        model = replace(model, mtp=None)
        others: list[AddPositions | PerLayerInput] = [*find_all(AddPositions, model), *find_all(PerLayerInput, model)]
        tables = [layer.table for layer in others]
        unmultiplied = {*tables, *(convolution.filters for convolution in find_all(Convolution, model))}
        linears = [matrix for matrix in find_all(Matrix, model.layers) if matrix not in unmultiplied]
        return Adaptable([*linears, model.vocabulary.head], [model.vocabulary.embedding, *tables])
