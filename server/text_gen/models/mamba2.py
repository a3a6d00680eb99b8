"""The Mamba 2 layer, which its hybrids store alike and configure under different names."""

import math
from dataclasses import dataclass

from text_gen.checkpoint.config import Config
from text_gen.layers.recurrent import Recurrent, RecurrentWeights, cut
from text_gen.layers.scan import Scan
from text_gen.layers.split import Rank
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Activation, Linear

# The names in published configs, and those that transformers has now.
LAYER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}


@dataclass(frozen=True)
class Mamba2:
    width: int
    num_heads: int
    head_dim: int
    num_groups: int
    state_size: int
    taps: int
    activation: Activation
    epsilon: float
    has_bias: bool
    has_filter_bias: bool
    step_limits: tuple[float, float]

    def layer(self, rank: Rank, name: str) -> Recurrent:
        heads, inner, keys = self.num_heads, self.num_heads * self.head_dim, self.num_groups * self.state_size
        log_decay, step_bias, skip = (Vector(f"{name}.{part}", (heads,)) for part in ("A_log", "dt_bias", "D"))
        sizes = heads, heads // self.num_groups, self.state_size, self.head_dim
        scan = Scan(*sizes, False, log_decay, step_bias, skip, *self.step_limits)
        inputs = Linear(f"{name}.in_proj", 2 * inner + 2 * keys + heads, self.width, self.has_bias)
        z, x, b, c, dt = ([piece] for piece in cut(inputs.whole(), inner, inner, keys, keys, heads))
        filters = Linear(f"{name}.conv1d", inner + 2 * keys, self.taps, self.has_filter_bias, depthwise=True)
        output = Linear(f"{name}.out_proj", self.width, inner, self.has_bias)
        # C, B and x are the query, the key and the value.
        own_filters = cut(filters.whole(), inner, keys, keys)[::-1]
        weights = RecurrentWeights((c, b, x), own_filters, [dt], z, f"{name}.norm.weight", output)
        return Recurrent.split(rank, scan, weights, self.activation, self.epsilon)


def group_count(config: Config, field: str, default: int, heads: int) -> int:
    if heads % (groups := config.count(field, default)):
        raise config.invalid(field, f"a divisor of the {heads} Mamba heads")
    return groups


def step_limits(config: Config) -> tuple[float, float]:
    match config.fields["time_step_limit"] if config.has("time_step_limit") else (0.0, math.inf):
        # This is how transformers writes an infinity.
        case [int() | float() as least, {"__float__": "Infinity"}] if least < math.inf:
            return float(least), math.inf
        case [int() | float() as least, int() | float() as most] if least <= most:
            # Some configs say 1e308, which is no float32.
            return float(least), math.inf if most > 1e38 else float(most)
    raise config.invalid("time_step_limit", "a list of two numbers, the smaller first")
