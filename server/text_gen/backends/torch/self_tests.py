"""What self-tests share. Each runs a kernel beside its reference on a small random input, and raises if they differ."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from text_gen.backends.torch.device import Device, GpuDevice


class Mismatch(Exception):
    pass


class Unsupported(Exception):
    """Nothing is broken, but the library is not for this GPU or model, or was never asked for."""


def require_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Row by row, to a few roundings of the type. Where the reference overflows, any value that does is right."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(
            f"its result is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 2e-5)
    actual, expected = (values.double().nan_to_num(1e50, 1e50, 1e50) for values in (actual, expected))
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())
    if error > tolerance:
        raise Mismatch(f"its result is off by {error:.1e} of the reference, where {tolerance:.1e} is allowed")


@dataclass
class SelfTests:
    device: Device
    dtype: torch.dtype
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.from_numpy(self.random.standard_normal(shape, np.float32))
        return values.to(self.device.where, dtype or self.dtype)

    def run_tuned(self, kernel: Callable[..., torch.Tensor], x: torch.Tensor, *rest: object) -> torch.Tensor:
        """Autotuning on these operands would leave the right result in the memory that the kernel gets next.

        That would hide whatever the winner fails to write, or reads too early. So it is done on other values.
        """
        if isinstance(self.device, GpuDevice) and self.device.specs.can_time:
            kernel(-x, *rest)
        return kernel(x, *rest)
