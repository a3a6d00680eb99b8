"""The checks that need a process of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.stored import FORMS

HERE = Path(__file__).parent
# Compiling takes minutes on busy cores.
SECONDS = 900
pytestmark = pytest.mark.timeout(SECONDS + 10)
TARGETS = [("float16", "80"), ("bfloat16", "89"), ("bfloat16", "90"), ("bfloat16", "100")]


def run(*arguments, interpret=False):
    path = os.pathsep.join([str(HERE.parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def on_fake_gpus(*arguments):
    return [json.loads(line) for line in run(HERE / "fake_cuda.py", *arguments).splitlines()]


def assert_decodes_cheaply(counts, most_in_graphs, adapter_bytes=0):
    """A step of eight rows with 1,000 tokens each, through two layers."""
    assert (counts["uploads"], counts["replays"], counts["downloads"]) == (1, 1, 1)
    assert counts["uploaded_bytes"] <= 4096 + adapter_bytes
    assert counts["launches"] <= 40 and counts["launches_in_graphs"] <= most_in_graphs


def test_on_a_fake_gpu_no_step_waits_and_its_kernels_compile():
    [report] = on_fake_gpus("mixtral", "bfloat16", "90")
    assert {"attention", "experts", "rotary", "routing", "rowwise"} <= set(report["modules"])
    assert_decodes_cheaply(report["decode"], 60)


@pytest.mark.thorough
def test_a_dense_decode_takes_few_launches_and_bytes():
    [report] = on_fake_gpus("llama-3-8b", "bfloat16", "90", "--compile=none")
    assert_decodes_cheaply(report["decode"], 60)


@pytest.mark.thorough
@pytest.mark.parametrize("capability", ["80", "89", "90", "100"])
@pytest.mark.parametrize(
    ("model", "dtype", "module"),
    [
        ("llama-3-8b", "bfloat16", "attention"),
        ("mixtral", "bfloat16", "experts"),
        ("mixtral", "bfloat16+int4", "matmul"),
    ],
)
def test_every_candidate_compiles_without_spills(model, dtype, module, capability):
    [report] = on_fake_gpus(model, dtype, capability, "--compile=all")
    assert module in report["modules"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "dtype", "capabilities", "module"),
    [
        ("mixtral", "float32", "89", "experts"),
        ("mixtral", "float32+int8", "89", "matmul"),
        ("bloom-3b", "float16+int8", "89", "matmul"),
        ("llama-3-8b", "bfloat16+w4a16", "90", "matmul"),
        ("llama-3-8b", "bfloat16+Q4_K_M", "90", "widening"),
        ("gpt-oss-20b", "bfloat16+mxfp4", "90", "experts"),
        ("mixtral", "bfloat16+unlike-experts", "90", "experts"),
        ("llama-3-8b", "bfloat16+fp8", "89 90", "matmul"),
        ("llama-3-8b", "bfloat16+fp8-blocks", "90 100", "matmul"),
        ("bloom-3b", "float16", "80", "attention"),
        ("gemma-2-9b", "bfloat16", "89 90", "attention"),
        ("lfm2-1.2b", "bfloat16", "89", "convolution"),
        ("qwen3-30b", "bfloat16", "89 100", "experts"),
        ("qwen3-30b", "bfloat16+fp8-blocks", "90", "experts"),
        ("gpt-oss-20b", "bfloat16", "90", "experts"),
        ("glm-4.5", "bfloat16", "90", "routing"),
        ("qwen3.5-4b", "bfloat16", "80 89 90 100", "chunked_scan"),
        ("nemotron-h-56b", "bfloat16", "89 90", "chunked_scan"),
        ("deepseek-v3", "bfloat16", "89 90 100", "latent"),
        ("deepseek-v3", "float32", "89", "latent"),
    ],
)
def test_on_fake_gpus_other_shapes_compile_and_fit(model, dtype, capabilities, module):
    reports = on_fake_gpus(model, dtype, *capabilities.split())
    assert [module in report["modules"] for report in reports] == [True] * len(capabilities.split())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "dtype", "capabilities"),
    [("llama-3-8b", "bfloat16", "80 90"), ("bloom-3b", "float16", "89"), ("deepseek-v3", "bfloat16", "90")],
)
def test_on_fake_gpus_an_8_bit_cache_compiles_and_fits(model, dtype, capabilities):
    reports = on_fake_gpus(model, dtype, *capabilities.split(), "--int8-cache")
    assert ["attention" in report["modules"] for report in reports] == [True] * len(capabilities.split())


@pytest.mark.thorough
def test_adapters_add_nothing_to_a_decode_without_one_and_little_to_one_with():
    [plain], [report] = (
        on_fake_gpus("llama-3-8b", "bfloat16", "90", "--compile=none", f"--lora-rank={rank}") for rank in (0, 16)
    )
    assert report["decode"] == plain["decode"] and "low_rank" not in plain["modules"]
    # Two launches for each of a layer's four products and one for its gate, and the embedding's.
    most_in_graphs = plain["decode"]["launches_in_graphs"] + 2 * 9 + 20
    # Eight slots and three tiles of 17 int32, for the layers and again for the output head.
    assert_decodes_cheaply(report["decode with adapters"], most_in_graphs, adapter_bytes=2 * 4 * (8 + 3 * 17))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "dtype", "capabilities", "rank"),
    [
        ("llama-3-8b", "bfloat16", "80 89 90 100", 16),
        ("bloom-3b", "float16+int8", "89", 5),
        ("mixtral", "float32", "89", 8),
        ("qwen3.5-4b", "bfloat16", "90", 256),
        ("deepseek-v3", "bfloat16", "90", 64),
    ],
)
def test_on_fake_gpus_adapters_compile_and_fit(model, dtype, capabilities, rank):
    reports = on_fake_gpus(model, dtype, *capabilities.split(), f"--lora-rank={rank}")
    assert ["low_rank" in report["modules"] for report in reports] == [True] * len(capabilities.split())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "capabilities", "flag"),
    [
        ("gemma-3-12b", "89 90", "--compile=steps"),
        ("gemma-3-27b", "80 90 100", "--compile=steps"),
        ("gemma-3-27b", "80 90", "--int8-cache"),
        ("qwen3-vl-8b", "90", "--lora-rank=16"),
    ],
)
def test_on_fake_gpus_images_take_one_upload_and_their_attention_compiles(model, capabilities, flag):
    reports = on_fake_gpus(model, "bfloat16", *capabilities.split(), "--images", flag)
    assert ["attention" in report["modules"] for report in reports] == [True] * len(capabilities.split())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "capability", "names"),
    [(*target, list(FORMS)[index::4]) for index, target in enumerate(TARGETS)],
    ids=[capability for _, capability in TARGETS],
)
def test_every_stored_form_compiles_and_fits(dtype, capability, names):
    """Each GPU gets a quarter of the forms."""
    assert run(HERE / "compile_forms.py", dtype, capability, *names).split() == names


@pytest.mark.parametrize("stage", ["kernels", "models"])
def test_a_check_for_a_gpu_runs_without_one_or_the_native_module(stage):
    absent = "sys.modules.update(dict.fromkeys(['text_gen._native', 'grpc']))"
    program = f"import runpy, sys; {absent}; runpy.run_module('benchmarks.gpu.stage', run_name='__main__')"
    records = [json.loads(line) for line in run("-c", program, stage, ".", "--tiny", interpret=True).splitlines()]
    assert records and [record for record in records if not record["passed"]] == []
