"""Gemma 2: norms on both sides of each sublayer, capped scores and logits, and a window on every other layer."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.blocks import Layer, Sandwich, Scale
from text_gen.layers.decoder import Vocabulary
from text_gen.layers.ops import Heads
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

    def layers(self) -> list[Layer]:
        if self.config.flag("use_bidirectional_attention", False):
            raise self.config.invalid("use_bidirectional_attention", "false, in a model that generates text")
        return [Scale(self.width**0.5), *super().layers()]

    def block(self, name: str, index: int) -> list[Layer]:
        first, second, third, fourth = (
            self.norm(f"{name}.{place}_layernorm")
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return [
            Sandwich(first, self.attention(f"{name}.self_attn", index), second),
            Sandwich(third, self.feed_forward(name, index), fourth),
        ]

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
