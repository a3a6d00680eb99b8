"""Llama 1 to 3."""

from text_gen.checkpoint.config import Config
from text_gen.layers.decoder import Decoder, Layer, Normalize, Residual, Vocabulary
from text_gen.layers.ops import Heads
from text_gen.layers.rope import read_rope
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention, FeedForward
from text_gen.layers.weights import Linear, Norm
from text_gen.models.fields import activation, kv_head_count


def llama(config: Config, rank: Rank) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    queries = config.count("num_attention_heads")
    keys = kv_head_count(config, "num_key_value_heads", queries)
    size = config.count("head_dim", width // queries)
    rope = read_rope(config, size)

    def norm(name: str) -> Norm:
        return Norm(name, width, config.number("rms_norm_eps", 1e-6))

    def attention(name: str) -> Attention:
        bias = config.flag("attention_bias", False)
        qkv = [
            head
            for part, count in (("q", queries), ("k", keys), ("v", keys))
            for head in Linear(f"{name}.{part}_proj", count * size, width, bias).heads(count, size)
        ]
        output = Linear(f"{name}.o_proj", width, queries * size, bias)
        return Attention.split(rank, Heads(queries, keys, size, size**-0.5, rope), qkv, output)

    def feed_forward(name: str) -> FeedForward:
        bias = config.flag("mlp_bias", False)
        up = [Linear(f"{name}.{part}_proj", inner, width, bias).whole() for part in ("gate", "up")]
        down = Linear(f"{name}.down_proj", width, inner, bias)
        return FeedForward.split(rank, activation(config, "hidden_act", "silu"), up, down)

    layers: list[Layer] = []
    for index in range(config.count("num_hidden_layers")):
        name = f"model.layers.{index}"
        layers.append(Residual(rank, ((norm(f"{name}.input_layernorm"), attention(f"{name}.self_attn")),)))
        layers.append(Residual(rank, ((norm(f"{name}.post_attention_layernorm"), feed_forward(f"{name}.mlp")),)))

    tokens = config.count("vocab_size")
    head = None if config.flag("tie_word_embeddings", False) else Linear("lm_head", tokens, width)
    vocabulary = Vocabulary.split(rank, Linear("model.embed_tokens", tokens, width), head)
    return Decoder(vocabulary, (*layers, Normalize(norm("model.norm"))), rope.context_length)
