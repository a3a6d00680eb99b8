"""Keeps a CPU shard's threads and memory to NUMA nodes, since reading another node's memory is slower."""

import ctypes
import logging
import os
import platform
import re
from collections.abc import Mapping, Set
from pathlib import Path

from text_gen import host
from text_gen.layers.split import Rank

logger = logging.getLogger(__name__)

# The C library has no wrapper for `set_mempolicy`.
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_INTERLEAVE = 3


def place(rank: Rank, root: Path = Path("/")) -> None:
    """Call it before the weights load. Threads that start later inherit both settings."""
    nodes = read_nodes(root, os.sched_getaffinity(0))
    if len(nodes) < 2:
        return
    replica = host.replica()
    # Without its replica's number, a shard cannot know which nodes the others take.
    shard = Rank() if replica is None else Rank(replica * rank.count + rank.index, host.replicas() * rank.count)
    own = choose_nodes(nodes, shard)
    host.bind({cpu for node in own for cpu in nodes[node]})
    if len(own) == 1:
        # Memory comes from the node of the thread that first writes it, and from others once that is full.
        logger.info("Running on NUMA node %d", own[0])
        return
    spread = "interleaved" if interleave_memory(own) else "not interleaved, as the system does not allow it"
    logger.info(
        "Running on %d NUMA nodes, with memory %s. With one shard or replica a node, all reads are local",
        len(own),
        spread,
    )


def read_nodes(root: Path, allowed: Set[int]) -> dict[int, set[int]]:
    """The allowed CPUs of each node that has any."""
    nodes = {}
    for path in root.glob("sys/devices/system/node/node*/cpulist"):
        spans = re.findall(r"(\d+)(?:-(\d+))?", path.read_text())
        cpus = {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1) if cpu in allowed}
        if cpus:
            nodes[int(path.parent.name.removeprefix("node"))] = cpus
    return nodes


def choose_nodes(nodes: Mapping[int, Set[int]], shard: Rank) -> list[int]:
    """Shards move in lockstep, so each gets nodes of its own only if all get the same number of CPUs."""
    numbers = sorted(nodes)
    if len({len(cpus) for cpus in nodes.values()}) == 1:
        if shard.count % len(numbers) == 0:
            return [numbers[shard.index * len(numbers) // shard.count]]
        if len(numbers) % shard.count == 0:
            return [numbers[index] for index in shard.share(len(numbers))]
    return numbers


def interleave_memory(nodes: list[int]) -> bool:
    """Otherwise one node would hold what a single thread loads, and its bandwidth would bound every step."""
    if (number := _SET_MEMPOLICY.get(platform.machine())) is None:
        return False
    mask = sum(1 << node for node in nodes).to_bytes(8 * (max(nodes) // 64 + 1), "little")
    # The kernel reads one bit fewer than it is told.
    bits = ctypes.c_ulong(8 * len(mask) + 1)
    return bool(ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(_MPOL_INTERLEAVE), mask, bits) == 0)
