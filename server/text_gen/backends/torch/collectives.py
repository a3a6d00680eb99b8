"""How ranks exchange torch tensors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from text_gen.backends.torch.gpu import explaining_memory, is_out_of_memory
from text_gen.errors import Failure
from text_gen.layers.split import Rank

if TYPE_CHECKING:
    from text_gen import _native

# The launcher's timeouts decide when a rank is stuck, and it ends them all. torch's own must never come first.
_PATIENCE = timedelta(days=7)


class Collectives:
    """Those of a rank that is alone."""

    rank = Rank()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """May overwrite `x`."""
        return x

    def all_gather(self, x: torch.Tensor, widths: tuple[int, ...]) -> torch.Tensor:
        """Joins the ranks' rows side by side."""
        return x

    def broadcast(self, tokens: torch.Tensor) -> None:
        """Overwrites `tokens` with those of rank 0, with no wait on a GPU's host."""

    def least(self, value: int) -> int:
        """The minimum over all ranks."""
        return value


class SharedMemory(Collectives):
    """Between processes on one host's CPUs."""

    def __init__(self, rank: Rank, group: "_native.Group") -> None:
        self.rank, self._group = rank, group

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        total = torch.empty(x.shape, dtype=torch.float32)
        self._group.all_reduce(x.float().contiguous().numpy(), total.numpy())
        return total.to(x.dtype)

    def all_gather(self, x: torch.Tensor, widths: tuple[int, ...]) -> torch.Tensor:
        # As a sum, in which each rank brings zeros for the columns of the others.
        return self.all_reduce(functional.pad(x, (sum(widths[: self.rank.index]), sum(widths[self.rank.index + 1 :]))))

    def broadcast(self, tokens: torch.Tensor) -> None:
        self._group.broadcast(tokens.numpy().view(np.uint32))

    def least(self, value: int) -> int:
        # In two halves, each of which a float32 holds exactly.
        high, low = self.all_gather(torch.tensor(divmod(value, 1 << 24))[:, None], (1,) * self.rank.count)
        return int((high << 24 | low).min())


class Distributed(Collectives):
    """Through torch.distributed. The ranks meet in a file and talk over loopback, so no port is fixed or open.

    The group is never destroyed: that may wait for a rank that has died, and the launcher kills a shard to end it.
    """

    def __init__(self, rank: Rank, device: torch.device, rendezvous_file: Path, timeout: timedelta = _PATIENCE) -> None:
        self.rank, self._device = rank, device
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # NCCL's status service would listen on port 28028.
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        on_gpu = device.type == "cuda"
        with explaining_memory(device, "for the links between the shards", "Free the GPU"), _explaining_links():
            store = dist.FileStore(str(rendezvous_file), rank.count)  # type: ignore[attr-defined]
            # torch passes the timeout on only to a store that it makes itself. This one would keep its 5 minutes.
            store.set_timeout(timeout)
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=rank.index,
                world_size=rank.count,
                timeout=timeout,
                device_id=device if on_gpu else None,
            )
            # NCCL makes a link when a size first needs it. So its faults show, and its memory is taken, before loading.
            for size in (1, 1 << 22):
                self.all_reduce(torch.zeros(size, device=device)).sum().item()

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        with _explaining_links():
            dist.all_reduce(x)
        return x

    def all_gather(self, x: torch.Tensor, widths: tuple[int, ...]) -> torch.Tensor:
        parts = x.new_empty(len(widths), len(x), max(widths)).unbind()
        with _explaining_links():
            dist.all_gather(list(parts), functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, tokens: torch.Tensor) -> None:
        with _explaining_links():
            dist.broadcast(tokens, src=0)

    def least(self, value: int) -> int:
        values = torch.tensor([value], device=self._device)
        with _explaining_links():
            dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)


@contextmanager
def _explaining_links() -> Iterator[None]:
    try:
        yield
    # Not `DistError`: gloo, and the NCCL back end of newer releases, raise a plain `RuntimeError`.
    except RuntimeError as error:
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        remedy = (
            "If another shard has ended, see its log. Else give a container's /dev/shm 1 GiB (docker run --shm-size "
            "1g), or set NCCL_SHM_DISABLE=1. NCCL_DEBUG=WARN makes NCCL say more"
        )
        raise Failure("The shards cannot reach each other", " ".join(str(error).split())[:600], remedy) from error
