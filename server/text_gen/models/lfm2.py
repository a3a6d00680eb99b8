"""LFM2: a hybrid of gated short convolutions and a few attention layers."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.blocks import Layer, Residual
from text_gen.layers.decoder import Vocabulary
from text_gen.layers.ops import Heads
from text_gen.layers.sublayers import ShortConvolution, Sublayer
from text_gen.layers.weights import Activation, Linear, Norm
from text_gen.models import fields
from text_gen.models.llama import Llama


class Lfm2(Llama):
    layer_kinds = ("full_attention", "conv")
    defaults: ClassVar = {"num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6}

    def vocabulary(self) -> Vocabulary:
        config = self.config.with_aliases(tie_word_embeddings="tie_embedding")
        return fields.vocabulary(config, self.rank, "model.embed_tokens", self.width, tied=True)

    def block(self, name: str, index: int) -> list[Layer]:
        mixer = self.attention(f"{name}.self_attn", index) if self.attends(index) else self.convolution(f"{name}.conv")
        return Residual.each(
            self.rank,
            (self.norm(f"{name}.operator_norm"), mixer),
            (self.norm(f"{name}.ffn_norm"), self.feed_forward(name, index)),
        )

    def attends(self, index: int) -> bool:
        if kind := self.layer_type(index):
            return kind != "conv"
        return not self.config.has("full_attn_idxs") or index in self.config.ids("full_attn_idxs")

    def convolution(self, name: str) -> Sublayer:
        width, bias = self.width, self.config.flag("conv_bias", False)
        input_gate, output_gate, values = Linear(f"{name}.in_proj", 3 * width, width, bias).runs(width)
        filters = Linear(f"{name}.conv", width, self.config.count("conv_L_cache", 3), bias, depthwise=True)
        output = Linear(f"{name}.out_proj", width, width, bias)
        return ShortConvolution.split(self.rank, (input_gate, values, output_gate), filters, output)

    def heads(self, name: str, index: int) -> Heads:
        query_norm, key_norm = (self.norm(f"{name}.{part}_layernorm", self.head_dim) for part in "qk")
        return replace(super().heads(name, index), query_norm=query_norm, key_norm=key_norm)

    def attention_output(self, name: str) -> Linear:
        return replace(super().attention_output(name), name=f"{name}.out_proj")

    def feed_forward(self, block: str, index: int) -> Sublayer:
        inner = self.config.with_aliases(intermediate_size="block_ff_dim").count("intermediate_size")
        if self.config.flag("block_auto_adjust_ff_dim", True):
            inner = int(self.config.number("block_ffn_dim_multiplier", 1) * (2 * inner // 3))
            inner += -inner % self.config.count("block_multiple_of", 256)
        return self.gated(f"{block}.feed_forward", inner, ("w1", "w3", "w2"))

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(name, width or self.width, self.config.number("norm_eps", 1e-5))

    def final_norm(self) -> Norm:
        return self.norm("model.embedding_norm")

    def has_bias(self, projection: str) -> bool:
        return False

    def activation(self) -> Activation:
        return "silu"
