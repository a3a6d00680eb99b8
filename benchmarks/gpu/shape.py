"""The model that is timed, and the least work that serving it takes."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    width: int
    inner: int
    heads: int
    layers: int
    vocabulary: int
    context: int

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads // 4,
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "rope_theta": 500000,
        }

    def flops(self, tokens: int, after: int = 0) -> float:
        """For a sequence's `tokens`, when the `after` before them are cached."""
        return 2 * tokens * self._layer_weights + 4 * self.layers * self.width * tokens * (after + tokens / 2)

    def step_bytes(self, cached_tokens: float) -> float:
        """The weights but for the embedding, and the keys and values of all rows, in 16 bits."""
        return 2 * (self._layer_weights + self.vocabulary * self.width) + cached_tokens * self.layers * self.width

    @property
    def _layer_weights(self) -> int:
        return self.layers * self.width * (5 * self.width // 2 + 3 * self.inner)


LLAMA_3_8B = Shape(4096, 14336, 32, 32, 128256, 131072)
TINY = Shape(32, 48, 4, 1, 101, 2048)
