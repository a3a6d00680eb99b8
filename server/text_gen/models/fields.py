"""Config fields that several families read the same way."""

from text_gen.checkpoint.config import Config
from text_gen.layers.weights import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(config: Config, field: str, default: str) -> Activation:
    if (known := _ACTIVATIONS.get(config.text(field, default))) is None:
        raise config.invalid(field, f"one of {', '.join(_ACTIVATIONS)}")
    return known


def kv_head_count(config: Config, field: str, queries: int) -> int:
    if queries % (keys := config.count(field, queries)):
        raise config.invalid(field, f"a divisor of the {queries} attention heads")
    return keys
