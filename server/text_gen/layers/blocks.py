"""The layers that a decoder stacks."""

from dataclasses import dataclass
from typing import Protocol

from text_gen.layers.ops import Ops, Rows
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Sublayer
from text_gen.layers.weights import Matrix, Norm


class Layer(Protocol):
    """Takes rows that are the same on every rank, and returns such rows."""

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows: ...


@dataclass(frozen=True)
class Normalize:
    norm: Norm

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.norm(x, self.norm)


@dataclass(frozen=True)
class Residual:
    """`x + sublayer(norm(x))`, summed over the branches. Branches with the same norm apply it once."""

    rank: Rank
    branches: tuple[tuple[Norm | None, Sublayer], ...]

    @staticmethod
    def each(rank: Rank, *branches: tuple[Norm, Sublayer], parallel: bool = False) -> list[Layer]:
        """One layer after another, or one for all if they are `parallel`."""
        return [Residual(rank, branches)] if parallel else [Residual(rank, (branch,)) for branch in branches]

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        norms = dict.fromkeys(norm for norm, _ in self.branches)
        inputs = {norm: ops.norm(x, norm) if norm else x for norm in norms}
        # Unless the addition is free, the first rank carries `x` into the sum, so one all-reduce finishes the layer.
        adds_later = ops.defers_additions and self.rank.count > 1
        total = x if self.rank.index == 0 and not adds_later else None
        for norm, sublayer in self.branches:
            total = sublayer(ops, inputs[norm], total)
        assert total is not None
        return ops.add(x, ops.all_reduce(total)) if adds_later else ops.all_reduce(total)


@dataclass(frozen=True)
class Sandwich:
    """`x + after(sublayer(before(x)))`."""

    before: Norm | None
    sublayer: Sublayer
    after: Norm

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.add(x, self.branch(ops, x))

    def branch(self, ops: Ops[Rows], x: Rows) -> Rows:
        normed = ops.norm(x, self.before) if self.before else x
        return ops.norm(ops.all_reduce(self.sublayer(ops, normed, None)), self.after)


@dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.scale(x, self.factor)


@dataclass(frozen=True)
class AddImageFeatures:
    """DeepStack: features from inside the vision tower are added after the first blocks, a part after each."""

    part: int

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.merge_images(x, self.part)


@dataclass(frozen=True)
class Project:
    """A small matrix, of which every rank has all."""

    matrix: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.linear(x, self.matrix)


@dataclass(frozen=True)
class AddPositions:
    """Learned position embeddings. Every rank has all of them."""

    table: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.add(x, ops.embed(self.table, 0, by_position=True))
