"""Taking a GPU, and saying why its memory ran out."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from text_gen import gpus
from text_gen.errors import Failure
from text_gen.layers.split import Rank
from text_gen.units import size


def claim(rank: Rank) -> torch.device:
    """Never settles for the CPU."""
    where = torch.device("cuda", rank.index)
    # torch gives the driver's reason as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        raise gpus.unusable(_first_line(caught[0].message) if caught else "torch finds none that it can use")
    if count < rank.count:
        why = f"each shard needs a GPU of its own, and {count} can be seen"
        raise Failure(f"Cannot run {rank.count} shards on GPUs", why, f"Pass --num-shard {count}")
    try:
        torch.cuda.set_device(where)
        # A GPU may be taken, or too old or too new for this build's kernels.
        torch.ones(8, device=where).sum().item()
    except RuntimeError as error:
        raise gpus.unusable(f"a first sum on GPU {rank.index} ended in `{_first_line(error)}`") from error
    # Some images turn TF32 on, which would leave float32 with 10 bits.
    torch.set_float32_matmul_precision("highest")
    return where


def is_out_of_memory(error: RuntimeError) -> bool:
    # What CUDA, cuBLAS and NCCL allocate themselves fails with no type of its own.
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in text or "ALLOC_FAILED" in text


@contextmanager
def explaining_memory(where: torch.device, doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        asked = str(error).partition("Tried to allocate ")[2].partition(". ")[0]
        why = f"it needed {asked or 'some'} more{_memory_state(where)}"
        raise Failure(f"GPU {where.index or 0} ran out of memory {doing}", why, remedy) from error


def _memory_state(where: torch.device) -> str:
    try:
        free, total = torch.cuda.mem_get_info(where)
    except (RuntimeError, ValueError, AssertionError):
        return ""
    return f", with {size(free)} of {size(total)} free and {size(torch.cuda.memory_reserved(where))} held by this shard"


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].partition(" (Triggered internally")[0].rstrip(".")
