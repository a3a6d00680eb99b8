"""What a start on a GPU chooses, and what it says when it cannot go on."""

import gc
import json
import logging
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from checkpoints import assert_matches, random_ids, save_tiny
from driving import admit, complete, load_cuda, start_engine, step
from families import save_case

from text_gen import gpus
from text_gen.backends.base import BatchLimits
from text_gen.backends.torch import gpu, graphs, profiling, selection
from text_gen.backends.torch.device import CudaDevice, Specs
from text_gen.backends.torch.graphs import default_sizes
from text_gen.backends.torch.ops import gate
from text_gen.backends.torch.registry import REGISTRY, Kernels
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, Limits
from text_gen.errors import CaptureFailed, Failure
from text_gen.layers.split import Rank

T4 = Specs("Tesla T4", (7, 5), 40, 64 << 10)
MIB = 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), head_dim=16)


def test_a_t4_gets_plain_torch_and_float16(folder, flash_attn, caplog):
    caplog.set_level(logging.INFO)
    backend = load_cuda(folder, StandInDevice(T4).choose_dtype("bfloat16", None), StandInDevice(T4))
    assert backend.kernels == Kernels()
    assert "Computing in float16 on Tesla T4, with sdpa attention" in caplog.text
    assert "needs compute capability 8.0, and Tesla T4 has 7.5" in caplog.text
    with pytest.raises(Failure, match="--dtype bfloat16 cannot be used"):
        StandInDevice(T4).choose_dtype("bfloat16", "bfloat16")
    assert StandInDevice().choose_dtype("bfloat16", None) == "bfloat16"


def test_tritons_kernels_can_be_turned_off(folder, monkeypatch, caplog):
    monkeypatch.setenv("TEXT_GEN_TRITON", "0")
    backend = load_cuda(folder)
    assert (backend.kernels, backend.attention.name) == (Kernels(), "sdpa") and "TEXT_GEN_TRITON is 0" in caplog.text


@pytest.mark.parametrize("fault", ["another package", "wrong answer"])
def test_a_broken_flash_attn_is_passed_over(folder, flash_attn, without_triton, monkeypatch, caplog, fault):
    if fault == "another package":
        monkeypatch.delattr(flash_attn, "flash_attn_with_kvcache")
    else:
        monkeypatch.setattr(flash_attn, "flash_attn_with_kvcache", lambda queries, *_, **__: queries)
    assert load_cuda(folder, "float16").attention.name == "sdpa"
    assert "Not using flash attention: " + ("Mismatch" if fault == "wrong answer" else "AttributeError") in caplog.text


def test_a_forced_attention_is_used_or_refused_by_name(folder, flash_attn, without_triton):
    assert load_cuda(folder, "float16", attention="sdpa").attention.name == "sdpa"
    with pytest.raises(Failure, match="--attention flash cannot be used: flash-attn has no float32"):
        load_cuda(folder, attention="flash")


def test_one_wrong_kernel_falls_back_alone(folder, monkeypatch, caplog):
    kernels = selection.triton_kernels(StandInDevice().specs)
    kernels.replacements[gate] = lambda x, _: gate(x, "relu")
    monkeypatch.setattr(selection, "triton_kernels", lambda _: kernels)
    assert load_cuda(folder, attention="sdpa").kernels.replacements.keys() == REGISTRY.keys() - {gate}
    assert "Using plain torch, which is slower, for gate: Mismatch" in caplog.text


@pytest.mark.parametrize("fault", ["raises", "cannot replay"])
def test_a_failed_capture_ends_the_shard(folder, without_triton, fault):
    def fail():
        raise RuntimeError("operation not permitted when stream is capturing")

    class Device(StandInDevice):
        def capture(self, work):
            return fail() if fault == "raises" else (fail, super().capture(work)[1])

    with pytest.raises(CaptureFailed, match="operation not permitted"):
        start_engine(load_cuda(folder, device=Device()))


