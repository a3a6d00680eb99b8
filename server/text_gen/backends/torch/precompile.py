"""Fills Triton's cache on several cores at a first start, and says which kernel it was if one faults the GPU."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from text_gen import host
from text_gen.backends.torch import tuning
from text_gen.backends.torch.device import GpuDevice
from text_gen.errors import Failure

logger = logging.getLogger(__name__)

# A part of each compile holds Python's lock, so more threads would only take more of the GPU's memory.
_MOST_THREADS = 8


def precompile(device: GpuDevice, key: object, self_tests: Sequence[Callable[[], object]]) -> None:
    """Runs them side by side, unless an earlier start did for this `key`.

    That is only for what they compile. Their verdicts and autotuning come from a later run, one at a time.
    """
    threads = min(len(self_tests), host.available_cpus(), _MOST_THREADS)
    if threads < 2 or not device.specs.can_time or tuning.recall(device.specs, ("compiled", key)):
        return

    def attempt(self_test: Callable[[], object]) -> None:
        try:
            device.bind()
            self_test()
        except Exception as error:
            logger.debug("A self-test failed beside others: %s", error)

    with tuning.postponed(), _naming_faults(device), ThreadPoolExecutor(threads) as pool:
        list(pool.map(attempt, self_tests))
    if device.where.type == "cuda":
        # cuBLAS would keep tens of megabytes for each of the threads.
        torch._C._cuda_clearCublasWorkspaces()
    tuning.remember(device.specs, ("compiled", key), "yes")


def is_alive(device: GpuDevice) -> bool:
    return _fault(device) is None


def fault_in(kernel: str, error: Exception) -> Failure:
    why = str(error).strip().partition("\n")[0]
    remedy = (
        "The GPU takes no more work from this process. Please report it with the GPU's name and the versions of torch "
        "and Triton. If the kernel is an attention's, pass another --attention. Else set TEXT_GEN_TRITON=0, to use "
        "plain torch"
    )
    return Failure(f"The self-test of {kernel} faulted the GPU", why, remedy)


def _fault(device: GpuDevice) -> Exception | None:
    """Waits for the GPU. A lack of memory passes, so it is no fault."""
    try:
        device.zeros(4, torch.int32).tolist()
    except torch.OutOfMemoryError:
        return None
    except RuntimeError as error:
        return error
    return None


@contextmanager
def _naming_faults(device: GpuDevice) -> Iterator[None]:
    """A fault fails every thread alike. So each waits for its own launches, and those under way get the blame."""
    from triton import knobs

    under_way: dict[int, str] = {}
    blamed: list[set[str]] = []

    def launching(launch: Any) -> None:
        under_way[threading.get_ident()] = launch.get()["name"]

    def launched(launch: Any) -> None:
        if not is_alive(device):
            blamed.append(set(under_way.copy().values()))
        under_way.pop(threading.get_ident(), None)

    hooks: Any = knobs.runtime
    hooks.launch_enter_hook.add(launching)
    hooks.launch_exit_hook.add(launched)
    try:
        yield
    finally:
        hooks.launch_enter_hook.remove(launching)
        hooks.launch_exit_hook.remove(launched)
    if error := _fault(device):
        raise fault_in(f"Triton's {' or '.join(sorted(blamed[0]))}" if blamed else "a kernel", error) from error
