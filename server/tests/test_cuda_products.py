"""Triton's matrix products in its interpreter, against plain torch."""

import numpy as np
import pytest
import torch
from test_cuda_forms import all_forms

from benchmarks.gpu import stored
from benchmarks.gpu.checking import choosing
from benchmarks.gpu.products import random_matrix
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.inputs import change_inputs
from text_gen.backends.torch.kernels.matmul import multiply_in_tiles
from text_gen.backends.torch.kernels.matmul_tilings import Tiling, most_splits, tilings
from text_gen.backends.torch.kernels.widening import widen_matrix
from text_gen.backends.torch.matrices import MixedMatrix, Part
from text_gen.backends.torch.ops import TUNED_ROWS, matmul
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import Mismatch, SelfTests, require_close
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import LinearWeights
from text_gen.layers.forms import Floats, Fp8, Fp8Rows, Integers
from text_gen.layers.weights import ClampedSwiglu

DEVICE = StandInDevice()
H100 = DEVICE.specs._replace(processors=132)
thorough = pytest.mark.thorough
FORMS = {
    "floats": Floats(),
    "int8": Integers(8),
    "int4": Integers(4),
    "fp8 by row": Fp8(),
    "fp8 by group": Fp8(grouped=True),
    "fp8 by block": Fp8(128, grouped=True),
}
NARROW = list(FORMS)[1:]


@pytest.fixture(params=["bfloat16", pytest.param("float16", marks=thorough), pytest.param("float32", marks=thorough)])
def tests(request):
    return SelfTests(DEVICE, getattr(torch, request.param))


def fp8_rows(form, outputs, inputs):
    """With every code but those for NaN."""
    random = np.random.default_rng(0)
    codes = (random.integers(0, 127, (outputs, inputs)) + 128 * random.integers(0, 2, (outputs, inputs))).astype("u1")
    scales = random.uniform(1e-4, 1e-3, form.scale_shape(outputs, inputs)).astype(np.float32)
    return Fp8Rows(codes, scales.repeat(form.block_outputs, 0))


def matrix(tests, name, outputs, inputs):
    if name not in FORMS:
        return random_matrix(name, outputs, inputs, DEVICE)
    form, floats = FORMS[name], tests.values(outputs, inputs) / inputs**0.5
    if isinstance(form, Floats):
        return floats
    if isinstance(form, Fp8):
        weight = Float8.empty((outputs, inputs), form, DEVICE.where)
        weight.copy_rows([fp8_rows(form, outputs, inputs)])
        return weight
    return Quantized.of(floats, form.bits)


@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by block"])
def test_fp8_weights_keep_their_values(name):
    held = matrix(SelfTests(DEVICE, torch.float32), name, 256, 301).to(torch.float32)
    np.testing.assert_array_equal(held.cpu(), fp8_rows(FORMS[name], 256, 301).widened())


@pytest.mark.parametrize("name", NARROW)
def test_a_matrix_is_widened_as_torch_does_it(tests, name):
    weight = matrix(tests, name, 128 if name == "fp8 by block" else 11, 601)
    expected = (weight.held() if isinstance(weight, Quantized) else weight.to(torch.float32)).to(tests.dtype)
    actual = widen_matrix(weight, tests.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*FORMS, *all_forms("Q5_K", "Q8_0", "nvfp4", "awq")])
@pytest.mark.parametrize(
    ("inputs", "tiling", "gating"),
    [
        (768, Tiling(16, 64, 256, 3, splits=2), "silu"),
        (301, Tiling(16, 64, 64, 3), None),
        pytest.param(320, Tiling(16, 64, 256, 3), None, marks=thorough),
    ],
)
def test_a_product_in_tiles(tests, name, inputs, tiling, gating):
    outputs = 128 if name == "fp8 by block" else 70
    own, x = LinearWeights(matrix(tests, name, outputs, inputs), tests.values(outputs)), tests.values(3, inputs)
    actual = multiply_in_tiles(change_inputs(x, own.weight), own.weight, own.bias, gating, tiling)
    require_close(actual, matmul(x, own, gating))


