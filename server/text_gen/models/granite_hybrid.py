"""Granite 4: Mamba 2 or attention, and then a shared MLP, perhaps beside experts."""

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Layer
from text_gen.layers.rope import Rope
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import FeedForward, Sublayer
from text_gen.layers.weights import Linear
from text_gen.models import mamba2
from text_gen.models.granite import Granite
from text_gen.models.granite_moe import granite_experts


class GraniteHybrid(Granite):
    layer_kinds = (*mamba2.LAYER_KINDS, *mamba2.LAYER_KINDS.values())

    def __init__(self, config: Config, rank: Rank) -> None:
        super().__init__(config.with_aliases(layer_types="layers_block_type"), rank)

    def block(self, name: str, index: int) -> list[Layer]:
        is_mamba = self.layer_type(index) in (None, "mamba", "linear_attention")
        mixer = (
            self.mamba().layer(self.rank, f"{name}.mamba") if is_mamba else self.attention(f"{name}.self_attn", index)
        )
        return self.residuals(
            (self.norm(f"{name}.input_layernorm"), mixer),
            (self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        )

    def mamba(self) -> mamba2.Mamba2:
        config, inner = self.config, self.config.count("mamba_expand", 2) * self.width
        if inner % (heads := config.count("mamba_n_heads", 128)):
            raise config.invalid("mamba_n_heads", f"a divisor of `mamba_expand` times the hidden size, {inner}")
        if config.has("mamba_d_head") and config.fields["mamba_d_head"] not in ("auto", inner // heads):
            raise config.invalid("mamba_d_head", f'"auto" or {inner // heads}, to go with the other sizes')
        return mamba2.Mamba2(
            self.width,
            heads,
            inner // heads,
            mamba2.group_count(config, "mamba_n_groups", 1, heads),
            config.count("mamba_d_state", 256),
            config.count("mamba_d_conv", 4),
            self.activation(),
            config.number("rms_norm_eps", 1e-6),
            config.flag("mamba_proj_bias", False),
            config.flag("mamba_conv_bias", True),
            mamba2.step_limits(config),
        )

    def feed_forward(self, block: str, index: int) -> Sublayer:
        name, inner = f"{block}.shared_mlp", self.config.count("shared_intermediate_size", 1024)
        up = Linear(f"{name}.input_linear", 2 * inner, self.width).runs(inner)
        shared = FeedForward.split(self.rank, self.activation(), up, Linear(f"{name}.output_linear", self.width, inner))
        return granite_experts(self, block, shared) if self.config.count("num_local_experts", 8, least=0) else shared

    def rope_of(self, index: int) -> Rope | None:
        return self.rope if self.config.text("position_embedding_type", "nope") == "rope" else None
