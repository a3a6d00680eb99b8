"""Mistral, which adds a sliding window to Llama, and Mixtral, which adds experts to that."""

from typing import ClassVar

from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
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
        name, inner = f"{block}.block_sparse_moe", self.config.count("intermediate_size")
        count = self.config.with_aliases(num_local_experts="num_experts").count("num_local_experts", 8)
        experts = ExpertLayers(f"{name}.experts", count, self.width, inner, self.activation(), ("w1", "w3", "w2"))
        routing = Routing(fields.top_k(self.config, 2, count), renormalize=True)
        return Experts.split(self.rank, Linear(f"{name}.gate", count, self.width), routing, experts)
