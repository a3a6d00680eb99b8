"""Config fields that several families read the same way."""

from text_gen.checkpoint.config import Config
from text_gen.layers.decoder import Vocabulary
from text_gen.layers.split import Rank
from text_gen.layers.weights import Activation, Linear

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(config: Config, field: str, default: str) -> Activation:
    if (known := _ACTIVATIONS.get(config.text(field, default))) is None:
        raise config.not_native(field)
    return known


def head_dim(config: Config, width: int, heads_field: str) -> int:
    if width % (heads := config.count(heads_field)):
        raise config.invalid(heads_field, f"a divisor of the hidden size, {width}")
    return width // heads


def kv_head_count(config: Config, field: str, queries: int) -> int:
    if queries % (keys := config.count(field, queries)):
        raise config.invalid(field, f"a divisor of the {queries} attention heads")
    return keys


def vocabulary(
    config: Config, rank: Rank, embedding: str, width: int, *, head: str = "lm_head", tied: bool
) -> Vocabulary:
    """`tied` is the family's default."""
    tokens = config.count("vocab_size")
    own_head = None if config.flag("tie_word_embeddings", tied) else Linear(head, tokens, width)
    return Vocabulary.split(rank, Linear(embedding, tokens, width), own_head)


def top_k(config: Config, default: int, experts: int) -> int:
    if (count := config.count("num_experts_per_tok", default)) > experts:
        raise config.invalid("num_experts_per_tok", f"at most the number of experts, {experts}")
    return count
