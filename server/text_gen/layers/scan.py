"""The recurrence of linear attention, in the two forms that hybrids use: Mamba 2 and the gated delta rule."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from text_gen.layers.cache import StateSpec
from text_gen.layers.ops import Operation
from text_gen.layers.vectors import Vector

# The CPU's kernel pads a state's rows to whole cache lines.
_VALUE_MULTIPLE = 16


@dataclass(frozen=True, eq=False)
class Scan(Operation):
    """This rank's heads, each with a state S of `(key_dim, value_dim)` that starts as zeros. For each token:

        step = softplus(a + step_bias), within its limits
        S = exp(-step * exp(log_decay)) * S
        S = S + outer(k, step * v)                    in Mamba 2, which calls q, k and v by the names C, B and x
        S = S + outer(k, sigmoid(b) * (v - k @ S))    under the delta rule
        out = q @ S + skip * v

    The delta rule first scales k to length 1, and q to length `key_dim ** -0.5`.

    The first operand has each group's q, then each group's k, then each head's v. The second has each head's a, and
    under the delta rule then each head's b.
    """

    num_heads: int
    # This many neighbours share a query and a key. A group may have heads on several ranks.
    heads_per_group: int
    key_dim: int
    value_dim: int
    is_delta_rule: bool
    # These three have a value for each head.
    log_decay: Vector
    step_bias: Vector
    skip: Vector | None = None
    least_step: float = 0.0
    most_step: float = math.inf
    # Among the heads of all ranks.
    first_head: int = 0

    def share(self, heads: range) -> "Scan":
        log_decay, step_bias = (replace(vector, indices=heads) for vector in (self.log_decay, self.step_bias))
        skip = self.skip and replace(self.skip, indices=heads)
        return replace(
            self, num_heads=len(heads), first_head=heads.start, log_decay=log_decay, step_bias=step_bias, skip=skip
        )

    @property
    def groups(self) -> range:
        """Those with a head on this rank."""
        last = self.first_head + self.num_heads - 1
        return range(self.first_head // self.heads_per_group, last // self.heads_per_group + 1 if self.num_heads else 0)

    @cached_property
    def cache(self) -> StateSpec:
        values = self.key_dim * (self.value_dim + -self.value_dim % _VALUE_MULTIPLE)
        return StateSpec(self.num_heads * values, self.log_decay.shape[0] * values)
