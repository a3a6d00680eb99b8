"""Granite: Llama with multipliers on the embedding, the attention scores, each sublayer's output and the logits."""

from dataclasses import replace

from text_gen.layers.blocks import Layer, Scale
from text_gen.layers.ops import Heads
from text_gen.layers.sublayers import Scaled, Sublayer
from text_gen.layers.weights import Norm
from text_gen.models.llama import Llama


class Granite(Llama):
    def layers(self) -> list[Layer]:
        if not (divisor := self.config.number("logits_scaling", 1)):
            raise self.config.invalid("logits_scaling", "above 0")
        # The output head is linear, and its inputs are fewer than the logits.
        return [Scale(self.config.number("embedding_multiplier", 1)), *super().layers(), Scale(1 / divisor)]

    def residuals(self, *branches: tuple[Norm, Sublayer]) -> list[Layer]:
        factor = self.config.number("residual_multiplier", 1)
        return super().residuals(*((norm, Scaled(sublayer, factor)) for norm, sublayer in branches))

    def heads(self, name: str, index: int) -> Heads:
        return replace(super().heads(name, index), scale=self.config.number("attention_multiplier", 1))
