"""The launcher's flags for GPUs, which both the check and the shards read."""

from dataclasses import dataclass
from typing import Literal

Attention = Literal["auto", "flash", "triton", "sdpa"]


@dataclass(frozen=True)
class GpuOptions:
    attention: Attention = "auto"
    memory_fraction: float = 1.0
    """The share of each GPU's memory that its shard may use: above 0, and at most 1."""
    graph_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    """The batch sizes to capture as CUDA graphs, in rising order. Empty turns capture off."""
