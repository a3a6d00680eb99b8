"""How a start chooses its attention, remembers that, compiles side by side, and stops when a kernel faults the GPU."""

import sys
from functools import partial
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from driving import in_group
from paged_contracts import install
from triton import knobs

from text_gen import host
from text_gen.backends.torch import selection, tuning
from text_gen.backends.torch.attention import timing
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.collectives import Collectives, SharedMemory
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.forward import rotate_and_cache
from text_gen.backends.torch.precompile import precompile
from text_gen.backends.torch.registry import Kernels, Shapes
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.errors import Failure
from text_gen.layers.ops import Heads

pytestmark = pytest.mark.stand_in
LAYERS = [Heads(2, 1, 16, 0.25)]
FAULT = "CUDA error: an illegal memory access was encountered"


class Gpu(StandInDevice):
    """Its times are the test's. Once it has faulted, all that it is asked fails."""

    def __init__(self, **microseconds):
        super().__init__(Specs("a test's GPU", (9, 0), 1, 227 << 10, can_time=True))
        self.microseconds, self.tested, self.timed, self.broken, self.has_faulted = microseconds, [], [], (), False

    def zeros(self, *arguments):
        if self.has_faulted:
            raise RuntimeError(f"{FAULT}\nSearch for it in the documents")
        return super().zeros(*arguments)

    def fault(self, *_):
        self.has_faulted = True
        self.zeros(4, torch.int32)


@pytest.fixture(autouse=True)
def doubles(monkeypatch, tmp_path):
    def self_test(tests, attention, *_):
        attention.gpu = tests.device
        tests.device.tested.append(attention.name)
        if attention.name in tests.device.broken:
            raise RuntimeError("it is broken")

    def typical_seconds(attention, *_):
        attention.gpu.timed.append(attention.name)
        return attention.gpu.microseconds.get(attention.name, 100) / 1e6

    install(monkeypatch)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(selection, "self_test", self_test)
    monkeypatch.setattr(selection, "typical_seconds", typical_seconds)
    monkeypatch.setattr(host, "available_cpus", lambda: 2)


def choose(gpu, layers=LAYERS, collectives=None):
    return selection.choose_attention("auto", layers, torch.float16, gpu, collectives or Collectives()).name


def test_the_fastest_is_chosen_and_a_second_start_tests_only_that():
    assert choose(first := Gpu(flash=50, varlen=49.5)) == "flash"
    assert first.timed == ["triton", "flash3", "flash", "varlen"]
    assert choose(second := Gpu(triton=1)) == "flash"
    assert (set(second.tested), second.timed) == ({"flash"}, [])


def test_a_choice_holds_only_for_its_model_and_libraries_and_while_it_works(monkeypatch):
    assert choose(Gpu(flash=50)) == "flash"
    assert choose(Gpu(varlen=50), [Heads(4, 1, 16, 0.25)]) == "varlen"
    (gpu := Gpu(flash=1, flash3=50)).broken = ["flash"]
    assert choose(gpu) == "flash3"
    monkeypatch.delitem(sys.modules, "flash_attn")
    assert choose(Gpu()) == "triton"


def test_a_choice_made_without_triton_is_not_kept():
    (gpu := Gpu()).broken = ["triton"]
    assert choose(gpu) == "flash3"
    assert choose(Gpu()) == "triton"


def test_the_only_attention_is_not_timed():
    assert choose(gpu := Gpu(), [Heads(2, 1, 512, 0.25)]) == "triton"
    assert gpu.timed == []


def test_ranks_choose_by_the_slowest_and_time_again_if_one_has_forgotten(tmp_path):
    def start():
        gpus = [Gpu(flash=10, varlen=60), Gpu(flash=200, varlen=70, flash3=20)]
        names = in_group(2, lambda rank, group: choose(gpus[rank.index], LAYERS, SharedMemory(rank, group)))
        return names, [len(gpu.timed) for gpu in gpus]

    assert start() == (["varlen"] * 2, [4, 4])
    assert start() == (["varlen"] * 2, [0, 0])
    next(file for file in (tmp_path / "text-gen-tuning").iterdir() if file.read_text() == "varlen").unlink()
    assert start() == (["varlen"] * 2, [4, 4])


def test_the_batches_that_are_timed_can_be_run(monkeypatch):
    outputs = []
    monkeypatch.setattr(tuning, "gpu_seconds", lambda work: outputs.append(work()) or 1.0)
    layers = [Heads(2, 1, 8, 0.25, window=100)]
    assert timing.typical_seconds(SdpaAttention(), layers, torch.float32, torch.device("cpu")) >= 1
    assert [len(own) for own in outputs] == [1, 32, 2048, 40] and all(own.isfinite().all() for own in outputs)


def test_an_attention_that_faults_the_gpu_stops_the_start(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(selection, "self_test", lambda _, attention, *__: attention.name == "flash" and gpu.fault())
    with pytest.raises(Failure, match=rf"^The self-test of flash attention faulted the GPU: {FAULT}\. .*--attention"):
        choose(gpu)


def test_a_kernel_that_faults_the_gpu_stops_the_start(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(selection, "triton_kernels", lambda _: Kernels({rotate_and_cache: gpu.fault}))
    with pytest.raises(Failure, match="The self-test of Triton's rotate_and_cache faulted the GPU"):
        selection.choose_kernels(Shapes(9, LAYERS), torch.float16, gpu)


def test_self_tests_run_side_by_side_only_at_a_first_start():
    both, passed = Barrier(2), []

    def self_test():
        passed.append(both.wait(60))
        raise RuntimeError("its verdict does not count")

    for _ in range(2):
        precompile(Gpu(), "key", [self_test] * 2)
    assert sorted(passed) == [0, 1]


def test_a_fault_among_threads_is_blamed_on_the_launch_under_way():
    gpu, turn = Gpu(), Barrier(2)

    def launch(name, work=lambda: None):
        metadata = SimpleNamespace(get=lambda: {"name": name})
        knobs.runtime.launch_enter_hook(metadata)
        work()
        knobs.runtime.launch_exit_hook(metadata)

    def innocent():
        launch("_before")
        turn.wait(60)
        turn.wait(60)
        launch("_after")

    def guilty():
        turn.wait(60)
        launch("_guilty", partial(setattr, gpu, "has_faulted", True))
        turn.wait(60)

    with pytest.raises(Failure, match="The self-test of Triton's _guilty faulted the GPU"):
        precompile(gpu, "key", [innocent, guilty])
    assert not knobs.runtime.launch_exit_hook.calls
