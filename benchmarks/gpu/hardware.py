"""The GPU's own limits, which all other times are set against."""

import platform
from collections.abc import Iterator

import torch
import triton

from benchmarks.gpu.timing import seconds
from text_gen.backends.torch.device import GpuDevice


def measure(device: GpuDevice, tiny: bool) -> Iterator[dict[str, object]]:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}"
    yield {"name": device.specs.name, "detail": versions}
    side, dtype = 64 if tiny else 8192, getattr(torch, device.choose_dtype("bfloat16", None))
    source = torch.randn(16 * side, side, dtype=dtype, device=device.where)
    target, square = torch.empty_like(source), source[:side]
    copy = seconds(device, lambda: target.copy_(source))
    yield {"name": "copy, reads and writes", "bytes_a_second": 2 * source.nbytes / copy}
    product = seconds(device, lambda: torch.mm(square, square.T, out=target[:side]))
    yield {"name": "16-bit matrix product", "flops_a_second": 2 * side**3 / product}
