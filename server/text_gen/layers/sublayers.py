"""Attention, convolution and feed-forward layers, split among ranks. Each yields this rank's term of their sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from text_gen.layers.ops import Convolution, Heads, Ops, Rows
from text_gen.layers.scaling import ProjectionNorm
from text_gen.layers.split import Rank
from text_gen.layers.weights import Activation, Linear, Matrix, Norm, Piece


class Sublayer(Protocol):
    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows: ...


@dataclass(frozen=True)
class Scaled:
    sublayer: Sublayer
    factor: float

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        scaled = ops.scale(self.sublayer(ops, x, None), self.factor)
        return scaled if residual is None else ops.add(residual, scaled)


@dataclass(frozen=True)
class Attention:
    qkv: Matrix
    heads: Heads
    output: Matrix
    projection_norm: ProjectionNorm | None = None

    @staticmethod
    def split(
        rank: Rank, heads: Heads, qkv: Sequence[Piece], output: Linear, norms: tuple[Norm, Norm] | None = None
    ) -> "Attention":
        """`heads` describes the whole layer, and `qkv` has a piece for each query head, key head and value head.

        `norms` are over all the queries and over all the keys.
        """
        rows = math.lcm(*(rank.granularity(piece.linear.name).outputs for piece in qkv))
        steps = math.lcm(rows, rank.granularity(output.name).inputs), rows
        in_heads = (step // math.gcd(step, heads.head_dim) for step in steps)
        queries, keys = rank.heads(heads.num_heads, heads.num_kv_heads, *in_heads)
        own = [
            *queries,
            *(heads.num_heads + key for key in keys),
            *(heads.num_heads + heads.num_kv_heads + key for key in keys),
        ]
        # A rank with no head still needs a piece, to know the width of its input.
        pieces = tuple(qkv[head] for head in own) or (qkv[0].take_outputs(range(0)),)
        columns, key_columns = (range(own.start * heads.head_dim, own.stop * heads.head_dim) for own in (queries, keys))
        has_first_query = queries.start % (heads.num_heads // heads.num_kv_heads) == 0
        return Attention(
            Matrix(pieces),
            replace(heads.share(queries, keys), has_key_bias=qkv[heads.num_heads].linear.bias),
            Matrix((output.whole().take_inputs(columns, first_rank=rank.index == 0),)),
            ProjectionNorm.split(*norms, columns, key_columns, counts_keys=has_first_query) if norms else None,
        )

    def share_kv(self, rank: Rank, heads: Heads, queries: Linear, output: Linear) -> "Attention":
        """A later layer, described whole by `heads`, that attends to this one's keys and values."""
        columns = self.output.pieces[0].inputs
        own = range(columns.start // heads.head_dim, columns.stop // heads.head_dim)
        return Attention(
            Matrix((queries.whole().take_outputs(columns),)),
            replace(heads.share(own, range(self.heads.num_kv_heads)), kv_source=self.heads),
            Matrix((output.whole().take_inputs(columns, first_rank=rank.index == 0),)),
        )

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        qkv = ops.linear(x, self.qkv)
        if self.projection_norm:
            qkv = self.projection_norm(ops, qkv)
        return ops.linear(ops.attend(qkv, self.heads), self.output, residual)


@dataclass(frozen=True)
class ShortConvolution:
    """`output(gate(x) * convolve(input_gate(x) * values(x)))`. Channels do not mix, so each rank takes some."""

    gated_values: Matrix
    convolution: Convolution
    gate: Matrix
    output: Matrix

    @staticmethod
    def split(rank: Rank, inputs: Sequence[Piece], filters: Linear, output: Linear) -> "ShortConvolution":
        """`inputs` are the input gate, the values and the output gate."""
        own = _inner_share(rank, inputs, output)
        input_gate, values, gate = (piece.take_outputs(own) for piece in inputs)
        return ShortConvolution(
            Matrix((input_gate, values), gated=True),
            Convolution(Matrix((filters.whole().take_outputs(own),))),
            Matrix((gate,)),
            Matrix((output.whole().take_inputs(own, first_rank=rank.index == 0),)),
        )

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        mixed = ops.apply(self.convolution, ops.linear(x, self.gated_values))
        return ops.linear(ops.multiply(ops.linear(x, self.gate), mixed), self.output, residual)


@dataclass(frozen=True)
class FeedForward:
    up: Matrix
    down: Matrix

    @staticmethod
    def split(rank: Rank, activation: Activation, up: Sequence[Piece], down: Linear) -> "FeedForward":
        """`up` is one piece, or the gate and the piece that it multiplies."""
        own = _inner_share(rank, up, down)
        return FeedForward(
            Matrix(tuple(piece.take_outputs(own) for piece in up), activation, gated=len(up) == 2),
            Matrix((down.whole().take_inputs(own, first_rank=rank.index == 0),)),
        )

    @staticmethod
    def plain(rank: Rank, activation: Activation, up: Linear, down_name: str) -> "FeedForward":
        """With no gate, and a second layer that is the first turned around."""
        down = replace(up, name=down_name, outputs=up.inputs, inputs=up.outputs)
        return FeedForward.split(rank, activation, [up.whole()], down)

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        return ops.linear(ops.linear(x, self.up), self.down, residual)


def _inner_share(rank: Rank, up: Sequence[Piece], down: Linear) -> range:
    """This rank's part of the values that the pieces of `up` produce and `down` consumes."""
    rows = (rank.granularity(piece.linear.name).outputs for piece in up)
    return rank.share(down.inputs, math.lcm(rank.granularity(down.name).inputs, *rows))
