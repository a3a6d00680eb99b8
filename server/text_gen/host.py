"""What this process may really use of the machine: a replica's part of a container's share, not the host's totals."""

import ctypes
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_cpus_before_binding: int | None = None


def replicas() -> int:
    """How many copies of the model divide the machine among them. The launcher sets it."""
    return int(os.environ.get("TEXT_GEN_REPLICAS", 1))


def replica() -> int | None:
    """Which of those this process belongs to, counted from 0. Ray does not say."""
    number = os.environ.get("TEXT_GEN_REPLICA")
    return int(number) if number else 0 if replicas() == 1 else None


def bind(cpus: set[int]) -> None:
    """Keeps this thread, and those that it starts, on these CPUs. `available_cpus` still speaks for the replica."""
    global _cpus_before_binding
    _cpus_before_binding = _cpus_before_binding or len(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus)


def memory_file() -> int:
    """The descriptor of an empty file in memory that has no path. conda's Python lacks `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"text-gen", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def signal_at_parent_death(number: int) -> None:
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(number))


def available_cpus(root: Path = _ROOT) -> int:
    """How many threads can compute at once, given the affinity mask and the CPU quota of every enclosing cgroup."""
    quotas = [_cpu_quota(folder) for folder in _cgroups(root, "cpu")]
    # Rounded down: threads that move in lockstep all wait while one of them is throttled.
    return max(1, math.floor(min([_cpus_before_binding or len(os.sched_getaffinity(0)), *quotas]) / replicas()))


def available_memory(root: Path = _ROOT) -> int:
    """How many more bytes can be used without swapping or meeting the limit of any enclosing cgroup."""
    rooms = [_memory_room(folder) for folder in _cgroups(root, "memory")]
    return max(0, int(min([_host_memory(root), *rooms])) // replicas())


def shared_memory(root: Path = _ROOT) -> int:
    """How many bytes are free in /dev/shm."""
    try:
        return shutil.disk_usage(root / "dev/shm").free
    except OSError:
        return 0


def uses_gpu(device: str) -> bool:
    """What `--device` comes to. "auto" goes by the list of GPUs, else by NVIDIA's own device or WSL's CUDA library."""
    if device != "auto":
        return device == "cuda"
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and listed.strip() != "all":
        # CUDA reads it up to the first entry that is not a device.
        return re.match(r"\s*(\d|GPU-|MIG-)", listed) is not None
    return Path("/dev/nvidiactl").exists() or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def _cpu_quota(folder: Path) -> float:
    words = _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
    # No quota is spelled "max" in cgroup v2 and -1 in v1.
    match = re.fullmatch(r"(\d+) ([1-9]\d*)", words)
    return int(match[1]) / int(match[2]) if match else math.inf


def _memory_room(folder: Path) -> float:
    # Past memory.high a process is not killed, but it is slowed to a crawl.
    limits = [_read(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    stat = _table(folder / "memory.stat")
    # In v1 this is the least limit of all ancestors, also of those above the top that a container has mounted.
    inherited = stat.get("hierarchical_memory_limit", math.inf)
    limit = min([inherited, *(int(text) for text in limits if text.isdigit())])
    used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
    # Usage includes cached files, which the kernel drops on demand. In v1 only the totals include child groups.
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return limit - max(0, used - cached - stat.get("slab_reclaimable", 0))


def _host_memory(root: Path) -> int:
    kibibytes = _table(root / "proc/meminfo").get("MemAvailable")
    if kibibytes is not None:
        return kibibytes * 1024
    # Other systems have no common word for what is available, so assume that half is.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all its visible ancestors, in v1 and v2 hierarchies."""
    groups: dict[str, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)

    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        top, mount_point = (_unescape(field) for field in mount.split(" ")[3:5])
        folder = root / mount_point.lstrip("/")
        yield folder
        # A container often has its own group mounted as the top, while /proc still gives the host's path.
        group = groups[kind]
        if group.is_relative_to(top) and ".." not in group.parts:
            for part in group.relative_to(top).parts:
                folder /= part
                yield folder


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?[ \t]+(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
