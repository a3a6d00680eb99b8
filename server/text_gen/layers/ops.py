"""The operations that a back end provides."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

from text_gen.layers.cache import CacheSpec, KvSpec, StateSpec
from text_gen.layers.rope import Rope
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Matrix, Norm

# A row of numbers for each token. Layers cannot look inside, so a step can be recorded once and replayed.
Rows = TypeVar("Rows")


class QueryScaling(NamedTuple):
    """Multiplies a query by `1 + beta * ln(1 + position // period)`, which keeps attention sharp in long contexts."""

    beta: float
    period: int


@dataclass(frozen=True, eq=False)
class Heads:
    """This rank's attention heads in one layer."""

    num_heads: int
    # With fewer of these, several query heads share each one: grouped-query attention (GQA).
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    # A query sees this many positions, its own included.
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    # Applied to each head before it is rotated.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # Before the layer was split among ranks.
    total_kv_heads: int | None = None
    # An earlier layer with the same KV heads and window, whose keys and values this one reads in place of its own.
    kv_source: "Heads | None" = None
    value_norm: Norm | None = None
    # Attention sinks: one more score for each head, which takes its share of the softmax and has no value.
    sinks: Vector | None = None
    query_scaling: QueryScaling | None = None
    # A token of an image also sees the later tokens of that image. The window limits only how far back it sees.
    bidirectional_images: bool = False
    # Families leave this out, and `Attention.split` fills it in.
    has_key_bias: bool = False

    def share(self, queries: range, keys: range) -> "Heads":
        """The part of a whole layer that has those query heads and KV heads."""
        return replace(
            self,
            num_heads=len(queries),
            num_kv_heads=len(keys),
            total_kv_heads=self.num_kv_heads,
            alibi_slopes=self.alibi_slopes and self.alibi_slopes[queries.start : queries.stop],
            sinks=self.sinks and replace(self.sinks, indices=queries),
        )

    @cached_property
    def cache(self) -> KvSpec:
        if self.kv_source:
            return self.kv_source.cache
        return KvSpec(self.num_kv_heads, self.head_dim, self.window, self.total_kv_heads, self.has_wide_keys)

    @property
    def has_wide_keys(self) -> bool:
        """Whether the keys need more bits in the cache than the values do.

        A bias gives all keys a common part. That cancels in the softmax, so training does not keep it small, and
        rounding would lose their differences beside it. Pythia's scores pass 100,000, and 16-bit keys move its logprobs
        by 0.2. Beside a sink, whose score is fixed, nothing cancels.
        """
        if self.kv_source:
            return self.kv_source.has_wide_keys
        return self.has_key_bias and not self.sinks


@dataclass(frozen=True, eq=False)
class Operation:
    """The definition of an operation on rows, as this rank's sizes and weights.

    A subclass has a CPU kernel under its name in `kernels/src/operations.rs`, which reads its fields by their names,
    and an implementation in `backends/torch/operations/`.
    """

    @cached_property
    def cache(self) -> CacheSpec | None:
        """What it keeps between steps."""
        return None


class Fused(Operation):
    """Several operations that torch runs as one. The CPU runs the parts, and only it needs kernels for those."""

    def in_parts(self, ops: "Ops[Rows]", *operands: "Rows") -> "Rows":
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Convolution(Operation):
    """This rank's channels of a causal depthwise convolution. Its recurrent state is the inputs that it still needs."""

    # A row of taps for each channel, of which the last meets the current position; and the bias and the activation.
    filters: Matrix

    @cached_property
    def cache(self) -> StateSpec:
        positions, all_channels = self.filters.inputs - 1, self.filters.pieces[0].linear.outputs
        return StateSpec(positions * self.filters.outputs, positions * all_channels)


class Ops(Protocol[Rows]):
    # Whether `add` costs nothing, because the next norm does it.
    defers_additions: bool

    def embed(self, table: Matrix, first: int, *, by_position: bool = False) -> Rows:
        """Row `token - first` of the table, or zeros where it has no such row."""

    def merge_images(self, x: Rows, part: int) -> Rows:
        """An image's rows are in parts as wide as `x`. Part 0 replaces its tokens' rows, and any other is added.

        It is `x` itself if the batch has no image, or the images have no such part.
        """

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows: ...

    def add(self, a: Rows, b: Rows) -> Rows: ...

    def scale(self, x: Rows, factor: float) -> Rows: ...

    def multiply(self, a: Rows, b: Rows) -> Rows: ...

    def apply(self, operation: Operation, *operands: Rows) -> Rows: ...

    def rotation(self, rope: Rope) -> Rows:
        """Each token's cosines and then its sines, in float32, for an operation that rotates."""

    def attend(self, qkv: Rows, heads: Heads) -> Rows:
        """Caches the keys and values, which follow the queries in each row, and attends causally.

        With a `kv_source`, a row holds only queries.
        """

    def all_reduce(self, x: Rows) -> Rows: ...

    def all_gather(self, x: Rows, widths: tuple[int, ...]) -> Rows:
        """Joins the ranks' rows side by side."""
