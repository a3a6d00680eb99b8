"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.ops import Heads
from text_gen.layers.sublayers import Sublayer
from text_gen.layers.weights import Linear
from text_gen.models import fields
from text_gen.models.llama import Llama


class Qwen2(Llama):
    has_window = True
    defaults: ClassVar = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}

    def window(self, index: int) -> int | None:
        if not self.config.flag("use_sliding_window", False):
            return None
        return self.sliding_window(index, index >= self.config.count("max_window_layers", 28, least=0))

    def has_bias(self, projection: str) -> bool:
        return projection == "qkv"


class Qwen3(Qwen2):
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def heads(self, name: str, index: int) -> Heads:
        query_norm, key_norm = (self.norm(f"{name}.{part}_norm", self.head_dim) for part in "qk")
        return replace(super().heads(name, index), query_norm=query_norm, key_norm=key_norm)

    def has_bias(self, projection: str) -> bool:
        return projection != "feed_forward" and self.config.flag("attention_bias", False)


class Qwen3Moe(Qwen3):
    defaults: ClassVar = Qwen2.defaults | {"num_key_value_heads": 4}

    def window(self, index: int) -> int | None:
        return self.uniform_window() if self.config.flag("use_sliding_window", False) else None

    def feed_forward(self, block: str, index: int) -> Sublayer:
        config = self.config.with_aliases(num_experts="num_local_experts")
        count = config.count("num_experts", 128, least=0)
        if not count or index in config.ids("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step", 1):
            return super().feed_forward(block, index)
        inner = config.count("moe_intermediate_size", 768)
        return Experts.split(
            self.rank,
            Linear(f"{block}.mlp.gate", count, self.width),
            Routing(fields.top_k(config, 8, count), renormalize=config.flag("norm_topk_prob", False)),
            ExpertLayers(f"{block}.mlp.experts", count, self.width, inner, self.activation()),
        )
