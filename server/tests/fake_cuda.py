"""Runs the CUDA back end on tensors that claim to be on a GPU and hold nothing, so a model of any size will do.

It exits with an error if a step mixes devices, reads a value other than through a download, or launches a kernel that
the start has not. Kernels are compiled ahead of time, and must fit the GPU, spill no registers, and multiply on the
tensor cores. It prints the counts for a decode as JSON. It changes torch and Triton for good, so it is a program.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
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

from benchmarks.gpu.lora import random_layer
from benchmarks.gpu.published import PUBLISHED
from benchmarks.gpu.stored import quantized
from text_gen import models
from text_gen.backends.lora import slice_adapter
from text_gen.backends.torch import native, profiling, selection, self_tests, tuning
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.registry import REGISTRY, Kernels
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.checkpoint.config import Config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Admit, ImageInputs, ImageSpan, Limits, Step
from text_gen.layers.groupwise import Groupwise
from text_gen.layers.lora import Adapter
from text_gen.layers.split import Rank
from text_gen.options import GpuOptions
from text_gen.sampling.types import SamplingParams

GPU = torch.device("cuda", 0)
GPUS = {
    80: Specs("A100", (8, 0), 108, 163 << 10),
    89: Specs("L4", (8, 9), 58, 99 << 10),
    90: Specs("H100", (9, 0), 132, 227 << 10),
    100: Specs("B200", (10, 0), 148, 227 << 10),
}
ADAPTER_SLOTS, IMAGE_TOKEN = 3, 7
# What the steps have asked of the GPU.
COUNTS = Counter()
# The variants of kernels that have run since this was cleared, in graphs too.
LAUNCHED = set()


class FakeDevice(StandInDevice):
    where = GPU

    def upload(self, size, parts):
        COUNTS.update(uploads=1, uploaded_bytes=size)
        return torch.empty(size, dtype=torch.uint8, device=GPU)

    def write(self, target, values):
        assert target.device == GPU and target.is_contiguous() and target.shape == values.shape
        COUNTS.update(writes=1)

    def download(self, values):
        assert values.device == GPU and values.dtype == torch.int32
        COUNTS.update(downloads=1)
        return lambda: np.zeros(tuple(values.shape), np.int32)

    def capture(self, work):
        before = COUNTS["launches"]
        LAUNCHED.clear()
        with OnlyTheGpu():
            output = work()
        held, COUNTS["launches"] = COUNTS["launches"] - before, before
        variants = set(LAUNCHED)

        def replay():
            COUNTS.update(replays=1, launches_in_graphs=held)
            LAUNCHED.update(variants)

        return replay, output


class OnlyTheGpu(TorchDispatchMode):
    """Fake tensors refuse whatever needs their values. This adds copies to or from the host, and indices on it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        devices = {leaf.device for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)}
        assert devices <= {GPU}, f"{operation} has tensors on {devices}"
        if not operation.is_view and not re.match(r"prim|aten\.(\w*empty|_unsafe_view)", str(operation)):
            COUNTS.update(launches=1)
        return result


class Pointer:
    """What Triton looks at in a tensor, to choose a variant of a kernel."""

    def __init__(self, tensor):
        assert tensor.device == GPU
        self.dtype, self._offset = tensor.dtype, tensor.storage_offset() * tensor.itemsize

    def data_ptr(self):
        return self._offset


@dataclass
class Variant:
    """A kernel with its constants and types."""

    name: str
    build: partial
    # The shape of a product's tile of quantized weights, which is to stay in registers.
    widened_tile: str | None
    # Autotuning passes over a later candidate that does not fit.
    is_optional: bool = True

    @cached_property
    def kernel(self):
        return self.build()

    def faults(self, specs):
        kernel = self.kernel
        if kernel.metadata.shared > specs.shared_bytes:
            return [] if self.is_optional else [f"needs {kernel.metadata.shared} bytes of shared memory"]
        faults = [f"spills {spilled} bytes of registers"] if (spilled := self._spilled_bytes()) else []
        # Products of float32 stay off the tensor cores, which would round them.
        if re.search(r"tt\.dot.*: tensor<[\dx]+x(?!f32)[a-z]", kernel.asm["ttir"]) and "mma" not in kernel.asm["ptx"]:
            faults.append("does not use the tensor cores")
        if self.widened_tile and specs.capability == (9, 0):
            # Blackwell's tensor cores take nothing from registers. Before Hopper, most forms get a layout that
            # `word_order` does not suit, which docs/gpu.md admits.
            loop = re.split(r"tt\.dot |warp_group_dot ", kernel.asm["ttgir"])[0].rpartition("scf.for")[2]
            if re.search(rf"ttg\.(convert_layout|local_alloc) .*tensor<{self.widened_tile}xb?f16", loop):
                faults.append("passes widened weights through shared memory")
        return faults

    def _spilled_bytes(self):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        return int(re.search(r"STACK:(\d+)", usage)[1])


