import json
import os
import subprocess
import sys

import pytest

from text_gen import numa
from text_gen.layers.split import Rank


def machine(root, *cpu_lists):
    for node, cpus in enumerate(cpu_lists):
        (folder := root / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
    return root


def test_nodes_count_only_with_cpus_that_the_process_may_use(tmp_path):
    root = machine(tmp_path, "0-2,8-9", "3,10-11", "", "4-7")
    assert numa.read_nodes(root, {1, 2, 3, 9, 11}) == {0: {1, 2, 9}, 1: {3, 11}}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([32, 32], [[0, 1]]),
        ([32, 32], [[0], [1]]),
        ([32, 32], [[0], [0], [1], [1]]),
        ([32, 32], [[0, 1]] * 3),
        ([16] * 4, [[0, 1], [2, 3]]),
        ([32, 4], [[0, 1]] * 2),
    ],
)
def test_shards_get_nodes_of_their_own_when_these_divide_evenly(sizes, expected):
    nodes = {node: set(range(64 * node, 64 * node + size)) for node, size in enumerate(sizes)}
    assert [numa.choose_nodes(nodes, Rank(index, len(expected))) for index in range(len(expected))] == expected


PLACE = """
import json, os, pathlib, sys
from text_gen import host, numa
from text_gen.layers.split import Rank
before = host.available_cpus()
numa.place(Rank(int(sys.argv[2]), int(sys.argv[3])), pathlib.Path(sys.argv[1]))
print(json.dumps([sorted(os.sched_getaffinity(0)), host.available_cpus() == before]))
"""


@pytest.mark.parametrize(
    ("rank", "variables", "nodes"),
    [
        (Rank(1, 2), {}, slice(-1, None)),
        (Rank(), {"TEXT_GEN_REPLICAS": "2", "TEXT_GEN_REPLICA": "0"}, slice(1)),
        (Rank(), {"TEXT_GEN_REPLICAS": "2"}, slice(2)),
    ],
)
def test_a_process_is_bound_to_its_node_and_keeps_its_share_of_the_threads(tmp_path, rank, variables, nodes):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    command = [sys.executable, "-c", PLACE, machine(tmp_path, *cpus), str(rank.index), str(rank.count)]
    assert json.loads(subprocess.check_output(command, env=os.environ | variables)) == [cpus[nodes], True]
