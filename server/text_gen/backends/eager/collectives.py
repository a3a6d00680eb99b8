"""How ranks exchange torch tensors."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
import torch.distributed as dist

from text_gen.layers.split import Rank
from text_gen.sampling.types import Ids

if TYPE_CHECKING:
    from text_gen import _native


class Collectives(Protocol):
    @property
    def rank(self) -> Rank: ...

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """May overwrite `x`."""

    def broadcast(self, tokens: Ids) -> None:
        """Overwrites `tokens` with those of rank 0."""


class Alone:
    rank = Rank()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def broadcast(self, tokens: Ids) -> None:
        pass


@dataclass(frozen=True)
class SharedMemory:
    """Between processes on one host's CPUs."""

    rank: Rank
    group: "_native.Group"

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        total = torch.empty(x.shape, dtype=torch.float32)
        self.group.all_reduce(x.float().contiguous().numpy(), total.numpy())
        return total.to(x.dtype)

    def broadcast(self, tokens: Ids) -> None:
        self.group.broadcast(tokens)


class Distributed:
    """Through torch.distributed. The ranks meet in a file and talk over loopback, so no port is fixed or open."""

    # The first collective waits for the slowest rank to load its weights.
    _TIMEOUT = timedelta(minutes=30)

    def __init__(self, rank: Rank, device: torch.device, meeting_file: Path) -> None:
        self.rank, self._device = rank, device
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=f"file://{meeting_file}",
            rank=rank.index,
            world_size=rank.count,
            timeout=self._TIMEOUT,
        )

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        dist.all_reduce(x)
        return x

    def broadcast(self, tokens: Ids) -> None:
        shared = torch.from_numpy(tokens.astype(np.int32)).to(self._device)
        dist.broadcast(shared, src=0)
        tokens[:] = shared.tolist()