class Compiler:
    """Stands in for Triton's driver and for autotuning. It notes each launch's variant, to be compiled later."""

    def __init__(self, capability):
        self.capability, self.variants, self.tuned = capability, {}, set()
        self._is_optional = False
        triton.runtime.driver.set_active(self)

    @property
    def kernels(self):
        return {key: variant.kernel for key, variant in self.variants.items()}

    @property
    @contextmanager
    def installed(self):
        run, compile_now = triton.JITFunction.run, triton.JITFunction._do_compile

        def launch(function, *arguments, grid, warmup, **options):
            assert all(0 < size < limit for size, limit in zip(grid, (2**31, 2**16, 2**16), strict=False)), grid
            COUNTS.update(launches=1)
            arguments = [Pointer(value) if isinstance(value, torch.Tensor) else value for value in arguments]
            return run(function, *arguments, grid=grid, warmup=True, **options)

        def note(function, key, signature, device, constants, options, *rest):
            named = {function.arg_names[path[0]]: value for path, value in constants.items()}
            values = ", ".join(f"{name}={value}" for name, value in named.items() if value is not None)
            name = f"{function.__name__}({values}, warps={options.num_warps}, stages={options.num_stages})"
            build = partial(compile_now, function, key, signature, device, constants, options, *rest)
            is_widened = (
                "STAGES" in named and isinstance(form := named.get("FORM"), Groupwise) and not form.scattered_blocks
            )
            tile = f"{named['TILE_OUTPUTS']}x{named['TILE_INPUTS']}" if is_widened else None
            self.variants.setdefault((function, key), Variant(name, build, tile)).is_optional &= self._is_optional
            LAUNCHED.add((function, key))

        with (
            patch.multiple(triton.JITFunction, run=launch, _do_compile=note),
            patch.object(tuning, "fastest", self._fastest),
        ):
            yield

    def _fastest(self, specs, key, candidates, run):
        if len(candidates) > 1 and key not in self.tuned:
            self.tuned.add(key)
            with patch.object(self, "_is_optional", True):
                for candidate in candidates[1:]:
                    run(candidate)
        return candidates[0]

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        # Triton keeps its kernels by device.
        return self.capability

    def get_current_stream(self, device):
        return 0


def start(arguments, specs, attention):
    """Self-tests launch their kernels, but have no values to compare."""
    (dtype, _, quantize), int8_cache, rank = arguments.dtype.partition("+"), arguments.int8_cache, arguments.lora_rank
    fields = PUBLISHED[arguments.model] | {"num_hidden_layers": 2, "max_position_embeddings": 8192}
    model = models.describe(Config(Path("config.json"), fields), Rank())
    model = quantized(model, quantize) if quantize else model
    kernels = selection.triton_kernels(specs) if attention == "triton" else Kernels()

    def choose_kernels(shapes, dtype, device):
        for reference in kernels.replacements:
            for case in REGISTRY[reference].cases(shapes):
                kernels.test(reference, FakeSelfTests(device, dtype), *case)
        return kernels

    with (
        without_comparisons(),
        patch.object(selection, "choose_kernels", choose_kernels),
        patch.object(selection, "SelfTests", FakeSelfTests),
        patch.object(Packed, "_are_whole_blocks", lambda *_: True),
        patch("text_gen.backends.torch.sampler.adjuster.green_list", lambda *_: np.arange(9)),
    ):
        device, options = FakeDevice(specs, 60 << 30), GpuOptions(attention, graph_sizes=(1, 8))
        loaded = native.load_native(
            model, lambda weights: weights.sort_by_block(), dtype, device, Collectives(), options, int8_cache=int8_cache
        )
        # With DeepStack's features, for a model that takes them.
        images = ImageInputs(IMAGE_TOKEN, 2 * model.vocabulary.embedding.inputs) if arguments.images else None
        limits = Limits(16, model.vocabulary.size - 9, 8192, None, 4112, ADAPTER_SLOTS * bool(rank), rank, images)
        engine = Engine(loaded, limits, [2], is_driver=True)
    if rank:
        head = model.vocabulary.head.pieces[0].linear
        adapter = Adapter({head.name: random_layer(np.random.default_rng(0), head.outputs, head.inputs, rank)})
        with OnlyTheGpu():
            loaded.load_adapter(1, slice_adapter(adapter, model, {}))
    assert loaded.graph_sizes == ([1, 8] if attention == "triton" else [])
    return engine, limits


class FakeSelfTests(self_tests.SelfTests):
    def values(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device=GPU)


def without_comparisons():
    stack, compare = ExitStack(), self_tests.require_close
    for name, module in list(sys.modules.items()):
        if name.startswith("text_gen") and getattr(module, "require_close", None) is compare:
            stack.enter_context(patch.object(module, "require_close", lambda *_: None))
    return stack


