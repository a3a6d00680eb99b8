"""Phi-1 and Phi-2, whose sublayers run side by side, and Phi-3, which is Llama with fused projections."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.blocks import Layer, Residual
from text_gen.layers.decoder import Vocabulary
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope, read_rope
from text_gen.layers.sublayers import FeedForward, Sublayer
from text_gen.layers.weights import Linear, Norm, Piece
from text_gen.models.llama import Llama


class Phi(Llama):
    defaults: ClassVar = Llama.defaults | {"partial_rotary_factor": 0.5, "hidden_act": "gelu_new"}

    def vocabulary(self) -> Vocabulary:
        if self.config.flag("tie_word_embeddings", False):
            raise self.config.not_native("tie_word_embeddings")
        tokens = self.config.count("vocab_size")
        head = Linear("lm_head", tokens, self.width, bias=True)
        return Vocabulary.split(self.rank, Linear("model.embed_tokens", tokens, self.width), head)

    def block(self, name: str, index: int) -> list[Layer]:
        norm = self.norm(f"{name}.input_layernorm")
        branches = (norm, self.attention(f"{name}.self_attn", index)), (norm, self.feed_forward(name, index))
        return [Residual(self.rank, branches)]

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm.layer(name, width or self.width, self.config.number("layer_norm_eps", 1e-5))

    def final_norm(self) -> Norm:
        return self.norm("model.final_layernorm")

    def read_rope(self) -> Rope:
        return read_rope(self.config, self.head_dim, partial=True)

    def heads(self, name: str, index: int) -> Heads:
        heads = super().heads(name, index)
        if not self.config.flag("qk_layernorm", False):
            return heads
        query_norm, key_norm = (self.norm(f"{name}.{part}_layernorm", self.head_dim) for part in "qk")
        return replace(heads, query_norm=query_norm, key_norm=key_norm)

    def has_bias(self, projection: str) -> bool:
        return True

    def attention_output(self, name: str) -> Linear:
        return replace(super().attention_output(name), name=f"{name}.dense")

    def feed_forward(self, block: str, index: int) -> Sublayer:
        up = Linear(f"{block}.mlp.fc1", self.config.count("intermediate_size"), self.width, bias=True)
        return FeedForward.plain(self.rank, self.activation(), up, f"{block}.mlp.fc2")


class Phi3(Llama):
    has_window = True
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def read_rope(self) -> Rope:
        return read_rope(self.config, self.head_dim, partial=True, longrope=("longrope", "su", "yarn"))

    def window(self, index: int) -> int | None:
        return self.uniform_window()

    def has_bias(self, projection: str) -> bool:
        return False

    def qkv(self, name: str) -> list[Piece]:
        outputs = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        return Linear(f"{name}.qkv_proj", outputs, self.width).runs(self.head_dim)

    def feed_forward(self, block: str, index: int) -> Sublayer:
        inner = self.config.count("intermediate_size")
        up = Linear(f"{block}.mlp.gate_up_proj", 2 * inner, self.width).runs(inner)
        return FeedForward.split(self.rank, self.activation(), up, Linear(f"{block}.mlp.down_proj", self.width, inner))
