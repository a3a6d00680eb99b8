"""SmolLM3: Llama with no rotary embedding in every fourth layer."""

from typing import ClassVar

from text_gen.layers.rope import Rope
from text_gen.models.llama import Llama


class SmolLm3(Llama):
    has_window = True
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def rope_of(self, index: int) -> Rope | None:
        if not self.config.has("no_rope_layers"):
            return self.rope if (index + 1) % self.config.count("no_rope_layer_interval", 4) else None
        # Despite the name, 1 means that the layer rotates.
        if len(rotates := self.config.ids("no_rope_layers")) < self.depth:
            raise self.config.invalid("no_rope_layers", f"a list with an entry for each of the {self.depth} layers")
        return self.rope if rotates[index] else None

    def window(self, index: int) -> int | None:
        return self.sliding_window(index, self.config.flag("use_sliding_window", False) and not self.rope_of(index))
