"""What `--env` logs: the facts that a report of a fault needs."""

import platform
import sys
from importlib import metadata

from text_gen import _native, gpus, host
from text_gen.units import size

_PACKAGES = ("torch", "transformers", "tokenizers", "huggingface-hub", "triton", "flash-attn")


def describe() -> str:
    rows = {
        "text-gen": _native.VERSION,
        "system": platform.platform(),
        "python": f"{platform.python_version()}, {sys.executable}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
        "cpu": f"{host.available_cpus()} usable; kernels for {', '.join(_native.instruction_sets())}",
        "memory": f"{size(host.available_memory())} available",
        "gpus": "; ".join(map(", ".join, gpus.query("name,memory.total,driver_version", units=True)))
        or "none that nvidia-smi shows",
    }
    return "\n".join(["Environment:", *(f"  {label:<9}{text}" for label, text in rows.items())])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"