def run_steps(engine, limits):
    for adapter_slots in {0, limits.adapter_slots}:
        run_text(engine, adapter_slots)
    if limits.images:
        run_images(engine, limits)


def run_text(engine, adapter_slots):
    demanding = replace(profiling.DEMANDING, watermark=None, allowed_token_ids=(2, 5), bad_words=((0, 5),))
    admissions = [
        Admit(
            slot,
            np.zeros(length, np.uint32),
            length,
            demanding if slot % 2 else SamplingParams(),
            in_turn(slot, adapter_slots),
        )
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


def in_turn(slot, adapter_slots):
    return (slot + 1) % (adapter_slots + 1)


def run_images(engine, limits):
    """Large images and the smallest, each beside text and a decode."""
    for lengths in ((256, 280), (2,)):
        prompt, spans = [1], []
        for length in lengths:
            spans.append(ImageSpan(len(prompt), length, 2))
            prompt += [IMAGE_TOKEN] * length + [1] * 3
        admission = Admit(0, ids(prompt), len(prompt), SamplingParams(), in_turn(0, limits.adapter_slots), spans)
        columns = ids([]).reshape(0, 4), ids([0, 2]), ids([0, 3]), ids([len(prompt), 1]), bytes([SAMPLE] * 2)
        embeddings = np.zeros((sum(lengths), limits.images.row_width), np.float32)
        COUNTS.clear()
        with OnlyTheGpu():
            engine.launch(Step([admission], *columns, image_embeddings=embeddings), list)
        assert COUNTS["uploads"] == 1 and COUNTS["uploaded_bytes"] > embeddings.nbytes, COUNTS


def count_decode(engine, adapter_slots=0):
    """For eight greedy requests, after `run_steps`."""
    slots, no_edits = ids(range(8)), ids([]).reshape(0, 4)
    admissions = [
        Admit(slot, np.zeros(1000, np.uint32), 1000, SamplingParams(), in_turn(slot, adapter_slots))
        for slot in range(8)
    ]
    for start in (999, 1000):
        COUNTS.clear()
        with OnlyTheGpu():
            engine.launch(Step(admissions, no_edits, slots, ids([start] * 8), ids([1] * 8), bytes([SAMPLE] * 8)), list)
        admissions = []
    return dict(COUNTS)


def check_that_faults_show():
    x = torch.zeros(4, device=GPU)
    for fault in (x.tolist, x.cpu, x.nonzero, lambda: x[torch.tensor([1])], lambda: torch.tensor([1.0, 2.0]).to(GPU)):
        try:
            with OnlyTheGpu():
                fault()
        except Exception:
            continue
        raise AssertionError(f"{fault} went unnoticed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=PUBLISHED)
    parser.add_argument("dtype", help="such as bfloat16, bfloat16+int4 or float16+Q4_K_M")
    parser.add_argument("capabilities", nargs="*", type=int, choices=GPUS, help="plain torch runs the steps first")
    parser.add_argument("--compile", choices=["none", "steps", "all"], default="steps", help="all has every candidate")
    parser.add_argument("--int8-cache", action="store_true")
    parser.add_argument("--lora-rank", type=int, default=0, help="also runs the steps with adapters")
    parser.add_argument("--images", action="store_true")
    arguments, faults = parser.parse_args(), []
    check_that_faults_show()
    run_steps(*start(arguments, GPUS[90], "sdpa"))
    for capability in arguments.capabilities:
        specs, compiler = GPUS[capability], Compiler(capability)
        with compiler.installed:
            engine, limits = start(arguments, specs, "triton")
            warmed, tuned = set(compiler.variants), set(compiler.tuned)
            LAUNCHED.clear()
            run_steps(engine, limits)
            counts = {"decode": count_decode(engine)}
            if limits.adapter_slots:
                counts["decode with adapters"] = count_decode(engine, limits.adapter_slots)
        faults += [f"{specs.name}: {key} is not tuned during the start" for key in compiler.tuned - tuned]
        for key, variant in compiler.variants.items():
            own = [] if key in warmed else ["is not compiled during the start"]
            if arguments.compile == "all" or (arguments.compile == "steps" and key in LAUNCHED):
                own += variant.faults(specs)
            faults += [f"{specs.name}: {variant.name} {fault}" for fault in own]
        modules = sorted({function.__module__.rpartition(".")[2] for function, _ in LAUNCHED})
        print(json.dumps({"gpu": specs.name, "variants": len(warmed), "modules": modules} | counts))
    return "\n".join(faults) or None


if __name__ == "__main__":
    # The references widen integers a stretch at a time, and each operation on fake tensors is slow.
    with (
        FakeTensorMode(),
        patch("text_gen.backends.torch.packed.STRETCH_VALUES", 1 << 40),
        patch("text_gen.backends.torch.fp8._STRETCH_VALUES", 1 << 40),
    ):
        sys.exit(main())
