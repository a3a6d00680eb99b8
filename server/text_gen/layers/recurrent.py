"""The sublayers of hybrids: the gated delta net and Mamba 2, and attention with a gate on its output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from text_gen.layers.group_norm import GatedNorm, GroupNorm, Groups
from text_gen.layers.ops import Convolution, Ops, Rows
from text_gen.layers.scan import Scan
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Activation, Linear, Matrix, Piece

# Pieces that count as one, stacked by their outputs.
Stacked = Sequence[Piece]


class RecurrentWeights(NamedTuple):
    """Where the checkpoint has the weights of a whole layer."""

    # Both are for the queries, the keys and the values.
    qkv: Sequence[Stacked]
    filters: Sequence[Piece]
    # Each has an output for each head. Together they give the scan's second operand.
    steps: Sequence[Stacked]
    gate: Stacked
    # The name of the norm's weight.
    norm: str
    output: Linear


@dataclass(frozen=True)
class Recurrent:
    """Projects, convolves, scans, gates and normalizes. Each rank takes some heads, and their groups' queries and keys.

    The gated delta net normalizes each head and then gates it. Mamba 2 gates first, and normalizes a group at a time.
    """

    qkv: Matrix
    convolution: Convolution
    steps: Matrix
    scan: Scan
    gate: Matrix
    gated_norm: GatedNorm
    output: Matrix

    @staticmethod
    def split(rank: Rank, scan: Scan, weights: RecurrentWeights, activation: Activation, epsilon: float) -> "Recurrent":
        """`scan` describes the whole layer, and `activation` follows the convolution."""
        rows = (rank.granularity(pieces[0].linear.name).outputs for pieces in (*weights.qkv, weights.gate))
        step = math.lcm(rank.granularity(weights.output.name).inputs, *rows)
        step //= math.gcd(step, scan.value_dim)
        heads = rank.share(scan.num_heads, step)
        own, columns = scan.share(heads), _scaled(heads, scan.value_dim)
        parts = [_scaled(own.groups, scan.key_dim)] * 2 + [columns]
        qkv = tuple(piece for pieces, part in zip(weights.qkv, parts, strict=True) for piece in _take(pieces, part))
        filters = tuple(piece.take_outputs(part) for piece, part in zip(weights.filters, parts, strict=True))

        normed = 1 if scan.is_delta_rule else scan.heads_per_group
        groups = Groups(normed * scan.value_dim, scan.num_heads // normed, columns.start, len(columns))
        weight = Vector(weights.norm, (scan.value_dim,))
        if not scan.is_delta_rule:
            weight = Vector(weights.norm, (weights.output.inputs,), columns)
        spans_ranks = any(edge % normed for edge in accumulate(rank.share_sizes(scan.num_heads, step)))
        return Recurrent(
            Matrix(qkv),
            Convolution(Matrix(filters, activation)),
            # An error in a decay is compounded at every later position.
            Matrix(tuple(piece for pieces in weights.steps for piece in _take(pieces, heads)), exact=True),
            own,
            Matrix(_take(weights.gate, columns), "silu"),
            GatedNorm(GroupNorm(groups, weight, epsilon, spans_ranks), gates_first=not scan.is_delta_rule),
            Matrix((weights.output.whole().take_inputs(columns, first_rank=rank.index == 0),)),
        )

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        qkv = ops.apply(self.convolution, ops.linear(x, self.qkv))
        mixed, gate = ops.apply(self.scan, qkv, ops.linear(x, self.steps)), ops.linear(x, self.gate)
        return ops.linear(ops.apply(self.gated_norm, mixed, gate), self.output, residual)


@dataclass(frozen=True)
class GatedAttention:
    """`output(attend(x) * sigmoid(gate(x)))`."""

    attention: Attention
    gate: Matrix

    @staticmethod
    def of(attention: Attention, gate: Stacked) -> "GatedAttention":
        """`attention` is this rank's part, and `gate` is for all heads."""
        assert not attention.projection_norm
        return GatedAttention(attention, Matrix(_take(gate, attention.output.pieces[0].inputs), "sigmoid"))

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None) -> Rows:
        attended = ops.attend(ops.linear(x, self.attention.qkv), self.attention.heads)
        return ops.linear(ops.multiply(attended, ops.linear(x, self.gate)), self.attention.output, residual)


def cut(piece: Piece, *sizes: int) -> list[Piece]:
    """Its outputs, in parts of these sizes."""
    return [piece.take_outputs(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _scaled(items: range, size: int) -> range:
    return range(items.start * size, (items.start + len(items)) * size)


def _take(pieces: Stacked, outputs: range) -> tuple[Piece, ...]:
    """A rank with no share still gets a piece, to know the width of its input."""
    taken, start = [], 0
    for piece in pieces:
        own = range(max(outputs.start - start, 0), min(outputs.stop - start, len(piece.outputs)))
        taken += [piece.take_outputs(own)] if own else []
        start += len(piece.outputs)
    return tuple(taken) or (pieces[0].take_outputs(range(0)),)
