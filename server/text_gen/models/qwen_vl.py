"""The text models of Qwen2-VL to Qwen3-VL, which are Qwen2 and Qwen3 with other defaults.

Their M-RoPE turns some pairs by a token's row or column in an image. For text, both equal its position.
"""

from dataclasses import replace
from typing import ClassVar

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import AddImageFeatures, Layer
from text_gen.layers.rope import Rope, read_rope, with_axes
from text_gen.layers.split import Rank
from text_gen.models.llama import Llama
from text_gen.models.qwen import Qwen2, Qwen3, Qwen3Moe

_DEFAULTS: dict[str, object] = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


class Qwen2Vl(Qwen2):
    defaults: ClassVar = Qwen2.defaults | {
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def read_rope(self) -> Rope:
        rope = read_rope(self.config, self.head_dim, mrope=True)
        return with_axes(rope, self.config, (16, 24, 24), interleaved=False)


class _DeepStack(Llama):
    """What Qwen3-VL adds to Qwen3, with experts or without."""

    has_window = False

    def read_rope(self) -> Rope:
        return with_axes(super().read_rope(), self.config, (24, 20, 20), interleaved=True)

    def block(self, name: str, index: int) -> list[Layer]:
        return [*super().block(name, index), AddImageFeatures(index + 1)]

    def window(self, index: int) -> int | None:
        return None


class Qwen3Vl(_DeepStack, Qwen3):
    defaults: ClassVar = _DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}


class Qwen3VlMoe(_DeepStack, Qwen3Moe):
    defaults: ClassVar = _DEFAULTS | {
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: Config, rank: Rank) -> None:
        # Its router renormalizes whatever the config says.
        super().__init__(replace(config, fields=config.fields | {"norm_topk_prob": True}), rank)
