"""Multi-head latent attention (MLA), which caches one small latent for all heads in place of their keys and values.

The matrices that would expand the latent are applied to the queries and to the result instead. Prompts and decodes
both go that way, so where a prompt is cut into chunks changes nothing.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.layers.cache import LatentSpec
from text_gen.layers.forms import Floats, Form
from text_gen.layers.ops import Operation, Ops, Rows
from text_gen.layers.rope import Rope
from text_gen.layers.split import Rank
from text_gen.layers.weights import Linear, Matrix, Norm, Piece


@dataclass(frozen=True, eq=False)
class HeadMatrix(Matrix):
    """One head's piece of a layer. It is held in floats, since a transposed row would cut across groups of integers."""

    transposed: bool = False

    @property
    def inputs(self) -> int:
        return super().outputs if self.transposed else super().inputs

    @property
    def outputs(self) -> int:
        return super().inputs if self.transposed else super().outputs

    @property
    def form(self) -> Form:
        return Floats()

    def arrange(self, stored: NDArray[Any], dtype: str) -> NDArray[Any]:
        """What is held, from the piece as it was read and widened."""
        return np.ascontiguousarray(stored.T if self.transposed else stored, dtype)


@dataclass(frozen=True, eq=False)
class HeadLinear(Operation):
    """Multiplies each head of a row by a matrix of its own. They have one shape."""

    matrices: tuple[HeadMatrix, ...]


@dataclass(frozen=True, eq=False)
class LatentHeads(Operation):
    """This rank's heads. It caches a latent and a rope key, attends causally, and yields a latent for each head.

    Its operands are the heads' queries for the latent, their queries for the rope key, the latent followed by the rope
    key, and the rotation.
    """

    num_heads: int
    latent_dim: int
    rope: Rope
    # Neighbouring dimensions turn together, and not those half a head apart.
    interleaved: bool
    scale: float
    # Applied to the latent before it is cached.
    norm: Norm

    @property
    def rope_dim(self) -> int:
        return self.rope.width

    @cached_property
    def cache(self) -> LatentSpec:
        return LatentSpec(self.latent_dim, self.rope_dim)


@dataclass(frozen=True)
class LatentAttention:
    """Ranks divide the heads. Each computes and caches the whole latent."""

    # The low-rank input of the queries and its norm, if they have one.
    query_latent: tuple[Matrix, Norm] | None
    queries: Matrix
    rope_queries: Matrix
    latent: Matrix
    absorb_keys: HeadLinear
    heads: LatentHeads
    expand_values: HeadLinear
    output: Matrix

    @staticmethod
    def split(
        rank: Rank,
        heads: LatentHeads,
        query_latent: tuple[Linear, Norm] | None,
        queries: Linear,
        latent: Linear,
        keys_and_values: Linear,
        output: Linear,
    ) -> "LatentAttention":
        """A head of `queries` ends with its rotated part, and one of `keys_and_values` with its value."""
        query_dim, value_dim = queries.outputs // heads.num_heads, output.inputs // heads.num_heads
        key_dim, columns = query_dim - heads.rope_dim, rank.granularity(output.name).inputs
        own = rank.share(heads.num_heads, columns // math.gcd(columns, value_dim))

        def of_heads(linear: Linear, part: range) -> tuple[Piece, ...]:
            runs = linear.runs(linear.outputs // heads.num_heads)
            return tuple(runs[head].take_outputs(part) for head in own)

        def of_queries(part: range) -> Matrix:
            # A rank with no head still needs a piece, to know the width of its input.
            return Matrix(of_heads(queries, part) or (queries.whole().take_outputs(range(0)),))

        keys = of_heads(keys_and_values, range(key_dim))
        values = of_heads(keys_and_values, range(key_dim, key_dim + value_dim))
        inputs = range(own.start * value_dim, own.stop * value_dim)
        return LatentAttention(
            query_latent and (Matrix((query_latent[0].whole(),)), query_latent[1]),
            of_queries(range(key_dim)),
            of_queries(range(key_dim, query_dim)),
            Matrix((latent.whole(),)),
            HeadLinear(tuple(HeadMatrix((piece,), transposed=True) for piece in keys)),
            replace(heads, num_heads=len(own)),
            HeadLinear(tuple(HeadMatrix((piece,)) for piece in values)),
            Matrix((output.whole().take_inputs(inputs, first_rank=rank.index == 0),)),
        )

    @property
    def projections(self) -> tuple[Matrix, ...]:
        """The matrices that can be held in a quantized form."""
        return (*(self.query_latent or ())[:1], self.queries, self.rope_queries, self.latent, self.output)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        source = ops.norm(ops.linear(x, self.query_latent[0]), self.query_latent[1]) if self.query_latent else x
        queries = ops.apply(self.absorb_keys, ops.linear(source, self.queries))
        rope_queries, latent = ops.linear(source, self.rope_queries), ops.linear(x, self.latent)
        mixed = ops.apply(self.heads, queries, rope_queries, latent, ops.rotation(self.heads.rope))
        return ops.linear(ops.apply(self.expand_values, mixed), self.output, residual)
