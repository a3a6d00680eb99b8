"""The launcher's flags that both the check and the shards read."""

from dataclasses import dataclass
from typing import Literal

from text_gen.errors import Failure

Attention = Literal["auto", "flash", "triton", "sdpa"]
Quantize = Literal["int8", "int4"]


@dataclass(frozen=True)
class GpuOptions:
    attention: Attention = "auto"
    memory_fraction: float = 1.0
    """The share of each GPU's memory that its shard may use: above 0, and at most 1."""
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    """The batch sizes to capture as CUDA graphs, in rising order. Empty turns capture off."""


def cannot_quantize(quantize: Quantize) -> Failure:
    why = "it runs through transformers, and only native families are quantized"
    remedy = "Leave --quantize out, or choose a native family from docs/models.md"
    return Failure(f"--quantize {quantize} cannot be used with this model", why, remedy)
