"""Single steps of the engine, with no router: the time on the host and on the GPU, and a profile by kernel."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.lora import random_layer
from benchmarks.gpu.shape import LLAMA_3_8B, TINY
from text_gen import models
from text_gen.backends.lora import slice_adapter
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.native import load_native
from text_gen.backends.torch.weights import Weights
from text_gen.checkpoint.config import Config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, Admit, Limits, Step, StepResult
from text_gen.layers.lora import Adapter
from text_gen.layers.split import Rank
from text_gen.layers.weights import linears
from text_gen.options import GpuOptions
from text_gen.sampling.types import SamplingParams


class Row(NamedTuple):
    cached: int
    new: int = 1
    adapter_slot: int = 0


Rows = Sequence[Row]
STEPS: dict[str, Rows] = {
    "1 decode": [Row(200)],
    "16 decodes": [Row(200)] * 16,
    "16 decodes on 16 adapters": [Row(200, 1, slot) for slot in range(1, 17)],
    "64 decodes": [Row(200)] * 64,
    "256 decodes": [Row(200)] * 256,
    "a prompt of 128 and 32 decodes": [Row(0, 128), *[Row(200)] * 32],
    "a prompt of 4096": [Row(0, 4096)],
    "a prompt of 4096 on an adapter": [Row(0, 4096, 1)],
}
_TINY_STEPS: dict[str, Rows] = {"a prompt of 3 and a decode on an adapter": [Row(0, 3), Row(2, 1, 1)]}
_LORA_RANK = 16
_KERNELS_SHOWN = 12


def measure(device: GpuDevice, tiny: bool) -> Iterator[dict[str, object]]:
    shape, steps = (TINY, _TINY_STEPS) if tiny else (LLAMA_3_8B, STEPS)
    engine = start(device, shape.config, steps)
    for name, rows in steps.items():
        work = {
            "bytes": shape.step_bytes(sum(row.cached for row in rows)),
            "flops": sum(shape.flops(row.new, row.cached) for row in rows),
        }
        yield {"name": name, **work, **time_step(engine, rows, 2 if tiny else 12)}
    # Last, since launches stay slower once the profiler has run.
    for name, rows in steps.items():
        yield {"name": f"profile of {name}", "detail": kernel_times(engine, rows)}


def start(device: GpuDevice, config: dict[str, object], steps: dict[str, Rows]) -> Engine:
    model = models.describe(Config(Path("config.json"), config), Rank())
    backend = load_native(model, _randomize, device.choose_dtype("bfloat16", None), device, Collectives(), GpuOptions())
    slots, block = max(map(len, steps.values())), backend.cache_layout.block_size
    cached = max(sum(row.cached + row.new + block for row in rows) for rows in steps.values())
    tokens = max(sum(row.new for row in rows) for rows in steps.values())
    adapters = max(row.adapter_slot for rows in steps.values() for row in rows)
    limits = Limits(slots, model.vocabulary.size, None, cached, tokens + slots, adapters, _LORA_RANK)
    engine, random = Engine(backend, limits, [], is_driver=True), np.random.default_rng(0)
    layers = {own.name: random_layer(random, own.outputs, own.inputs, _LORA_RANK) for own in linears(model.layers)}
    # Each slot has a copy of its own to read, so the same values take as long as different ones.
    weights = slice_adapter(Adapter(layers), model, {})
    for slot in range(1, adapters + 1):
        backend.load_adapter(slot, weights)
    return engine


def time_step(engine: Engine, rows: Rows, repeats: int) -> dict[str, object]:
    """With two steps in flight, as the router keeps them."""
    launch, launches, ends = _admit(engine, rows), [], []
    wait = launch()
    for _ in range(repeats):
        began, earlier, wait = time.perf_counter(), wait, launch()
        launches.append(time.perf_counter() - began)
        earlier()
        ends.append(time.perf_counter())
    wait()
    return {
        "microseconds": 1e6 * float(np.median(np.diff(ends))),
        "host_microseconds": 1e6 * statistics.median(launches),
    }


def kernel_times(engine: Engine, rows: Rows) -> str:
    launch = _admit(engine, rows)
    with profile(activities=[ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU]) as trace:
        launch()()
    counts: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in trace.events():
        if event.device_time:
            counts[event.name] += 1
            times[event.name] += event.device_time
    lines = [f"{own:9.0f} us {counts[name]:4} x {name[:90]}" for name, own in times.most_common(_KERNELS_SHOWN)]
    return "\n".join([f"{counts.total()} kernels and copies take {times.total():.0f} us", *lines])


def _admit(engine: Engine, rows: Rows) -> Callable[[], Callable[[], StepResult]]:
    """Returns what launches the same step again."""
    starts, counts, _ = np.array(rows, np.uint32).T.copy()
    slots, random, layout = np.arange(len(rows), dtype=np.uint32), np.random.default_rng(0), engine.cache_layout
    admissions, entries = [], []
    for slot, length in enumerate((starts + counts).tolist()):
        prompt = random.integers(100, size=length, dtype=np.uint32)
        admissions.append(Admit(slot, prompt, length, SamplingParams(), rows[slot].adapter_slot))
        entries += [(slot, 0, index) for index in range(-(-length // layout.block_size))]
    edits, flags = np.c_[entries, : len(entries)].astype(np.uint32), bytes([SAMPLE] * len(rows))
    engine.launch(Step(admissions, edits, slots, starts, counts, flags), list)()
    return partial(engine.launch, Step([], edits[:0], slots, starts, counts, flags), list)


def _randomize(weights: Weights) -> None:
    for product in weights.linears.values():
        assert isinstance(product.weight, torch.Tensor)
        product.weight.normal_(std=0.02)
    for norm in weights.norms.values():
        norm.weight.fill_(1)
