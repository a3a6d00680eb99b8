"""The time of a matrix product with weights in each form, at the size of Llama-3-8B's largest."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.shape import LLAMA_3_8B, TINY
from benchmarks.gpu.stored import form_for
from benchmarks.gpu.timing import seconds
from text_gen.backends.random_rows import random_rows
from text_gen.backends.torch import selection
from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.matrices import HeldMatrix, empty_matrix, sorted_by_block
from text_gen.backends.torch.ops import matmul
from text_gen.backends.torch.weights import LinearWeights

# One for each way of widening, and the most used first, since the stage may run out of time.
_NAMES = ("w4a16", "awq", "mxfp4", "nvfp4", "Q4_K", "fp8-blocks", "Q6_K", "Q8_0", "act-order", "act-order-shard", "nf4")


def measure(device: GpuDevice, tiny: bool) -> Iterator[dict[str, object]]:
    shape, kernel = TINY if tiny else LLAMA_3_8B, selection.triton_kernels(device.specs)[matmul]
    outputs, inputs = 2 * shape.inner, shape.width
    empty = partial(torch.empty, dtype=getattr(torch, device.choose_dtype("bfloat16", None)), device=device.where)
    for name in ("floats", *_NAMES):
        weight = empty(outputs, inputs).normal_() if name == "floats" else random_matrix(name, outputs, inputs, device)
        for rows in (1,) if tiny else (1, 64, 4096):
            x = empty(rows, inputs).normal_()
            yield {
                "name": f"{rows} x {inputs} x {outputs} in {name}",
                "microseconds": 1e6 * seconds(device, partial(kernel, x, LinearWeights(weight), "silu")),
                "bytes": weight.nbytes,
                "flops": 2 * rows * inputs * outputs,
            }


def random_matrix(name: str, outputs: int, inputs: int, device: GpuDevice) -> HeldMatrix:
    weight = empty_matrix(form := form_for(name, inputs), (outputs, inputs), torch.float32, device.where)
    weight.copy_rows([random_rows(form, outputs, inputs)])  # type: ignore[union-attr]
    return sorted_by_block(weight)
