"""Gemma 2 and 3, which have norms on both sides of each sublayer, and a sliding window in most layers."""

import math
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from text_gen.layers.blocks import Layer, Sandwich
from text_gen.layers.decoder import Vocabulary
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope, read_layer_rope
from text_gen.layers.weights import Activation, Linear, Norm
from text_gen.models import fields
from text_gen.models.llama import Llama


class Gemma2(Llama):
    has_window = True
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }

    def vocabulary(self) -> Vocabulary:
        tokens, softcap = self.config.count("vocab_size"), self.config.number("final_logit_softcapping", 0) or None
        head = None if self.config.flag("tie_word_embeddings", True) else Linear("lm_head", tokens, self.width)
        return Vocabulary.split(self.rank, Linear("model.embed_tokens", tokens, self.width), head, softcap)

    def embedding_scale(self) -> float:
        return math.sqrt(self.width)

    def layers(self) -> list[Layer]:
        if self.config.flag("use_bidirectional_attention", False):
            raise self.config.invalid("use_bidirectional_attention", "false, in a model that generates text")
        return super().layers()

    def block(self, name: str, index: int) -> list[Layer]:
        return [*self.sandwiches(name, index)]

    def sandwiches(self, name: str, index: int) -> tuple[Sandwich, Sandwich]:
        first, second, third, fourth = (
            self.norm(f"{name}.{place}_layernorm")
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return (
            Sandwich(first, self.attention(f"{name}.self_attn", index), second),
            Sandwich(third, self.feed_forward(name, index), fourth),
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        return replace(super().norm(name, width), offset=1.0)

    def heads(self, name: str, index: int) -> Heads:
        scale = self.config.count("query_pre_attn_scalar", 256) ** -0.5
        softcap = self.config.number("attn_logit_softcapping", 0) or None
        return replace(super().heads(name, index), scale=scale, softcap=softcap)

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, index % 2 == 0)

    def has_bias(self, projection: str) -> bool:
        return projection != "feed_forward" and super().has_bias(projection)

    def activation(self) -> Activation:
        return fields.activation(self.config, "hidden_activation", "gelu_pytorch_tanh")


class Gemma3(Gemma2):
    """Norms on queries and keys in place of capped scores, and a rotary embedding of its own for the windows."""

    # The published configs leave out even the sizes.
    defaults: ClassVar = {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }

    def read_rope(self) -> Rope:
        return read_layer_rope(self.config, "full_attention", self.head_dim, self.config.number("rope_theta", 1e6))

    @cached_property
    def local_rope(self) -> Rope:
        theta = self.config.number("rope_local_base_freq", 1e4)
        return read_layer_rope(self.config, "sliding_attention", self.head_dim, theta)

    def slides(self, index: int) -> bool:
        if kind := self.layer_type(index):
            return kind == "sliding_attention"
        return (index + 1) % self.config.count("sliding_window_pattern", 6) != 0

    def rope_of(self, index: int) -> Rope:
        return self.local_rope if self.slides(index) else self.rope

    def window(self, index: int) -> int | None:
        return self.uniform_window() if self.slides(index) else None

    def heads(self, name: str, index: int) -> Heads:
        query_norm, key_norm = (self.norm(f"{name}.{part}_norm", self.head_dim) for part in "qk")
        # transformers reads `attn_logit_softcapping`, and does not apply it.
        heads = replace(super().heads(name, index), softcap=None)
        return replace(heads, query_norm=query_norm, key_norm=key_norm, bidirectional_images=True)
