"""OLMo 2, which norms each sublayer's output and not its input, and OLMo 3, which adds sliding windows."""

from functools import cached_property
from typing import ClassVar

from text_gen.layers.blocks import Layer, Sandwich
from text_gen.layers.rope import Rope, read_layer_rope
from text_gen.layers.weights import Norm
from text_gen.models.llama import Llama


class Olmo2(Llama):
    defaults: ClassVar = Llama.defaults | {"rms_norm_eps": 1e-5}

    def block(self, name: str, index: int) -> list[Layer]:
        return [
            Sandwich(None, self.attention(f"{name}.self_attn", index), self.norm(f"{name}.post_attention_layernorm")),
            Sandwich(None, self.feed_forward(name, index), self.norm(f"{name}.post_feedforward_layernorm")),
        ]

    def projection_norms(self, name: str) -> tuple[Norm, Norm]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return self.norm(f"{name}.q_norm", queries), self.norm(f"{name}.k_norm", keys)

    def has_bias(self, projection: str) -> bool:
        return projection != "feed_forward" and super().has_bias(projection)


class Olmo3(Olmo2):
    has_window = True
    defaults: ClassVar = Olmo2.defaults | {"sliding_window": 4096}

    def read_rope(self) -> Rope:
        return read_layer_rope(self.config, "full_attention", self.head_dim, self.config.number("rope_theta", 5e5))

    @cached_property
    def local_rope(self) -> Rope:
        # transformers gives `rope_theta` only to the full layers.
        return read_layer_rope(self.config, "sliding_attention", self.head_dim, 5e5)

    def slides(self, index: int) -> bool:
        return kind == "sliding_attention" if (kind := self.layer_type(index)) else (index + 1) % 4 != 0

    def rope_of(self, index: int) -> Rope:
        return self.local_rope if self.slides(index) else self.rope

    def window(self, index: int) -> int | None:
        return self.uniform_window() if self.slides(index) else None