@pytest.mark.parametrize(("rows", "gating"), [(2, "silu"), pytest.param(TUNED_ROWS[-1] + 1, None, marks=thorough)])
def test_a_matrix_of_several_forms(tests, rows, gating):
    runs = {"act-order": slice(0, 24), "floats": slice(24, 33), "Q6_K": slice(33, 33), "fp8 by row": slice(33, 50)}
    parts = [Part(matrix(tests, name, own.stop - own.start, 160), own) for name, own in runs.items()]
    weight, bias, x = MixedMatrix(tuple(parts), (50, 160)), tests.values(50), tests.values(rows, 160)
    expected = matmul(x, LinearWeights(weight.to(tests.dtype), bias), gating)
    for kernel in (matmul, triton_kernels(DEVICE.specs)[matmul]):
        require_close(kernel(x, LinearWeights(weight, bias), gating), expected)


def test_split_products_leave_nothing_behind_for_the_next(tests):
    own, gating = LinearWeights(matrix(tests, "floats", 70, 512)), ClampedSwiglu(1.702, 0.8)
    for rows, splits in ((19, 3), (2, 8), (17, 2)):
        x = tests.values(rows, 512)
        actual = multiply_in_tiles(x, own.weight, None, gating, Tiling(16, 64, 64, 3, splits=splits))
        require_close(actual, matmul(x, own, gating))


@pytest.mark.parametrize("name", ["floats", "int4", "fp8 by row"])
def test_the_self_test_passes(tests, name):
    triton_kernels(DEVICE.specs).test(matmul, tests, LinearWeights(matrix(tests, name, 40, 72)), "silu")


def test_the_self_test_sees_a_winner_that_leaves_what_another_candidate_wrote():
    tests, tuned = SelfTests(StandInDevice(H100._replace(can_time=True)), torch.float32), {}

    def writes_only_while_tuning(x, *rest):
        return tuned.setdefault(len(x), matmul(x, *rest))

    with pytest.raises(Mismatch):
        Kernels({matmul: writes_only_while_tuning}).test(matmul, tests, LinearWeights(tests.values(8, 8)), None)


@pytest.mark.parametrize("name", ["nvfp4", "fp8 by group"])
def test_a_long_prompt(tests, name):
    own, x = LinearWeights(matrix(tests, name, 9, 150), tests.values(9)), tests.values(TUNED_ROWS[-1] + 1, 150)
    require_close(triton_kernels(DEVICE.specs)[matmul](x, own, None), matmul(x, own, None))


@thorough
@pytest.mark.parametrize("name", ["floats", "Q6_K", "awq", "act-order-shard", "fp8 by block"])
def test_every_candidate(name):
    tests, kernel = SelfTests(DEVICE, torch.bfloat16), triton_kernels(DEVICE.specs._replace(processors=2))[matmul]
    own = LinearWeights(matrix(tests, name, 128, 512))
    for rows in (1, 17, 33, 65):
        x, index, most = tests.values(rows, 512), 0, 1
        while index < most:
            with choosing(index) as choice:
                require_close(kernel(x, own, None), matmul(x, own, None))
            index, most = index + 1, choice.most


@pytest.mark.parametrize("form", [Floats(), Fp8(), stored.FORMS["Q8_0"], stored.FORMS["awq"]], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096)])
def test_a_candidate_keeps_most_of_the_gpu_busy(form, outputs, inputs):
    for rows in TUNED_ROWS[:4]:
        tiled = [own for own in tilings(H100, rows, outputs, inputs, form, 2) if own]
        assert max(outputs // own.outputs * own.splits for own in tiled) >= 128
        assert all(own.splits <= most_splits(own) for own in tiled)


def test_long_prompts_go_to_cublas_unless_the_widened_matrix_is_huge():
    assert tilings(H100, None, 28672, 4096, stored.FORMS["awq"], 2) == (None,)
    assert None not in tilings(H100, None, 262144, 5376, stored.FORMS["Q8_0"], 2)
