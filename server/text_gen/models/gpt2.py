"""GPT-2."""

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import AddPositions, Layer, Normalize, Residual
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention, FeedForward
from text_gen.layers.weights import Linear, Matrix, Norm
from text_gen.models import fields


def describe(config: Config, rank: Rank) -> Decoder:
    config = config.with_aliases(
        n_embd="hidden_size",
        n_head="num_attention_heads",
        n_layer="num_hidden_layers",
        n_positions="max_position_embeddings",
    )
    if config.flag("add_cross_attention", False):
        raise config.not_native("add_cross_attention")
    width, count, context = config.count("n_embd"), config.count("n_head"), config.count("n_positions", 1024)
    size, activation = (
        fields.head_dim(config, width, "n_head"),
        fields.activation(config, "activation_function", "gelu_new"),
    )

    def norm(name: str) -> Norm:
        return Norm.layer(name, width, config.number("layer_norm_epsilon", 1e-5))

    def linear(name: str, outputs: int) -> Linear:
        return Linear(name, outputs, width, bias=True, transposed=True)

    layers: list[Layer] = [AddPositions(Matrix((Linear("transformer.wpe", context, width).whole(),)))]
    for index in range(config.count("n_layer")):
        name = f"transformer.h.{index}"
        scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        scale /= index + 1 if config.flag("scale_attn_by_inverse_layer_idx", False) else 1
        qkv, output = linear(f"{name}.attn.c_attn", 3 * width).runs(size), linear(f"{name}.attn.c_proj", width)
        up = linear(f"{name}.mlp.c_fc", config.count("n_inner", 4 * width))
        layers += Residual.each(
            rank,
            (norm(f"{name}.ln_1"), Attention.split(rank, Heads(count, count, size, scale), qkv, output)),
            (norm(f"{name}.ln_2"), FeedForward.plain(rank, activation, up, f"{name}.mlp.c_proj")),
        )
    vocabulary = fields.vocabulary(config, rank, "transformer.wte", width, tied=True)
    return Decoder(vocabulary, (*layers, Normalize(norm("transformer.ln_f"))), context)
