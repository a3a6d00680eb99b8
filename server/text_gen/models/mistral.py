"""Mistral, which adds a sliding window to Llama; Mixtral, which adds experts; and Ministral 3, for long contexts."""

from dataclasses import replace
from typing import ClassVar

from text_gen.checkpoint.config import Config
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.ops import Heads, QueryScaling
from text_gen.layers.rope import rope_section
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Sublayer
from text_gen.layers.weights import Linear
from text_gen.models import fields
from text_gen.models.llama import Llama


class Mistral(Llama):
    has_window = True
    defaults: ClassVar = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}

    def window(self, index: int) -> int | None:
        return self.sliding_window(index)

    def has_bias(self, projection: str) -> bool:
        return False


class Mixtral(Mistral):
    defaults: ClassVar = Mistral.defaults | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def window(self, index: int) -> int | None:
        return self.uniform_window()

    def feed_forward(self, block: str, index: int) -> Sublayer:
        count = self.config.with_aliases(num_local_experts="num_experts").count("num_local_experts", 8)
        return mixtral_experts(self, block, count, Routing(fields.top_k(self.config, 2, count), renormalize=True))


def mixtral_experts(family: Llama, block: str, count: int, routing: Routing) -> Experts:
    name, inner = f"{block}.block_sparse_moe", family.config.count("intermediate_size")
    # transformers has the other name in memory, and may save it.
    aliases, parts = ((f"{block}.mlp.", f"{name}."),), ("w1", "w3", "w2")
    experts = ExpertLayers(f"{name}.experts", count, family.width, inner, family.activation(), parts, aliases=aliases)
    return Experts.split(family.rank, Linear(f"{name}.gate", count, family.width), routing, experts)


class Ministral3(Mistral):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
    }

    def __init__(self, config: Config, rank: Rank) -> None:
        yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384}
        yarn |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
        super().__init__(config.with_fallbacks(rope_parameters=yarn), rank)

    def window(self, index: int) -> int | None:
        return self.uniform_window()

    def heads(self, name: str, index: int) -> Heads:
        rope, trained = rope_section(self.config), "original_max_position_embeddings"
        period = self.config.count(trained, rope.count(trained, self.config.count("max_position_embeddings")))
        scaling = QueryScaling(rope.number("llama_4_scaling_beta"), period)
        return replace(super().heads(name, index), query_scaling=scaling)
