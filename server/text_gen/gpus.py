"""What can be known of the GPUs without importing torch or starting CUDA, which take seconds."""

import ctypes
import os
import runpy
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from text_gen.errors import Failure, without_torch


class Gpu(NamedTuple):
    free_bytes: int
    total_bytes: int
    has_bfloat16: bool


class Software(NamedTuple):
    # The CUDA versions are such as "13.0", and None for a build without it and for a missing driver.
    torch: str
    torch_cuda: str | None
    driver_cuda: str | None

    def fault(self) -> Failure | None:
        if not self.torch_cuda:
            return unusable("torch cannot use one", self)
        if not self.driver_cuda:
            return unusable("libcuda.so.1 cannot be loaded", self)
        # A driver runs every minor release of its own major one.
        is_old = int(self.driver_cuda.split(".")[0]) < int(self.torch_cuda.split(".")[0])
        return unusable("the driver is too old", self) if is_old else None


def visible() -> list[Gpu] | None:
    """The visible GPUs, without the seconds that starting CUDA takes. None if nvidia-smi cannot tell."""
    try:
        rows = query("index,uuid,name,memory.free,memory.total,compute_cap")
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        # Unless told otherwise, CUDA numbers GPUs of different kinds by speed, and nvidia-smi by slot.
        is_ordered = len({row[2] for row in rows}) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if not rows or not is_ordered or "MIG" in (listed or ""):
            return None
        shown = rows if listed is None else []
        for entry in map(str.strip, listed.split(",")) if listed else ():
            row = next((row for row in rows if entry == row[0] or (entry and row[1].startswith(entry))), None)
            if row is None:
                break
            shown.append(row)
        return [Gpu(int(free) << 20, int(total) << 20, float(level) >= 8) for *_, free, total, level in shown]
    except (ValueError, IndexError):
        return None


def software() -> Software:
    spec = find_spec("torch")
    if not (spec and spec.origin):
        raise without_torch()
    built = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    driver = f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None
    return Software(built["__version__"], built["cuda"], driver)


def unusable(reason: str, found: Software | None = None) -> Failure:
    found, release = found or software(), "".join(f" {row[0]}" for row in query("driver_version")[:1])
    driver = f"NVIDIA's driver{release} is for CUDA {found.driver_cuda}" if found.driver_cuda else "there is no driver"
    build = f"for CUDA {found.torch_cuda}" if found.torch_cuda else "without CUDA"
    if not found.torch_cuda:
        remedy = "Install a CUDA build of torch, or use the image's cuda variant"
    elif not found.driver_cuda:
        remedy = "Install NVIDIA's driver, or give the container --gpus all"
    else:
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that driver and torch suit each other and the GPU"
    why = f"{reason}; {driver}, and torch {found.torch} is built {build}"
    return Failure("Cannot run on a GPU", why, f"{remedy}. To serve on the CPU, pass --device cpu")


def default_dtype(stored: str, *, has_bfloat16: bool) -> str:
    return "bfloat16" if stored == "bfloat16" and has_bfloat16 else "float16"


def no_bfloat16() -> Failure:
    why = "a GPU needs compute capability 8.0 or later for it"
    return Failure("--dtype bfloat16 cannot be used", why, "Pass --dtype float16 or float32, or leave it out")


def query(columns: str, *, units: bool = False) -> list[list[str]]:
    """A row for each GPU, or none if nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader" + ("" if units else ",nounits")]
    try:
        lines = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in lines]
