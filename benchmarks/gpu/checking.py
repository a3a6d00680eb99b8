"""What the stages that check answers share."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch

from text_gen import host
from text_gen.backends.torch import gpu, tuning
from text_gen.backends.torch.device import CudaDevice, GpuDevice, Specs
from text_gen.layers.split import Rank

Record = dict[str, object]
Job = Callable[[GpuDevice], list[Record]]

_BYTES_PER_PROCESS = 5 << 30


def check(name: str, work: Callable[[], str]) -> Record:
    """`work` raises, or says what it has found to be right."""
    began = time.perf_counter()
    try:
        outcome = {"passed": True, "detail": work()}
    except Exception:
        outcome = {"passed": False, "error": traceback.format_exc()[-3000:]}
    return {"name": name, **outcome, "seconds": time.perf_counter() - began}


def run_jobs(device: GpuDevice, jobs: dict[str, Job]) -> Iterator[Record]:
    """On a GPU each has its own process, so they compile side by side, and an illegal address ends only one."""
    if not isinstance(device, CudaDevice):
        for job in jobs.values():
            yield from job(device)
        return
    # Otherwise an import that asks whether there is a GPU starts CUDA, which no fork can then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.kernels", f"{__package__}.models", "transformers.modeling_utils"])

    def run_apart(name: str) -> list[Record]:
        try:
            with ProcessPoolExecutor(1, context) as process:
                return process.submit(_on_the_gpu, jobs[name]).result()
        except Exception:
            return [{"name": name, "passed": False, "error": traceback.format_exc()[-3000:]}]

    workers = max(min(host.available_cpus(), device.free_bytes(1) // _BYTES_PER_PROCESS), 1)
    pool = ThreadPoolExecutor(workers)
    try:
        for done in as_completed([pool.submit(run_apart, name) for name in jobs]):
            yield from done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _on_the_gpu(job: Job) -> list[Record]:
    torch.set_num_threads(1)
    (device := CudaDevice(gpu.claim(Rank()))).bind()
    # The other jobs would disturb any timing.
    device.specs = device.specs._replace(can_time=False)
    return job(device)


@dataclass
class Choice:
    """Stands in for autotuning, which on another day may choose any candidate. Past the last one it starts again."""

    index: int
    # The most candidates that a kernel has had.
    most: int = 1
    _chosen: dict[Hashable, Any] = field(default_factory=dict)

    def __call__(self, specs: Specs, key: Hashable, candidates: Sequence[Any], run: Callable[[Any], object]) -> Any:
        self.most, wanted = max(self.most, len(candidates)), candidates[self.index % len(candidates)]
        if key not in self._chosen:
            self._chosen[key] = wanted if wanted is candidates[0] or _fits(wanted, run) else candidates[0]
        return self._chosen[key]


@contextmanager
def choosing(index: int) -> Iterator[Choice]:
    with patch.object(tuning, "fastest", choice := Choice(index)):
        yield choice


def _fits(candidate: object, run: Callable[[Any], object]) -> bool:
    from triton.runtime.errors import OutOfResources

    try:
        run(candidate)
    except OutOfResources:
        return False
    return True
