"""A rank's torch device, and what the back ends that run torch step by step have in common."""

from dataclasses import dataclass

import torch

from text_gen import host
from text_gen.backends.base import Launched, StepInput
from text_gen.backends.synchronous import Synchronous
from text_gen.backends.torch import gpu
from text_gen.backends.torch.collectives import Collectives
from text_gen.sampling.eager import EagerSampler
from text_gen.sampling.types import Ids

BLOCK_SIZE = 32


@dataclass(frozen=True)
class RankDevice:
    where: torch.device
    collectives: Collectives
    # Of a GPU.
    memory_fraction: float = 1.0

    def choose_dtype(self, stored: str, asked: str | None) -> str:
        if self.where.type == "cpu":
            return asked or "float32"
        return gpu.choose_dtype(torch.cuda.get_device_capability(self.where), stored, asked)


class OnDevice(Synchronous):
    """The part of a `Backend` that does not depend on the model."""

    def __init__(self, device: RankDevice) -> None:
        self.device = device
        self.sampler = EagerSampler()

    def free_bytes(self) -> int:
        if self.device.where.type == "cpu":
            return host.available_memory() // self.device.collectives.rank.count
        self._bind()
        return gpu.free_bytes(self.device.where, self.device.memory_fraction)

    def default_cache_bytes(self) -> int:
        # On a GPU the other half is for activations, which no trial step has measured.
        return self.free_bytes() // (4 if self.device.where.type == "cpu" else 2)

    def launch(self, step: StepInput) -> Launched:
        if self.device.where.type == "cpu":
            return super().launch(step)
        self._bind()
        remedy = "Lower --max-batch-prefill-tokens, --max-total-tokens or --max-batch-total-tokens"
        with gpu.explaining_memory(self.device.where, f"in a step of {len(step.batch.tokens)} tokens", remedy):
            return super().launch(step)

    def broadcast(self, tokens: Ids) -> None:
        self.device.collectives.broadcast(tokens)

    def _bind(self) -> None:
        """Every thread starts on GPU 0, where a model's own kernels would then be launched."""
        torch.cuda.set_device(self.device.where)
