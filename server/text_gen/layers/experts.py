"""A feed-forward layer of routed experts, and perhaps a shared one that every token goes through."""

import math
from dataclasses import dataclass, replace

from text_gen.layers.moe import MoE, Routing
from text_gen.layers.ops import Ops, Rows
from text_gen.layers.split import Granularity, Rank
from text_gen.layers.sublayers import FeedForward
from text_gen.layers.weights import Activation, Linear, Matrix, Stack


@dataclass(frozen=True)
class ExpertLayers:
    """The routed experts as a checkpoint has them: a layer `NAME.N.PART` for each, or stacked in two tensors."""

    name: str
    count: int
    width: int
    inner: int
    activation: Activation
    # Without the first, the experts have no gate.
    parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    bias: bool = False
    # Pairs of how some names begin in other files, and how they begin here. The stacked tensors are called
    # `NAME.gate_up_proj`, or without a gate `NAME.up_proj`, and `NAME.down_proj`.
    aliases: tuple[tuple[str, str], ...] = ()
    # Whether the outputs of gate and up alternate in a stacked tensor. Otherwise the gate's come first.
    interleaved: bool = False

    def first(self, rank: Rank) -> FeedForward:
        *ups, down = (f"{self.name}.0.{part}" for part in self.parts)
        up = [Linear(name, self.inner, self.width, self.bias).whole() for name in ups]
        if rank.granularities:
            shared = {f"{self.name}.0.{part}": self._granularity(rank, part) for part in self.parts}
            rank = replace(rank, granularities=shared)
        return FeedForward.split(rank, self.activation, up, Linear(down, self.width, self.inner, self.bias))

    def _granularity(self, rank: Rank, part: str) -> Granularity:
        """All experts are cut alike, though they may be stored in different ways."""
        kinds = {rank.granularity(f"{self.name}.{index}.{part}") for index in range(self.count)}
        return Granularity(*(math.lcm(*steps) for steps in zip(*kinds, strict=True)))


@dataclass(frozen=True)
class Experts:
    """Every rank has the router and some columns of every expert, so their loads stay even."""

    stored: ExpertLayers
    # A logit for each expert, and then perhaps one for the gate of the shared expert.
    router: Matrix
    moe: MoE
    shared: FeedForward | None
    # Into the narrower space in which the routed experts work, and out of it.
    latent: tuple[Matrix, Matrix] | None

    @staticmethod
    def split(
        rank: Rank,
        router: Linear,
        routing: Routing,
        stored: ExpertLayers,
        shared: FeedForward | None = None,
        shared_gate: Linear | None = None,
        latent: tuple[Linear, Linear] | None = None,
    ) -> "Experts":
        """The sigmoid of `shared_gate`'s one output multiplies the `shared` expert."""
        assert not shared_gate or (shared and not latent), "the gated term is added where the experts are"
        first = stored.first(rank)
        moe = MoE(routing, Stack(first.up, stored.count), Stack(first.down, stored.count), bool(shared_gate))
        logits = Matrix(tuple(linear.whole() for linear in (router, shared_gate) if linear), exact=True)
        if not latent:
            return Experts(stored, logits, moe, shared, None)
        # The way out is linear, so each rank takes its own term of the sum through all of it.
        out = latent[1].whole().take_inputs(range(stored.width), first_rank=rank.index == 0)
        return Experts(stored, logits, moe, shared, (Matrix((latent[0].whole(),)), Matrix((out,))))

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows | None, router_input: Rows | None = None) -> Rows:
        logits = ops.linear(x if router_input is None else router_input, self.router)
        shared = self.shared(ops, x, None if self.moe.gates_shared else residual) if self.shared else None
        if self.latent:
            into, out = self.latent
            mixed = ops.apply(self.moe, ops.linear(x, into), logits)
            return ops.linear(mixed, out, residual if shared is None else shared)
        # A shared expert with no gate has added the residual already.
        terms = (shared,) if self.shared and not self.moe.gates_shared else (shared, residual)
        return ops.apply(self.moe, x, logits, *(term for term in terms if term is not None))
