"""What serving from other hosts needs, as far as that takes no Ray. `cluster_check.py` has the rest."""

import os
import shutil
import socket
from dataclasses import replace

import pytest
from harness import Server

from text_gen.cluster.fingerprint import fingerprints, require_same
from text_gen.cluster.job import Bundle, ClusterRequest
from text_gen.cluster.sizing import Host, choose_bundle
from text_gen.errors import Failure


def refusal(*flags, status, env=None):
    with Server(*flags, model="/absent", env=env, wait=False) as server:
        assert server.wait_for_exit() == status
    assert "Traceback" not in server.log
    return server.log


def test_addresses_that_are_no_head_of_a_cluster_are_refused():
    assert "on a node of the cluster" in refusal("--ray-address", "ray://127.0.0.1:10001", status=2)
    assert "HOST:PORT" in refusal(status=2, env={"TEXT_GEN_RAY_ADDRESS": "local"})
    assert "--ray-address" in refusal("--ray-cpus", 2, status=2)
    assert "Cannot open the folder" in refusal("--check", status=1, env={"RAY_ADDRESS": "local"})


@pytest.mark.parametrize(("ray", "cause"), [("import no_ray", "its ray extra"), ("", "connection refused")])
def test_a_missing_ray_and_a_missing_head_are_named(tmp_path, ray, cause):
    (tmp_path / "ray.py").write_text(ray)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert cause in refusal("--ray-address", f"127.0.0.1:{closed.getsockname()[1]}", status=1, env=env)


def test_replicas_divide_a_cluster():
    def bundle(sizes, **flags):
        request = replace(ClusterRequest("auto", None, None, 1, 1, "auto", {}, "/"), **flags)
        return choose_bundle(request, [Host("", f"host{index}", *size) for index, size in enumerate(sizes)])

    cpus, gpus = [(0, 0), (64, 0), (32, 0)], [(8, 0), (96, 3), (96, 3)]
    assert [bundle(cpus, replicas=count).cpus for count in (1, 2, 3, 4, 96)] == [64, 32, 32, 21, 1]
    assert bundle(cpus, cpus=8) == Bundle(8, 0)
    assert bundle(gpus, replicas=2, shards=2) == Bundle(2, 2)
    assert bundle(gpus, device="cpu") == Bundle(96, 0)
    assert bundle([(0, 0)], device="cuda", shards=4, wait=60) == Bundle(4, 4)
    with pytest.raises(Failure, match="2 CPUs and 2 GPUs on one host, so there is room for 2: host0 has 8 CPUs"):
        bundle(gpus, replicas=3, shards=2)


def test_a_replica_computes_on_no_more_cores_than_it_reserved():
    for counted, reserved, threads in [(64, 64, 64), (64, 21, 21), (64, 48, 32), (8, 8, 8), (128, 64, 32)]:
        assert 64 // Host("", "", counted, 0).divisor(Bundle(reserved, 0), 64) == threads
    assert Host("", "", 96, 8).divisor(Bundle(2, 2), 96) == 4


def test_a_copy_of_a_model_is_the_same_and_other_weights_are_not(tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copy)
    require_same(copy, fingerprints(tiny))
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    with pytest.raises(Failure, match=r"differs in model\.safetensors,"):
        require_same(copy, fingerprints(tiny))
