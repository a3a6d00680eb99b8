"""The operation of a mixture of experts (MoE): how a token chooses its experts, and what they are."""

from dataclasses import dataclass
from typing import Literal

from text_gen.layers.ops import Operation
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Stack


@dataclass(frozen=True)
class Routing:
    """Turns the router's logits into a token's `top_k` experts and their weights, in the order of these fields."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # Added to the scores to choose the experts, but not to weigh them.
    choice_bias: Vector | None = None
    # The experts form equal groups, and a token chooses within the `top_groups` whose two best add up to the most.
    groups: int = 1
    top_groups: int = 1
    # Scale the chosen scores to add up to one. With softmax, this equals a softmax over the chosen logits.
    renormalize: bool = False
    factor: float = 1.0
    expert_scales: Vector | None = None


@dataclass(frozen=True, eq=False)
class MoE(Operation):
    """The weighted sum of `down[e](up[e](x))` over a token's experts.

    Its operands are `x`, the router's logits, the shared expert's output if `gates_shared`, and perhaps a residual.
    """

    routing: Routing
    up: Stack
    down: Stack
    # The logits have one more, whose sigmoid weighs the shared expert.
    gates_shared: bool = False

    @property
    def count(self) -> int:
        return self.up.count
