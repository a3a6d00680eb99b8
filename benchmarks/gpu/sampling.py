"""The sampler's time on the GPU and on the host, for each kind of request."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.gpu.shape import LLAMA_3_8B, TINY
from benchmarks.gpu.timing import seconds
from text_gen.backends.torch import selection
from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.sampler.outputs import unpack
from text_gen.backends.torch.sampler.sampler import BatchedSampler, Sample
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.sampling.types import SampleRequest, SamplingParams, Tokenization

# OpenAI's routes ask for the model's own logprobs.
_GREEDY = SamplingParams(raw_logprobs=True)
_WARM = replace(_GREEDY, temperature=0.8)
_FLAT, _MASKED = "top-p on random logits", "a grammar's mask"
_CASES = {
    "greedy": _GREEDY,
    "temperature": _WARM,
    "top-p": replace(_WARM, top_p=0.9),
    "top-k and top-p": replace(_WARM, top_k=50, top_p=0.9),
    _FLAT: replace(_WARM, top_p=0.9),
    "typical-p": replace(_WARM, typical_p=0.9),
    "5 top logprobs": replace(_GREEDY, top_n=5),
    "a repetition penalty": replace(_GREEDY, repetition_penalty=1.1),
    _MASKED: _GREEDY,
}


def measure(device: GpuDevice, tiny: bool) -> Iterator[dict[str, object]]:
    size, kernels = (TINY if tiny else LLAMA_3_8B).vocabulary, selection.triton_kernels(device.specs)
    for rows in (1,) if tiny else (1, 64, 256):
        sampler, (flat, peaked) = BatchedSampler(device, kernels, rows, size), _logits(device, rows, size)
        for name, params in _CASES.items():
            for slot in range(rows):
                sampler.admit(slot, replace(params, seed=slot))
            masks = dict.fromkeys(range(rows), b"\x5b" * (size // 8)) if name == _MASKED else {}
            on_gpu, on_host = _time(device, sampler, flat if name == _FLAT else peaked, masks, 1 if tiny else 9)
            yield {
                "name": f"sampling {rows} x {size} with {name}",
                "microseconds": on_gpu * 1e6,
                "host_microseconds": on_host * 1e6,
                "bytes": flat.nbytes,
            }
        tokens = torch.zeros(rows, dtype=torch.int64, device=device.where)
        on_gpu = seconds(device, partial(sampler.score_rows, peaked, tokens, 0))
        yield {"name": f"scoring {rows} x {size}", "microseconds": on_gpu * 1e6, "bytes": flat.nbytes}


def _logits(device: GpuDevice, rows: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Like those of random weights, and like a trained model's, whose likely tokens follow a power law."""
    generator, likely = torch.Generator(device.where).manual_seed(0), size // 64
    flat = torch.randn(rows, size, generator=generator, device=device.where)
    ids = torch.rand(rows, size // 4, generator=generator, device=device.where).argsort(1)[:, :likely]
    exponents = torch.linspace(1.5, 3, rows, device=device.where)[:, None]
    peaked = (2 * flat).scatter(1, ids, 22 - exponents * torch.arange(1, likely + 1, device=device.where).log())
    dtype = getattr(torch, device.choose_dtype("bfloat16", None))
    return flat.to(dtype), peaked.to(dtype)


def _time(
    device: GpuDevice, sampler: BatchedSampler, logits: torch.Tensor, masks: dict[int, bytes], repeats: int
) -> tuple[float, float]:
    """The host's time has its staging, its launches and its unpacking, but not its wait."""
    rows, size = logits.shape
    requests = [SampleRequest(slot, np.arange(100, dtype=np.uint32), 50) for slot in range(rows)]

    def stage() -> Sample:
        staging = StagingBuffer()
        sample = sampler.stage(staging, sampler.rows(requests), Tokenization(size, [0]))
        staging.send(device)
        return sample

    def step() -> float:
        began = time.perf_counter()
        _, packed = stage()(logits, masks, None)
        launched = time.perf_counter()
        values = device.download(packed.values)()
        arrived = time.perf_counter()
        unpack(values, packed.top_n)
        return launched - began + time.perf_counter() - arrived

    return seconds(device, partial(stage(), logits, masks, None)), statistics.median(step() for _ in range(repeats))
