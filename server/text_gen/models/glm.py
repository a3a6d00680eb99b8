"""GLM-4.5 to 4.7: grouped-query attention that rotates half of each head, and DeepSeek-V3's experts."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope, read_rope
from text_gen.layers.sublayers import Sublayer
from text_gen.models.llama import Llama
from text_gen.models.routing import deepseek_experts


class Glm4Moe(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "moe_intermediate_size": 1408,
    }

    def read_rope(self) -> Rope:
        return read_rope(self.config, self.head_dim, partial=True)

    def heads(self, name: str, index: int) -> Heads:
        if not self.config.flag("use_qk_norm", False):
            return super().heads(name, index)
        query_norm, key_norm = (self.norm(f"{name}.{part}_norm", self.head_dim) for part in "qk")
        return replace(super().heads(name, index), query_norm=query_norm, key_norm=key_norm)

    def has_bias(self, projection: str) -> bool:
        return projection == "qkv" and self.config.flag("attention_bias", False)

    def feed_forward(self, block: str, index: int) -> Sublayer:
        if index < self.config.count("first_k_dense_replace", 1, least=0):
            return super().feed_forward(block, index)
        return deepseek_experts(self, f"{block}.mlp")
