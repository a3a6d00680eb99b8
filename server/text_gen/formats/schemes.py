"""What a format's reader provides, and how a layer's tensors choose among the schemes that the settings allow.

The settings also list the layers that are left out, but by the names that some other program gave to its modules.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from text_gen.checkpoint.tensors import Tensor
from text_gen.formats.settings import unsupported
from text_gen.layers.weights import Linear, Weight

Tensors = Mapping[str, Tensor]


@runtime_checkable
class Scheme(Weight, Protocol):
    """One way in which a checkpoint may store a layer."""

    def size(self, layer: str, tensors: Tensors) -> tuple[int, int] | None:
        """The outputs and the inputs, for a family that does not say them. None if the tensors do not."""

    def as_stored(self, linear: Linear, tensors: Tensors | None) -> "Scheme | None":
        """With this layer's types and optional tensors, or None if the layer is stored in another way."""

    def check_values(self, linear: Linear, tensors: Tensors) -> None:
        """Raises for faults that no header shows. It reads little, and the shapes are known to be right."""


def scheme_of(linear: Linear, schemes: Sequence[Scheme], tensors: Tensors) -> Scheme | None:
    """If none fits, it is the first of the right kind, and the check names the tensor that differs from that."""
    candidates = [own for scheme in schemes if (own := scheme.as_stored(linear, tensors))]
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    return next((own for own in candidates if fits(own, linear, tensors)), candidates[0])


def fits(scheme: Scheme, linear: Linear, tensors: Tensors) -> bool:
    return all(
        name in tensors and tensors[name].shape == spec.shape and tensors[name].dtype in spec.dtypes
        for name, spec in scheme.tensors(linear).items()
    )


def matrix_shape(tensors: Tensors, name: str) -> tuple[int, int] | None:
    shape = tensors[name].shape if name in tensors else ()
    return (shape[0], shape[1]) if len(shape) == 2 and all(shape) else None


def require_plain(linear: Linear) -> None:
    """For formats that keep a matrix the way round that it was, and have their scales by row."""
    if linear.transposed:
        raise unsupported(f"`{linear.name}` is quantized, but it is not a plain linear layer")
