"""Runs the CUDA back end on tensors that claim to be on a GPU and hold nothing, so a model of any size will do.

`python fake_cuda.py MODEL DTYPE[+FORMAT] [CAPABILITY...]` exits with an error if a step mixes devices, if it reads a
value other than through a download, or if a kernel that it launches does not compile for, or fit, a GPU. It changes
torch and Triton for good, so it is a program of its own.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import triton
from paging import ids
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.published import PUBLISHED
from text_gen import models
from text_gen.backends.torch import graphs, native, profiling, selection
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.checkpoint.config import Config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Admit, Limits, Step
from text_gen.layers.quantization import rounded, with_weights
from text_gen.layers.split import Rank
from text_gen.options import GpuOptions
from text_gen.sampling.types import SamplingParams

GPU = torch.device("cuda", 0)
GPUS = {
    80: Specs("A100", (8, 0), 108, 163 << 10),
    89: Specs("L4", (8, 9), 58, 99 << 10),
    90: Specs("H100", (9, 0), 132, 227 << 10),
}


class FakeDevice(StandInDevice):
    where = GPU

    def upload(self, size, parts):
        return torch.empty(size, dtype=torch.uint8, device=GPU)

    def download(self, values):
        assert values.device == GPU and values.dtype == torch.int32
        return lambda: np.zeros(tuple(values.shape), np.int32)


class OnlyTheGpu(TorchDispatchMode):
    """Fake tensors refuse whatever needs their values. This adds copies to or from the host, and indices on it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        devices = {leaf.device for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)}
        assert devices <= {GPU}, f"{operation} has tensors on {devices}"
        return result


class Pointer:
    """What Triton looks at in a tensor, to choose a variant of a kernel."""

    def __init__(self, tensor):
        assert tensor.device == GPU
        self.dtype, self._offset = tensor.dtype, tensor.storage_offset() * tensor.itemsize

    def data_ptr(self):
        return self._offset


class Compiler:
    """Stands in for Triton's driver, and compiles each launch in place of running it."""

    def __init__(self, capability):
        self.capability, self.kernels, run = capability, {}, triton.JITFunction.run

        def compile_only(function, *arguments, grid, warmup, **options):
            assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False)), grid
            arguments = [Pointer(value) if isinstance(value, torch.Tensor) else value for value in arguments]
            kernel = run(function, *arguments, grid=grid, warmup=True, **options)
            self.kernels[kernel.hash] = kernel

        self.installed = patch.object(triton.JITFunction, "run", compile_only)
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        # Triton keeps its kernels by device.
        return self.capability

    def get_current_stream(self, device):
        return 0


def start(name, dtype, specs, attention, kernels):
    """Self-tests need values, so the choices are made here."""
    dtype, _, quantize = dtype.partition("+")
    fields = PUBLISHED[name] | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
    model = models.describe(Config(Path("config.json"), fields), Rank())
    model = with_weights(model, rounded(model, quantize)) if quantize else model
    with (
        patch.object(selection, "choose_attention", lambda *_: selection.make_attention(attention, specs, None, [])),
        patch.object(selection, "choose_kernels", lambda *_: kernels),
        patch.object(graphs, "require_close", lambda *_: None),
        patch("text_gen.backends.torch.sampler.adjust.green_list", lambda *_: np.arange(9)),
    ):
        device, options = FakeDevice(specs, 60 << 30), GpuOptions(graph_sizes=(1, 8))
        loaded = native.load_native(model, lambda _: None, dtype, device, Collectives(), options)
        engine = Engine(loaded, Limits(16, model.vocabulary.size - 9, 8192, step_tokens=4112), [2], is_driver=True)
    assert loaded.graph_sizes == ([1, 8] if attention == "triton" else [])
    return engine


def run_steps(engine):
    demanding = replace(profiling.DEMANDING, watermark=None, allowed_token_ids=(2, 5), bad_words=((0, 5),))
    admissions = [
        Admit(slot, np.zeros(length, np.uint32), length, demanding if slot % 2 else SamplingParams())
        for slot, length in enumerate([4100, 17, *[3] * 9])
    ]
    copies = ids([(len(engine.cache_layout.groups) - 1, 0, 1)] if len(engine.pool_blocks) > 1 else [])
    # Each has rows, and how many drafts each row ends with.
    for rows, drafts in (
        ([(0, 0, 4096, SCORE)], 0),
        ([(1, 0, 17, SAMPLE | MASKED), *((slot, 0, 3, SAMPLE) for slot in range(2, 11))], 0),
        ([(0, 4096, 4, SCORE | SAMPLE), (1, 17, 1, SAMPLE)], 0),
        ([(0, 4100, 1, SAMPLE)], 0),
        ([(0, 4101, 1, SAMPLE), (1, 18, 1, SAMPLE | MASKED), (2, 3, 1, SAMPLE)], 0),
        ([(1, 19, 1, SAMPLE), *((slot, 3, 1, SAMPLE) for slot in range(3, 11))], 0),
        ([(0, 4102, 3, SAMPLE), (1, 20, 3, SAMPLE)], 2),
        ([(slot, 4, 6, SAMPLE) for slot in range(2, 11)], 5),
    ):
        slots, starts, counts, flags = ids(rows).T.copy()
        columns = ids([]).reshape(0, 4), slots, starts, counts, bytes(flags.tolist())
        drafted = ids([drafts] * len(rows) if drafts else []), ids([5] * drafts * len(rows))
        with OnlyTheGpu():
            engine.launch(Step(admissions, *columns, *drafted, copies, copies), lambda: [b"\xff"])
        admissions = []


def check_that_faults_show():
    x = torch.zeros(4, device=GPU)
    for fault in (x.tolist, x.cpu, x.nonzero, lambda: x[torch.tensor([1])], lambda: torch.tensor([1.0, 2.0]).to(GPU)):
        try:
            with OnlyTheGpu():
                fault()
        except Exception:
            continue
        raise AssertionError(f"{fault} went unnoticed")


def main(name, dtype, *capabilities):
    check_that_faults_show()
    run_steps(start(name, dtype, GPUS[90], "sdpa", Kernels()))
    for capability in map(int, capabilities):
        specs, compiler = GPUS[capability], Compiler(capability)
        with compiler.installed:
            engine = start(name, dtype, specs, "triton", selection.triton_kernels(specs))
            warmed = set(compiler.kernels)
            run_steps(engine)
        assert not (late := [kernel.name for key, kernel in compiler.kernels.items() if key not in warmed]), late
        for kernel in compiler.kernels.values():
            print(specs.name, kernel.name, kernel.metadata.shared)
            assert kernel.asm["cubin"] and kernel.metadata.shared <= specs.shared_bytes
            if (
                kernel.name in ("_attend", "_attend_latents", "_grouped_matmul", "_quantized_matmul")
                and "float32" not in dtype
            ):
                assert "mma" in kernel.asm["ptx"], "it does not use the tensor cores"


if __name__ == "__main__":
    with FakeTensorMode():
        main(*sys.argv[1:])
