"""An adapter's change to one layer, in the arrays of its file until a shard needs it in float32."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from text_gen.adapters.base_model import BaseModel, Target
from text_gen.adapters.stored import Array
from text_gen.layers.lora import LoraLayer
from text_gen.layers.weights import Linear

# peft saves a targeted embedding whole. Training in float16 rounds the smallest bfloat16 weights by up to this.
_FLOAT16_ROUNDING = 2.0**-25


@dataclass
class Term:
    linear: Linear
    # Each adds `scale * b @ a` to the weight. They are `(a, b, scale)`, oriented as in `LoraLayer`.
    factors: list[tuple[Array, Array, float]] = field(default_factory=list)
    magnitude: Array | None = None
    lora_bias: Array | None = None
    bias: Array | None = None
    # Whether some of the factors stand for a weight, or rows of one, that the adapter replaces.
    replaces_rows: bool = False

    @property
    def rank(self) -> int:
        return sum(len(a) for a, _, _ in self.factors)

    @property
    def values(self) -> int:
        return self.rank * (self.linear.inputs + self.linear.outputs)

    def widened(self) -> LoraLayer:
        a, b = np.empty((self.rank, self.linear.inputs), np.float32), np.empty((self.linear.outputs, 0), np.float32)
        start = 0
        for own_a, own_b, scale in self.factors:
            np.multiply(_floats(own_a), np.float32(scale), out=a[start : start + len(own_a)])
            b = np.hstack([b, _floats(own_b)]) if start else _floats(own_b)
            start += len(own_a)
        vectors = (None if one is None else _floats(one) for one in (self.magnitude, self.lora_bias, self.bias))
        return LoraLayer(a, b, *vectors)

    def replace_rows(self, base: BaseModel, target: Target, weight: Array | None, rows: dict[int, Array]) -> None:
        """Makes the layer's weight `weight` if there is one, and then puts `rows` in their places.

        The difference is exact as a term with a rank for each row that changes, or at worst for each input.
        """
        indices, differences = [], []
        for part, old in base.stretches(target):
            new = np.array(old if weight is None else weight[part], np.float32)
            for index in (index for index in rows if part.start <= index < part.stop):
                new[index - part.start] = rows[index]
            changed = np.flatnonzero((np.abs(new - old) > _FLOAT16_ROUNDING).any(axis=1))
            indices.append(changed + part.start)
            differences.append(new[changed] - old[changed])
        if not len(changed := np.concatenate(indices)):
            return
        outputs, inputs = self.linear.outputs, self.linear.inputs
        b = np.zeros((outputs, min(len(changed), inputs)), np.float32)
        if len(changed) <= inputs:
            a, b[changed, np.arange(len(changed))] = np.concatenate(differences), 1
        else:
            a = np.eye(inputs, dtype=np.float32)
            for own, difference in zip(indices, differences, strict=True):
                b[own] = difference
        self.factors.append((a, b, 1.0))
        self.replaces_rows = True


def _floats(values: Array) -> NDArray[np.float32]:
    return np.ascontiguousarray(values, np.float32)
