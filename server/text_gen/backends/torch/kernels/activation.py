"""Activation functions, for kernels that apply one to float32 values."""

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import tanh
from text_gen.layers.weights import Activation, ClampedSwiglu


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "relu":
        # A maximum would hide a NaN.
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x


@triton.jit
def activate_gated(
    gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        gates = gates / (1 + tl.exp(-ALPHA * gates))
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values)) + 1
    else:
        gates = activate(gates, ACTIVATION)
    return gates * values


def activation_constants(activation: Activation) -> tuple[str, float | None, float | None]:
    """The last three arguments of `activate_gated`."""
    if isinstance(activation, ClampedSwiglu):
        return "clamped_swiglu", activation.alpha, activation.limit
    return activation, None, None
