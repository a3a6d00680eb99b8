"""Nemotron-H and Nemotron 3: each layer is one of Mamba 2, attention without positions, an MLP, or experts."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Layer, Normalize
from text_gen.layers.decoder import Vocabulary
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.rope import Rope
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import FeedForward, Sublayer
from text_gen.layers.weights import Activation, Linear, Norm
from text_gen.models import fields, mamba2
from text_gen.models.llama import Llama
from text_gen.models.routing import grouped_sigmoid

_KINDS = {"M": "linear_attention", "E": "moe", "*": "full_attention", "-": "mlp"}


class NemotronH(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 2,
    }
    layer_kinds = (*_KINDS.values(), *mamba2.LAYER_KINDS)

    def __init__(self, config: Config, rank: Rank) -> None:
        config = config.with_aliases(
            layers_block_type="layer_types",
            n_routed_experts="num_local_experts",
            n_groups="mamba_n_groups",
            conv_kernel="mamba_d_conv",
            time_step_limit="mamba_dt_limit",
            use_conv_bias="mamba_conv_bias",
        )
        self.kinds = _layer_kinds(config)
        super().__init__(replace(config, fields=config.fields | {"num_hidden_layers": len(self.kinds)}), rank)

    def vocabulary(self) -> Vocabulary:
        """transformers never ties this family's head."""
        tokens = self.config.count("vocab_size")
        embedding, head = (Linear(name, tokens, self.width) for name in ("backbone.embeddings", "lm_head"))
        return Vocabulary.split(self.rank, embedding, head)

    def layers(self) -> list[Layer]:
        blocks = [layer for index in range(self.depth) for layer in self.block(f"backbone.layers.{index}", index)]
        return [*blocks, Normalize(self.norm("backbone.norm_f"))]

    def block(self, name: str, index: int) -> list[Layer]:
        return self.residuals((self.norm(f"{name}.norm"), self.mixer(f"{name}.mixer", index)))

    def mixer(self, name: str, index: int) -> Sublayer:
        match self.kinds[index]:
            case "linear_attention":
                return self.mamba().layer(self.rank, name)
            case "full_attention":
                return self.attention(name, index)
            case "moe":
                return self.experts(name)
        return self.mlp(name, self.config.count("intermediate_size"))

    def mamba(self) -> mamba2.Mamba2:
        config, heads = self.config, self.config.count("mamba_num_heads", 128)
        return mamba2.Mamba2(
            self.width,
            heads,
            config.count("mamba_head_dim", 64),
            mamba2.group_count(config, "n_groups", 8, heads),
            config.count("ssm_state_size", 128),
            config.count("conv_kernel", 4),
            fields.activation(config, "mamba_hidden_act", "silu"),
            config.number("layer_norm_epsilon", 1e-5),
            config.flag("use_bias", False),
            config.flag("use_conv_bias", True),
            mamba2.step_limits(config),
        )

    def mlp(self, name: str, inner: int) -> FeedForward:
        up = Linear(f"{name}.up_proj", inner, self.width, self.has_bias("feed_forward"))
        return FeedForward.plain(self.rank, self.activation(), up, f"{name}.down_proj")

    def experts(self, name: str) -> Sublayer:
        config, bias = self.config, self.has_bias("feed_forward")
        count, inner = config.count("n_routed_experts", 8), config.count("moe_intermediate_size", 7688)
        width = config.count("moe_latent_size", self.width)
        into, out = f"{name}.fc1_latent_proj", f"{name}.fc2_latent_proj"
        latent = Linear(into, width, self.width, bias), Linear(out, self.width, width, bias)
        return Experts.split(
            self.rank,
            Linear(f"{name}.gate", count, self.width),
            grouped_sigmoid(config, f"{name}.gate", count),
            ExpertLayers(f"{name}.experts", count, width, inner, self.activation(), ("up_proj", "down_proj")),
            self.mlp(f"{name}.shared_experts", config.count("moe_shared_expert_intermediate_size", 7688)),
            latent=latent if config.has("moe_latent_size") else None,
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(name, width or self.width, self.config.number("layer_norm_epsilon", 1e-5))

    def read_rope(self) -> Rope:
        """It only carries the context length. The `rope_theta` of published configs is not used."""
        return Rope(np.empty(0), self.config.count("max_position_embeddings"))

    def rope_of(self, index: int) -> None:
        return None

    def has_bias(self, projection: str) -> bool:
        return projection == "feed_forward" and super().has_bias(projection)

    def activation(self) -> Activation:
        return fields.activation(self.config, "mlp_hidden_act", "relu2")


def _layer_kinds(config: Config) -> list[str]:
    if not config.has("layers_block_type"):
        if not (pattern := config.text("hybrid_override_pattern", "ME*-")) or set(pattern) - _KINDS.keys():
            raise config.invalid("hybrid_override_pattern", f"made of the letters {' '.join(_KINDS)}")
        return [_KINDS[letter] for letter in pattern]
    kinds = config.fields["layers_block_type"]
    if not isinstance(kinds, list) or not kinds or any(kind not in NemotronH.layer_kinds for kind in kinds):
        raise config.invalid("layers_block_type", f"a list of {', '.join(NemotronH.layer_kinds)}")
    return [mamba2.LAYER_KINDS.get(kind, kind) for kind in map(str, kinds)]
