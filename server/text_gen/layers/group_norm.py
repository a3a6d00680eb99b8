"""RMS normalization of groups of columns, where the ranks divide the columns among them."""

from dataclasses import dataclass

from text_gen.layers.ops import Fused, Operation, Ops, Rows
from text_gen.layers.vectors import Vector


@dataclass(frozen=True)
class Groups:
    """`count` groups of `size` columns, end to end. This rank has `width` of the columns, from `first` on."""

    size: int
    count: int
    first: int
    width: int


@dataclass(frozen=True, eq=False)
class GroupSquares(Operation):
    """This rank's term of every group's sum of squares, in float32."""

    groups: Groups


@dataclass(frozen=True, eq=False)
class GroupNorm(Operation):
    """Takes the rows, and the sums of squares as well if a rank has only part of some group."""

    groups: Groups
    # For this rank's columns, or for one group if all groups share it.
    weight: Vector
    epsilon: float
    # The same on every rank, since all must join in the sum.
    spans_ranks: bool

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        if not self.spans_ranks:
            return ops.apply(self, x)
        return ops.apply(self, x, ops.all_reduce(ops.apply(GroupSquares(self.groups), x)))


@dataclass(frozen=True, eq=False)
class GatedNorm(Fused):
    """Takes the rows and their gates, which multiply them either before the norm or after it."""

    norm: GroupNorm
    gates_first: bool

    def in_parts(self, ops: Ops[Rows], *operands: Rows) -> Rows:
        x, gate = operands
        return self.norm(ops, ops.multiply(x, gate)) if self.gates_first else ops.multiply(self.norm(ops, x), gate)
