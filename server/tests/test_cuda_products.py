"""Triton's matrix products in its interpreter, against plain torch."""

import numpy as np
import pytest
import torch

from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.fp8_product import fp8_matmul
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.layers.forms import Fp8, Fp8Rows

DEVICE = StandInDevice()


def fp8_rows(form, outputs, inputs):
    """With every code but those for NaN."""
    random = np.random.default_rng(0)
    codes = (random.integers(0, 127, (outputs, inputs)) + 128 * random.integers(0, 2, (outputs, inputs))).astype("u1")
    scales = random.uniform(1e-4, 1e-3, form.scale_shape(outputs, inputs)).astype(np.float32)
    return Fp8Rows(codes, scales.repeat(form.block_outputs, 0))


@pytest.mark.parametrize(("form", "inputs"), [(Fp8(), 301), (Fp8(128, grouped=True), 256)], ids=repr)
def test_fp8_product(form, inputs):
    rows, weight = fp8_rows(form, 256, inputs), Float8.empty((256, inputs), form, DEVICE.where)
    weight.copy_rows([rows])
    np.testing.assert_array_equal(weight.to(torch.float32).cpu(), rows.widened())
    triton_kernels(DEVICE.specs).test(fp8_matmul, SelfTests(DEVICE, torch.bfloat16), weight, None)