def test_a_replay_whose_fault_shows_late_counts_as_a_failed_capture(folder, without_triton, monkeypatch):
    def wait(*_):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    monkeypatch.setattr(graphs, "require_close", wait)
    with pytest.raises(CaptureFailed, match="illegal memory access"):
        start_engine(load_cuda(folder))


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    for name in ("get_device_properties", "Stream", "graph_pool_handle", "synchronize", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    _, collected = CudaDevice(torch.device("cuda", 0)).capture(gc.isenabled)
    assert not collected and gc.isenabled()


def test_a_replay_that_differs_leaves_a_server_without_graphs(folder, without_triton, caplog):
    class Device(StandInDevice):
        def capture(self, work):
            return lambda: None, super().capture(work)[1]

    backend = load_cuda(folder, device=Device())
    backend.attention.can_capture = True
    assert_matches(folder, *complete(start_engine(backend), random_ids(9), 3))
    assert backend.graph_sizes == []
    assert caplog.text.count("Going on without a kind of CUDA graph") == 2


@pytest.mark.parametrize("slots", [1, 33, 128, 256, 1000, 4096])
def test_by_default_every_batch_has_a_graph_with_little_padding(slots):
    sizes = default_sizes(slots)
    assert sizes[-1] == max(slots, 32) and len(sizes) < 60
    assert all(0 < larger - size <= max(16, size // 8) for size, larger in pairwise(sizes))


KILLED_SHARD = """
import os, signal
from text_gen.backends.torch import selection, stand_in
selection.triton_kernels(stand_in.StandInDevice().specs)
print(os.environ["TRITON_CACHE_DIR"], os.listdir(os.environ["TRITON_CACHE_DIR"]), flush=True)
os.killpg(0, signal.SIGKILL)
"""


def test_kernels_whose_cache_cannot_be_made_get_one_that_goes_with_a_killed_shard(tmp_path):
    (tmp_path / "file").touch()
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "file/cache"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", KILLED_SHARD]
    shard = subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True, timeout=120
    )
    cache, deadline = Path(shard.stdout.split()[0]), time.monotonic() + 30
    while cache.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert cache.parent == tmp_path and not cache.exists()


@pytest.mark.parametrize(
    "limits", [BatchLimits(128, 4224, 8192), BatchLimits(128, 4224, 500), BatchLimits(2, 4098, 9), BatchLimits(1, 2, 2)]
)
def test_the_dummy_step_is_as_large_as_any(limits):
    counts = profiling.largest_step(limits)
    assert len(counts) == limits.max_num_seqs and max(counts) <= limits.max_model_len
    assert sum(counts) >= min(limits.max_num_batched_tokens, limits.max_num_seqs * limits.max_model_len)


class MeasuredDevice(StandInDevice):
    peak = 0

    def peak_bytes(self, work):
        work()
        return self.peak


def cache_bytes(folder, mebibytes, peak=0, cache_tokens=None, **options):
    device = MeasuredDevice(memory=mebibytes * MIB)
    device.peak = peak * MIB
    backend = load_cuda(folder, "float16", device, graph_sizes=(), **options)
    limits = Limits(2, 211, 2**20, cache_tokens, step_tokens=4)
    return Engine(backend, limits, [], is_driver=True).pool_blocks[0] * backend.cache_layout.block_bytes[0]


def test_the_cache_gets_what_the_largest_step_and_the_fraction_leave(folder, flash_attn, without_triton):
    whole = cache_bytes(folder, 450)
    assert 0 < whole < 450 * MIB
    assert whole - cache_bytes(folder, 450, peak=10) >= 10 * MIB
    assert cache_bytes(folder, 900, memory_fraction=0.5) == whole
    with pytest.raises(Failure, match=r"does not fit.*--max-batch-total-tokens \d+ or less"):
        cache_bytes(folder, 450, cache_tokens=2**20)
    with pytest.raises(Failure, match=r"no room for a KV cache: 225.0 MiB .* need \d+.*raise --cuda-memory-fraction"):
        cache_bytes(folder, 450, memory_fraction=0.5)


def test_torch_is_held_to_the_fraction_less_what_it_does_not_count(folder, flash_attn, without_triton, monkeypatch):
    limits = []
    monkeypatch.setattr(MeasuredDevice, "limit_memory", lambda _, more_bytes: limits.append(more_bytes))
    cache = cache_bytes(folder, 900, peak=10, memory_fraction=0.5)
    assert cache + 10 * MIB < limits[0] < (450 - 256) * MIB


def test_a_restart_gets_the_first_cache_though_a_little_less_is_free(folder, flash_attn, without_triton):
    first, backend = cache_bytes(folder, 450), load_cuda(folder, "float16")
    tokens = first // backend.cache_layout.block_bytes[0] * backend.cache_layout.block_size
    assert cache_bytes(folder, 446, cache_tokens=tokens) == first


def test_room_is_kept_for_the_output_of_every_graph(folder, flash_attn, without_triton):
    def room(*graph_sizes):
        backend = load_cuda(folder, "float16", graph_sizes=graph_sizes)
        backend.prepare(BatchLimits(8, 9, 16))
        return backend.free_bytes()

    assert room(1, 2, 8) - room(6, 7, 8) >= 10 * json.loads((folder / "config.json").read_text())["hidden_size"] * 2


def test_room_is_kept_for_what_recurrent_layers_hold_of_drafts(tmp_path, without_triton):
    save_case(tmp_path, "lfm2")

    def room(max_drafts):
        backend = load_cuda(tmp_path, "float16", graph_sizes=(), max_drafts=max_drafts)
        backend.prepare(BatchLimits(8, 48, 16))
        return backend.free_bytes()

    config = json.loads((tmp_path / "config.json").read_text())
    each = 2 * config["hidden_size"] * config["layer_types"].count("conv")
    assert [room(0) - room(drafts) for drafts in (3, 100)] == [24 * each, 40 * each]


def test_running_out_of_memory_names_the_step_and_the_flags(folder, without_triton, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of")

    engine = start_engine(load_cuda(folder))
    monkeypatch.setattr(torch.nn.functional, "linear", fail)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (300 * MIB, 80 << 30))
    words = r"GPU 0 ran out of memory in a step of 9 tokens: it needed 1.50 GiB more, with 300.0 MiB of 80.0 GiB free"
    with pytest.raises(Failure, match=f"{words}.*--cuda-memory-fraction or --max-batch-prefill-tokens"):
        step(engine, [(0, 0, 9, SAMPLE)], [admit(0, random_ids(9))])


def test_a_gpu_that_torch_cannot_use_never_means_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpus.software()[:2] == (torch.__version__, torch.version.cuda)
    with pytest.raises(Failure, match=r"Cannot run on a GPU: .*driver.*torch .* is built .*CUDA.*--device cpu"):
        gpu.claim(Rank())
