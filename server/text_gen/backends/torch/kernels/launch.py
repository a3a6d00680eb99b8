"""Launches that cost little on the host, and that overlap on the GPU (programmatic dependent launch, from sm_90 on).

A `Chained` kernel may start while the kernels before it still run. So each of its programs must call `await_previous`
before it returns, writes anything, or reads anything that a kernel wrote. Until then it may `prefetch`.
"""

import threading
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from text_gen.backends.torch.kernels.common import INTERPRETED

_RELEASE_IF = tl.constexpr("{.reg .pred p; setp.ne.b32 p, $1, 0; @p griddepcontrol.launch_dependents; mov.b32 $0, 0;}")


@triton.jit
def release_next() -> None:
    """Once every program has called this or ended, a `Chained` kernel that comes next may start."""
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9, 0):
            gdc_launch_dependents()


@triton.jit
def release_next_if(condition: tl.tensor) -> None:
    """Without a branch, which would keep a loop around it from being pipelined."""
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9, 0):
            tl.inline_asm_elementwise(_RELEASE_IF, "=r,r", [condition.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def await_previous() -> None:
    """Waits until all earlier kernels have ended."""
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9, 0):
            gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Asks for these lines in the L2 cache. It is safe at any time, since all writes go through that cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


class Chained:
    """Goes above `triton.jit`. It remembers each compiled variant, which Triton takes long to find at each launch."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[object, ...], Any] = {}
        self._compiling: dict[tuple[object, ...], threading.Lock] = {}

    def __call__(
        self,
        grid: tuple[int, ...],
        arguments: tuple[object, ...],
        constants: tuple[object, ...],
        warps: int = 4,
        stages: int = 3,
        registers: int | None = None,
    ) -> None:
        """The kernel takes `arguments` and then `constants`.

        Those are the same in every step, whether or not they are `tl.constexpr`. `arguments` are tensors, None,
        floats, and 32-bit integers that are listed in `do_not_specialize`. Without a limit of `registers` for a thread,
        the assembler may spill a few to fit more programs.
        """
        if self._compiled:
            key, addresses = _variant(arguments, constants, warps, stages, registers)
            if compiled := self._compiled.get(key):
                compiled[(*grid, 1, 1)](*addresses, *constants)
                return
        overlaps = not INTERPRETED and triton.runtime.driver.active.get_current_target().arch >= 90
        options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "launch_pdl": overlaps}
        # Triton would compile in every thread that asks, and newer releases unload the copies that it then drops.
        with self._compiling.setdefault((constants, warps, stages, registers), threading.Lock()):
            compiled = self._kernel[grid](*arguments, *constants, **options)
        # Only a kernel that a GPU has loaded has a function.
        if getattr(compiled, "function", None):
            self._compiled.setdefault(_variant(arguments, constants, warps, stages, registers)[0], compiled)


def _variant(arguments: tuple[object, ...], *rest: object) -> tuple[tuple[object, ...], list[object]]:
    """All that Triton specializes on, and the arguments with an address for each tensor."""
    key, addresses = list(rest), list(arguments)
    for index, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            addresses[index] = address = argument.data_ptr()
            key += argument.dtype, argument.get_device(), address % 16 == 0
        else:
            key.append(type(argument))
    return tuple(key), addresses
