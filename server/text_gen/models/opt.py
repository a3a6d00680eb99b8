"""OPT, and Galactica with it."""

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import AddPositions, Layer, Normalize, Project, Residual
from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention, FeedForward, Sublayer
from text_gen.layers.weights import Linear, Matrix, Norm
from text_gen.models import fields

# The table of positions starts with two rows that are never used.
_FIRST_POSITION = 2


def describe(config: Config, rank: Rank) -> Decoder:
    if not config.flag("layer_norm_elementwise_affine", True):
        raise config.not_native("layer_norm_elementwise_affine")
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    size, context = (
        fields.head_dim(config, width, "num_attention_heads"),
        config.count("max_position_embeddings", 2048),
    )
    bias, norm_first = config.flag("enable_bias", True), config.flag("do_layer_norm_before", True)
    activation = fields.activation(config, "activation_function", "relu")

    def residual(norm_name: str, sublayer: Sublayer) -> list[Layer]:
        norm = Norm.layer(norm_name, width, 1e-5)
        return (
            Residual.each(rank, (norm, sublayer))
            if norm_first
            else [Residual(rank, ((None, sublayer),)), Normalize(norm)]
        )

    positions = Linear("model.decoder.embed_positions", _FIRST_POSITION + context, width).whole()
    layers: list[Layer] = [
        AddPositions(Matrix((positions.take_outputs(range(_FIRST_POSITION, _FIRST_POSITION + context)),)))
    ]
    for index in range(config.count("num_hidden_layers")):
        name = f"model.decoder.layers.{index}"
        *qkv, output = (Linear(f"{name}.self_attn.{part}_proj", width, width, bias) for part in ("q", "k", "v", "out"))
        heads = [head for linear in qkv for head in linear.runs(size)]
        attention = Attention.split(rank, Heads(count, count, size, size**-0.5), heads, output)
        up = Linear(f"{name}.fc1", config.count("ffn_dim"), width, bias)
        layers += residual(f"{name}.self_attn_layer_norm", attention)
        layers += residual(f"{name}.final_layer_norm", FeedForward.plain(rank, activation, up, f"{name}.fc2"))
    if norm_first and not config.flag("_remove_final_layer_norm", False):
        layers.append(Normalize(Norm.layer("model.decoder.final_layer_norm", width, 1e-5)))
    if (narrow := config.count("word_embed_proj_dim", width)) != width:
        layers.insert(0, Project(Matrix((Linear("model.decoder.project_in", width, narrow).whole(),))))
        layers.append(Project(Matrix((Linear("model.decoder.project_out", narrow, width).whole(),))))
    return Decoder(
        fields.vocabulary(config, rank, "model.decoder.embed_tokens", narrow, tied=True), tuple(layers), context
    )
