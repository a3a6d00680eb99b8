"""BLOOM, GPT-NeoX and Falcon, which all keep Megatron-LM's tensor names and its grouping of heads."""

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Layer, Normalize, Residual
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.rope import read_rope
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention, FeedForward
from text_gen.layers.weights import Activation, Linear, Norm
from text_gen.models import fields

_NORMS = ("input_layernorm", "post_attention_layernorm")


def bloom(config: Config, rank: Rank) -> Decoder:
    config = config.with_aliases(hidden_size="n_embed", n_head="num_attention_heads", n_layer="num_hidden_layers")
    if config.flag("apply_residual_connection_post_layernorm", False):
        raise config.not_native("apply_residual_connection_post_layernorm")
    if config.flag("slow_but_exact", False) and config.count("pretraining_tp", 1) > 1:
        # transformers then leaves out the biases of the sublayers' outputs.
        raise config.not_native("slow_but_exact")
    width, count, epsilon = (
        config.count("hidden_size"),
        config.count("n_head"),
        config.number("layer_norm_epsilon", 1e-5),
    )
    size = fields.head_dim(config, width, "n_head")
    layers: list[Layer] = [Normalize(Norm.layer("transformer.word_embeddings_layernorm", width, epsilon))]
    for index in range(config.count("n_layer")):
        name, heads = f"transformer.h.{index}", Heads(count, count, size, size**-0.5, alibi_slopes=_alibi_slopes(count))
        first, second = (Norm.layer(f"{name}.{norm}", width, epsilon) for norm in _NORMS)
        attention = _attention(rank, f"{name}.self_attention", heads, bias=True)
        feed_forward = _feed_forward(rank, name, "gelu_tanh", width, 4 * width, bias=True)
        layers += Residual.each(rank, (first, attention), (second, feed_forward))
    layers.append(Normalize(Norm.layer("transformer.ln_f", width, epsilon)))
    vocabulary = fields.vocabulary(config, rank, "transformer.word_embeddings", width, tied=True)
    # ALiBi sets no limit of its own, so the length of the training sequences stands in.
    return Decoder(vocabulary, tuple(layers), config.count("seq_length", 2048), can_exceed_context=True)


def gpt_neox(config: Config, rank: Rank) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048, rotary_pct=0.25, rotary_emb_base=10_000)
    config = config.with_aliases(rope_theta="rotary_emb_base", partial_rotary_factor="rotary_pct")
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    size, epsilon = fields.head_dim(config, width, "num_attention_heads"), config.number("layer_norm_eps", 1e-5)
    if config.count("head_dim", size) != size:
        # transformers sizes the rotation by it, but not the heads.
        raise config.not_native("head_dim")
    rope, activation = read_rope(config, size, partial=True), fields.activation(config, "hidden_act", "gelu")
    layers: list[Layer] = []
    for index in range(config.count("num_hidden_layers")):
        name, heads = f"gpt_neox.layers.{index}", Heads(count, count, size, size**-0.5, rope)
        first, second = (Norm.layer(f"{name}.{norm}", width, epsilon) for norm in _NORMS)
        attention = _attention(rank, f"{name}.attention", heads, bias=config.flag("attention_bias", True))
        feed_forward = _feed_forward(rank, name, activation, width, config.count("intermediate_size"), bias=True)
        parallel = config.flag("use_parallel_residual", True)
        layers += Residual.each(rank, (first, attention), (second, feed_forward), parallel=parallel)
    layers.append(Normalize(Norm.layer("gpt_neox.final_layer_norm", width, epsilon)))
    vocabulary = fields.vocabulary(config, rank, "gpt_neox.embed_in", width, head="embed_out", tied=False)
    return Decoder(vocabulary, tuple(layers), rope.context_length)


def falcon(config: Config, rank: Rank) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048).with_aliases(hidden_size="n_embed")
    if config.flag("alibi", False):
        # transformers rounds these biases to bfloat16, which the kernels do not.
        raise config.not_native("alibi")
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    size, epsilon = fields.head_dim(config, width, "num_attention_heads"), config.number("layer_norm_epsilon", 1e-5)
    rope, activation = read_rope(config, size), fields.activation(config, "activation", "gelu")
    bias, parallel = config.flag("bias", False), config.flag("parallel_attn", True)
    if config.flag("new_decoder_architecture", False):
        keys, norm_count = (
            fields.kv_head_count(config, "num_kv_heads", count),
            config.count("num_ln_in_parallel_attn", 2),
        )
        if not parallel or norm_count > 2:
            raise config.not_native("num_ln_in_parallel_attn" if parallel else "parallel_attn")
    else:
        keys, norm_count = 1 if config.flag("multi_query", True) else count, 1
        if keys > 1 and config.count("num_kv_heads", count) != count:
            raise config.not_native("num_kv_heads")
    names = _NORMS if not parallel else ("ln_attn", "ln_mlp") if norm_count == 2 else _NORMS[:1]
    layers: list[Layer] = []
    for index in range(config.count("num_hidden_layers")):
        name, heads = f"transformer.h.{index}", Heads(count, keys, size, size**-0.5, rope)
        norms = [Norm.layer(f"{name}.{norm}", width, epsilon) for norm in names]
        attention = _attention(rank, f"{name}.self_attention", heads, bias=bias)
        feed_forward = _feed_forward(
            rank, name, activation, width, config.count("ffn_hidden_size", 4 * width), bias=bias
        )
        layers += Residual.each(rank, (norms[0], attention), (norms[-1], feed_forward), parallel=parallel)
    layers.append(Normalize(Norm.layer("transformer.ln_f", width, epsilon)))
    vocabulary = fields.vocabulary(config, rank, "transformer.word_embeddings", width, tied=True)
    return Decoder(vocabulary, tuple(layers), rope.context_length)


def _attention(rank: Rank, name: str, heads: Heads, *, bias: bool) -> Attention:
    width = heads.num_heads * heads.head_dim
    outputs = width + 2 * heads.num_kv_heads * heads.head_dim
    fused = Linear(f"{name}.query_key_value", outputs, width, bias).runs(heads.head_dim)
    # Stored in groups: the queries that share a key, then that key, then its value.
    stride = len(fused) // heads.num_kv_heads
    queries = [head for index, head in enumerate(fused) if index % stride < stride - 2]
    qkv = queries + fused[stride - 2 :: stride] + fused[stride - 1 :: stride]
    return Attention.split(rank, heads, qkv, Linear(f"{name}.dense", width, width, bias))


def _feed_forward(rank: Rank, block: str, activation: Activation, width: int, inner: int, *, bias: bool) -> FeedForward:
    up = Linear(f"{block}.mlp.dense_h_to_4h", inner, width, bias)
    return FeedForward.plain(rank, activation, up, f"{block}.mlp.dense_4h_to_h")


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two, and for further heads the midpoints of its steps."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)
