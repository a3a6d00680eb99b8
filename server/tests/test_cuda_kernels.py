"""Triton's kernels in its interpreter against plain torch."""

from typing import get_args

import numpy as np
import pytest
import torch

from text_gen.backends.torch.forward import rotate_and_cache
from text_gen.backends.torch.ops import add_norm, gate
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import Mismatch, SelfTests, require_close
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import NormWeights
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.weights import ActivationName, ClampedSwiglu

DEVICE = StandInDevice()
thorough = pytest.mark.thorough
GROUPED = Heads(6, 2, 24, 0.3)


@pytest.fixture(params=["bfloat16", pytest.param("float16", marks=thorough), pytest.param("float32", marks=thorough)])
def self_tests(request):
    return SelfTests(DEVICE, getattr(torch, request.param))


@pytest.fixture
def kernels():
    return triton_kernels(DEVICE.specs)


@pytest.mark.parametrize(("width", "centered"), [(72, False), (1030, True)])
def test_add_norm(self_tests, kernels, width, centered):
    weight, bias = self_tests.values(2, width, dtype=torch.float32)
    kernels.test(add_norm, self_tests, NormWeights(weight, bias if centered else None, 0.1, centered))


@pytest.mark.parametrize("activation", [*get_args(ActivationName), ClampedSwiglu(1.702, 2.0)])
def test_gate(self_tests, kernels, activation):
    kernels.test(gate, self_tests, 1100, activation)


def test_a_kernel_rounds_to_the_nearest_as_a_gpu_does(self_tests, kernels):
    x = self_tests.values(2, 2200)
    x[0, :2] = torch.tensor([torch.nan, torch.inf])
    expected = gate(x, "identity")
    torch.testing.assert_close(kernels[gate](x, "identity"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("pairs", [0, 5, 12])
def test_rotate_and_cache(self_tests, kernels, pairs):
    kernels.test(rotate_and_cache, self_tests, Heads(18, 9, 24, 1, Rope(np.ones(pairs), 100) if pairs else None))


def test_a_self_test_sees_a_missing_cache_write_and_a_nan(self_tests):
    with pytest.raises(Mismatch):
        Kernels({rotate_and_cache: lambda queries, *_: queries}).test(rotate_and_cache, self_tests, GROUPED)
    with pytest.raises(Mismatch):
        require_close(torch.tensor([[1, torch.nan]]), torch.ones(1, 2))
