"""The checks that need a process of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = {"_add_norm", "_gate", "_rotate_and_cache", "_attend", "_join_splits", "_exponential_noise", "_threshold"}
# Compiling takes minutes on busy cores.
SECONDS = 900
pytestmark = pytest.mark.timeout(SECONDS + 10)


def run(*arguments, interpret=False):
    path = os.pathsep.join([str(HERE.parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("model", "dtype", "capabilities"),
    [
        ("mixtral", "bfloat16", "90"),
        thorough("mixtral", "bfloat16", "80 89"),
        thorough("llama-3-8b", "bfloat16", "80 89 90"),
        thorough("mixtral", "float32", "89"),
        thorough("mixtral", "bfloat16+int4", "80 89 90"),
        thorough("mixtral", "float32+int8", "89"),
        thorough("bloom-3b", "float16+int8", "89"),
        thorough("gemma-2-9b", "bfloat16", "89 90"),
        thorough("lfm2-1.2b", "bfloat16", "89"),
        thorough("qwen3-30b", "bfloat16", "89"),
        thorough("gpt-oss-20b", "bfloat16", "90"),
        thorough("glm-4.5", "bfloat16", "90"),
        thorough("qwen3.5-4b", "bfloat16", "89 90"),
        thorough("nemotron-h-56b", "bfloat16", "89"),
        thorough("bloom-3b", "float16", "80"),
    ],
)
def test_on_fake_gpus_no_step_waits_and_every_kernel_compiles_and_fits(model, dtype, capabilities):
    compiled = set(re.findall(r" (_\w+) ", run(HERE / "fake_cuda.py", model, dtype, *capabilities.split())))
    unused = {"bloom-3b": {"_gate"}, "nemotron-h-56b": {"_gate"}}.get(model, set())
    assert compiled >= KERNELS - unused
    assert ({"_convolve", "_scan", "_group_norm"} <= compiled) == (model in ("qwen3.5-4b", "nemotron-h-56b"))
    assert ({"_route", "_grouped_matmul"} <= compiled) == (model in ("mixtral", "qwen3-30b", "gpt-oss-20b", "glm-4.5"))
    assert ("_quantized_matmul" in compiled) == ("+" in dtype)


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "capabilities"), [("bfloat16", "89 90"), ("float32", "89")])
def test_latent_attention_on_fake_gpus(dtype, capabilities):
    output = run(HERE / "fake_cuda.py", "deepseek-v3", dtype, *capabilities.split())
    assert {"_attend_latents", "_join_latents"} <= set(output.split())


@pytest.mark.parametrize("stage", ["kernels", "models"])
def test_a_check_for_a_gpu_runs_without_one_or_the_native_module(stage):
    absent = "sys.modules.update(dict.fromkeys(['text_gen._native', 'grpc']))"
    program = f"import runpy, sys; {absent}; runpy.run_module('benchmarks.gpu.stage', run_name='__main__')"
    records = [json.loads(line) for line in run("-c", program, stage, ".", "--tiny", interpret=True).splitlines()]
    assert records and [record for record in records if not record["passed"]] == []
