"""Triton's matrix products in its interpreter, against plain torch."""

import numpy as np
import pytest
import torch

from benchmarks.gpu.checking import choosing
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.kernels.matmul import multiply_in_tiles
from text_gen.backends.torch.kernels.matmul_tilings import Tiling, most_splits, tilings
from text_gen.backends.torch.kernels.widening import widen_matrix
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
    "stored int8": Integers(8, rotated=False),
    "stored int4": Integers(4, rotated=False),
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
    form, floats = FORMS[name], tests.values(outputs, inputs) / inputs**0.5
    if isinstance(form, Floats):
        return floats
    if isinstance(form, Fp8):
        weight = Float8.empty((outputs, inputs), form, DEVICE.where)
        weight.copy_rows([fp8_rows(form, outputs, inputs)])
        return weight
    if form.rotated:
        return Quantized.of(floats, form.bits)
    weight = Quantized.empty((outputs, inputs), form, DEVICE.where)
    weight.levels.copy_(torch.from_numpy(tests.random.integers(-128, 128, weight.levels.shape)))
    weight.scales.copy_(tests.values(*weight.scales.shape) / 2**form.bits / 8)
    weight.input_scales.fill_(1)
    return weight


def rotated(x, weight):
    return weight.rotate(x) if isinstance(weight, Quantized) else x


@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by block"])
def test_fp8_weights_keep_their_values(name):
    held = matrix(SelfTests(DEVICE, torch.float32), name, 256, 301).to(torch.float32)
    np.testing.assert_array_equal(held.cpu(), fp8_rows(FORMS[name], 256, 301).widened())


@pytest.mark.parametrize("name", NARROW)
def test_a_matrix_is_widened_as_torch_does_it(tests, name):
    weight = matrix(tests, name, 128 if name == "fp8 by block" else 11, 601)
    expected = (weight.held() if isinstance(weight, Quantized) else weight.to(torch.float32)).to(tests.dtype)
    actual = widen_matrix(weight, expected.shape[1], tests.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("inputs", "tiling", "gating"),
    [(768, Tiling(16, 64, 256, 3, splits=2), "silu"), (301, Tiling(16, 64, 64, 3), None)],
)
def test_a_product_in_tiles(tests, name, inputs, tiling, gating):
    outputs = 128 if name == "fp8 by block" else 70
    own, x = LinearWeights(matrix(tests, name, outputs, inputs), tests.values(outputs)), tests.values(3, inputs)
    require_close(multiply_in_tiles(rotated(x, own.weight), own, gating, tiling), matmul(x, own, gating))


def test_split_products_leave_nothing_behind_for_the_next(tests):
    own, gating = LinearWeights(matrix(tests, "floats", 70, 512)), ClampedSwiglu(1.702, 0.8)
    for rows, splits in ((19, 3), (2, 8), (17, 2)):
        x = tests.values(rows, 512)
        require_close(multiply_in_tiles(x, own, gating, Tiling(16, 64, 64, 3, splits=splits)), matmul(x, own, gating))


@pytest.mark.parametrize("name", ["floats", "int4", "fp8 by row"])
def test_the_self_test_passes(tests, name):
    triton_kernels(DEVICE.specs).test(matmul, tests, LinearWeights(matrix(tests, name, 40, 72)), "silu")


def test_the_self_test_sees_a_winner_that_leaves_what_another_candidate_wrote():
    tests, tuned = SelfTests(StandInDevice(H100._replace(can_time=True)), torch.float32), {}

    def writes_only_while_tuning(x, *rest):
        return tuned.setdefault(len(x), matmul(x, *rest))

    with pytest.raises(Mismatch):
        Kernels({matmul: writes_only_while_tuning}).test(matmul, tests, LinearWeights(tests.values(8, 8)), None)


@pytest.mark.parametrize("name", ["stored int4", "fp8 by group"])
def test_a_long_prompt(tests, name):
    own, x = LinearWeights(matrix(tests, name, 9, 150), tests.values(9)), tests.values(TUNED_ROWS[-1] + 1, 150)
    require_close(triton_kernels(DEVICE.specs)[matmul](x, own, None), matmul(x, own, None))


@thorough
@pytest.mark.parametrize("name", ["floats", "stored int8", "stored int4", "fp8 by block"])
def test_every_candidate(name):
    tests, kernel = SelfTests(DEVICE, torch.bfloat16), triton_kernels(DEVICE.specs._replace(processors=2))[matmul]
    own = LinearWeights(matrix(tests, name, 128, 512))
    for rows in (1, 17, 33, 65):
        x, index, most = tests.values(rows, 512), 0, 1
        while index < most:
            with choosing(index) as choice:
                require_close(kernel(x, own, None), matmul(x, own, None))
            index, most = index + 1, choice.most


@pytest.mark.parametrize("encoding", ["float", "int8", "table4", "fp8"])
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096)])
def test_a_candidate_keeps_most_of_the_gpu_busy(encoding, outputs, inputs):
    for rows in TUNED_ROWS[:4]:
        tiled = [own for own in tilings(H100, rows, outputs, inputs, encoding, 2) if own]
        assert max(outputs // own.outputs * own.splits for own in tiled) >= 128
        assert all(own.splits <= most_splits(own) for own in tiled)


def test_long_prompts_go_to_cublas_unless_the_widened_matrix_is_huge():
    assert tilings(H100, None, 28672, 4096, "table4", 2) == (None,)
    assert None not in tilings(H100, None, 262144, 5376, "int8", 2)
