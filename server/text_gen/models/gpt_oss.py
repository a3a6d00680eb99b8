"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope, read_rope
from text_gen.layers.sublayers import Sublayer
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import ClampedSwiglu, Linear
from text_gen.models import fields
from text_gen.models.llama import Llama

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
    }
    has_window = True

    def read_rope(self) -> Rope:
        default = {} if self.config.has("rope_parameters") else {"rope_parameters": _YARN}
        return read_rope(replace(self.config, fields=self.config.fields | default), self.head_dim)

    def heads(self, name: str, index: int) -> Heads:
        return replace(super().heads(name, index), sinks=Vector(f"{name}.sinks", (self.num_heads,)))

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, index % 2 == 0)

    def has_bias(self, projection: str) -> bool:
        return self.config.flag("attention_bias", True)

    def feed_forward(self, block: str, index: int) -> Sublayer:
        config = self.config.with_aliases(num_local_experts="num_experts")
        count, inner = config.count("num_local_experts", 128), config.count("intermediate_size")
        activation = ClampedSwiglu(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
        return Experts.split(
            self.rank,
            Linear(f"{block}.mlp.router", count, self.width, bias=True),
            Routing(fields.top_k(config, 4, count), renormalize=True),
            ExpertLayers(f"{block}.mlp.experts", count, self.width, inner, activation, bias=True, interleaved=True),
        )
