"""Small stored tensors that are neither a matrix nor a norm, such as a value for each head."""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True, eq=False)
class Vector:
    """Back ends hold it flat, in float32."""

    # The tensor's whole name, and its stored shape.
    name: str
    shape: tuple[int, ...]
    # This rank's values, counted through the flat tensor. Without them, every rank has all.
    indices: range | tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        return prod(self.shape) if self.indices is None else len(self.indices)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {self.name: self.shape}
