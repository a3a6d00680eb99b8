"""A rank's torch device, and what all back ends on torch have in common."""

from dataclasses import dataclass

import torch

from text_gen import host
from text_gen.backends.eager.collectives import Collectives
from text_gen.errors import Failure
from text_gen.layers.split import Rank
from text_gen.sampling.eager import EagerSampler
from text_gen.sampling.types import Ids

BLOCK_SIZE = 32


@dataclass(frozen=True)
class Device:
    where: torch.device
    collectives: Collectives

    def default_dtype(self, stored: str) -> str:
        if self.where.type == "cpu":
            return "float32"
        # Older cards only emulate bfloat16.
        has_bfloat16 = torch.cuda.get_device_capability(self.where) >= (8, 0)
        return "bfloat16" if stored == "bfloat16" and has_bfloat16 else "float16"


def claim_gpu(rank: Rank) -> torch.device:
    if not torch.cuda.is_available():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        why = f"torch {torch.__version__}, built {build}, finds no GPU that it can use"
        raise Failure("Cannot run on a GPU", why, "Check the driver with nvidia-smi, or pass --device cpu")
    if (count := torch.cuda.device_count()) < rank.count:
        why = f"each shard needs a GPU of its own, and there are {count}"
        raise Failure(f"Cannot run {rank.count} shards", why, f"Pass --num-shard {count}")
    torch.cuda.set_device(rank.index)
    return torch.device("cuda", rank.index)


class OnDevice:
    """The part of a `Backend` that does not depend on the model."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.sampler = EagerSampler()

    def free_bytes(self) -> int:
        if self.device.where.type == "cpu":
            return host.available_memory() // self.device.collectives.rank.count
        return torch.cuda.mem_get_info(self.device.where)[0]

    def default_cache_bytes(self) -> int:
        # On a GPU the other half is for activations: attention here holds a whole matrix of scores.
        return self.free_bytes() // (4 if self.device.where.type == "cpu" else 2)

    def broadcast(self, tokens: Ids) -> None:
        self.device.collectives.broadcast(tokens)
