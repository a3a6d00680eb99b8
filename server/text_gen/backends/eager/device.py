"""A rank's torch device, and its link to the other ranks."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from text_gen.errors import Failure
from text_gen.layers.split import Rank

# Ranks meet before they load, and afterwards wait for each other only inside a step.
_COLLECTIVE_TIMEOUT = timedelta(minutes=5)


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


def default_dtype(device: torch.device, stored: str) -> str:
    if device.type == "cpu":
        return "float32"
    # Older cards only emulate bfloat16.
    return "bfloat16" if stored == "bfloat16" and torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def join_group(device: torch.device, rank: Rank, meeting_file: Path) -> None:
    """The ranks meet in a file and talk over loopback, so no port is fixed or open to other hosts."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{meeting_file}",
        rank=rank.index,
        world_size=rank.count,
        timeout=_COLLECTIVE_TIMEOUT,
    )
