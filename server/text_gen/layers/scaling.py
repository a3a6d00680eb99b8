"""Operations that scale the columns of each row."""

from dataclasses import dataclass

from text_gen.layers.ops import Operation, Ops, Rows
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Norm


@dataclass(frozen=True, eq=False)
class StoredScale(Operation):
    """`x * weight * factor`, where the weight has one value, or one for each column."""

    weight: Vector
    factor: float = 1.0

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.apply(self, x)


@dataclass(frozen=True, eq=False)
class SpanSquares(Operation):
    """For consecutive spans at the start of a row, the sum of each one's squares times its factor, in float32."""

    widths: tuple[int, ...]
    factors: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class SpanNorm(Operation):
    """RMS normalization of such spans, given the mean square of each. Later columns pass through."""

    weights: tuple[Vector, ...]
    epsilon: float


@dataclass(frozen=True)
class ProjectionNorm:
    """An RMS norm over all of a token's queries and one over all of its keys, of which a rank has only some."""

    squares: SpanSquares
    norm: SpanNorm

    @staticmethod
    def split(query: Norm, key: Norm, queries: range, keys: range, *, counts_keys: bool) -> "ProjectionNorm":
        """The ranges are this rank's columns. Of the ranks that hold the same keys, one `counts_keys`."""
        assert not (query.centered or query.bias or query.offset) and query.epsilon == key.epsilon
        parts = (query, queries), (key, keys)
        weights = tuple(Vector(f"{norm.name}.weight", (norm.width,), own) for norm, own in parts)
        squares = SpanSquares((len(queries), len(keys)), (1 / query.width, counts_keys / key.width))
        return ProjectionNorm(squares, SpanNorm(weights, query.epsilon))

    def __call__(self, ops: Ops[Rows], qkv: Rows) -> Rows:
        return ops.apply(self.norm, qkv, ops.all_reduce(ops.apply(self.squares, qkv)))
