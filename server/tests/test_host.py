"""CPU and memory limits, read from made-up /proc and cgroup trees."""

import os

import pytest

from text_gen.host import available_cpus, available_memory, uses_gpu

GIB = 2**30
V2 = {
    "proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemFree: 1024 kB\nMemAvailable:   {32 * 2**20} kB\n",
    "proc/self/cgroup": "0::/pods/pod/app\n",
    "proc/self/mountinfo": "20 1 8:1 / / rw - ext4 /dev/sda rw\n30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
}
V1_IN_DOCKER = V2 | {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpuset:/\n3:cpu,cpuacct:/docker/abc\n0::/\n",
    "proc/self/mountinfo": "30 20 0:26 /docker/abc /cg/cpu\\040acct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "31 20 0:27 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n",
}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def v1_quota(microseconds):
    return V1_IN_DOCKER | {"cg/cpu acct/cpu.cfs_quota_us": microseconds, "cg/cpu acct/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 16),
        (V2 | {"cg/pods/pod/app/cpu.max": "max 100000"}, 16),
        (V2 | {"cg/pods/pod/app/cpu.max": "250000 100000"}, 2),
        (V2 | {"cg/pods/pod/app/cpu.max": "10000 100000"}, 1),
        (V2 | {"cg/pods/pod/app/cpu.max": "6400000 100000"}, 16),
        (V2 | {"cg/pods/pod/app/cpu.max": "800000 100000", "cg/pods/cpu.max": "150000 50000"}, 3),
        (V2 | {"cg/pods/other/cpu.max": "100000 100000"}, 16),
        (V2 | {"proc/self/cgroup": "0::/", "cg/cpu.max": "400000 100000"}, 4),
        (v1_quota(500000), 5),
        (v1_quota(-1), 16),
    ],
)
def test_cpus_follow_affinity_and_the_tightest_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert available_cpus(tree(tmp_path, files)) == cpus


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        (V2, 32),
        (V2 | {"cg/pods/pod/app/memory.max": "max", "cg/pods/pod/app/memory.current": GIB}, 32),
        (V2 | {"cg/pods/pod/app/memory.max": 48 * GIB, "cg/pods/pod/app/memory.current": GIB}, 32),
        (V2 | {"cg/pods/pod/app/memory.max": 8 * GIB, "cg/pods/pod/app/memory.high": 6 * GIB}, 6),
        (V2 | {"cg/pods/pod/app/memory.max": GIB, "cg/pods/pod/app/memory.current": 2 * GIB}, 0),
        (V2 | {"cg/pods/pod/memory.max": 8 * GIB, "cg/pods/memory.max": 9 * GIB, "cg/pods/memory.current": 7 * GIB}, 2),
        (
            V2
            | {
                "cg/pods/memory.max": 8 * GIB,
                "cg/pods/memory.current": 7 * GIB,
                "cg/pods/memory.stat": f"file {5 * GIB}\nshmem {2 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            4,
        ),
        (V1_IN_DOCKER | {"cg/memory/memory.limit_in_bytes": 9223372036854771712}, 32),
        (
            V1_IN_DOCKER
            | {
                "cg/memory/memory.limit_in_bytes": 4 * GIB,
                "cg/memory/memory.usage_in_bytes": 3 * GIB,
                "cg/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
            },
            3,
        ),
        (
            V1_IN_DOCKER
            | {
                "cg/memory/memory.limit_in_bytes": 9223372036854771712,
                "cg/memory/memory.usage_in_bytes": GIB,
                "cg/memory/memory.stat": f"hierarchical_memory_limit {6 * GIB}\nhierarchical_memsw_limit {9 * GIB}",
            },
            5,
        ),
    ],
)
def test_memory_is_the_least_room_left_at_any_level(tmp_path, files, gibibytes):
    assert available_memory(tree(tmp_path, files)) == gibibytes * GIB


def test_this_machine_and_one_without_proc_give_plausible_figures(tmp_path):
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 1 <= available_cpus() <= os.cpu_count()
    assert 0 < available_memory() <= physical
    assert 0 < available_memory(tmp_path) < physical


@pytest.mark.parametrize(("listed", "is_asked"), [("0,1", True), ("GPU-aa", True), ("", False), ("-1,0", False)])
def test_listing_a_gpu_asks_for_it_whether_or_not_it_is_there(monkeypatch, listed, is_asked):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [uses_gpu(device) for device in ("auto", "cpu", "cuda")] == [is_asked, False, True]
