"""Triton's grouped experts in its interpreter, against plain torch."""

import pytest
import torch
from test_cuda_kernels import kernels as kernels
from test_cuda_kernels import self_tests as self_tests
from test_cuda_products import fp8_rows

from benchmarks.gpu.stored import form_for
from text_gen.backends.random_rows import random_rows
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.matrices import empty_stack, parts_of, sorted_by_block
from text_gen.backends.torch.operations.moe import Load, Terms, mix_experts
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.self_tests import require_close
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import ExpertWeights
from text_gen.layers.forms import Floats, Fp8, Mixed
from text_gen.layers.weights import ClampedSwiglu

DEVICE = StandInDevice()
thorough = pytest.mark.thorough


def random_stacks(self_tests, count, gated=True):
    """No size is a multiple of a tile."""
    return self_tests.values(count, 70 * (1 + gated), 136) / 12, self_tests.values(count, 136, 70) / 8


@pytest.mark.parametrize(("count", "top_k", "tokens"), [(5, 2, 2), (4, 2, 2), (3, 2, 16), (3, 2, 40), (3, 2, 210)])
def test_floats(self_tests, kernels, count, top_k, tokens):
    kernels.test(mix_experts, self_tests, ExpertWeights(*random_stacks(self_tests, count), "silu"), top_k, tokens)


@pytest.mark.parametrize(
    ("activation", "gated"), [("relu2", False), ("sigmoid", True), (ClampedSwiglu(1.702, 0.8), True)]
)
def test_biases(self_tests, kernels, activation, gated):
    stacks = random_stacks(self_tests, 3, gated)
    biases = [self_tests.values(*stack.shape[:2]) for stack in stacks]
    kernels.test(mix_experts, self_tests, ExpertWeights(*stacks, activation, gated, *biases), 2, 1)


@pytest.mark.parametrize(("bits", "tokens"), [(8, 1), (4, 1), pytest.param(4, 60, marks=thorough)])
def test_integers(self_tests, kernels, bits, tokens):
    up, down = (Quantized.of(stack, bits) for stack in random_stacks(self_tests, 3))
    kernels.test(mix_experts, self_tests, ExpertWeights(up, down, "silu"), 2, tokens)


@pytest.mark.parametrize("form", [Fp8(), Fp8(128, grouped=True)], ids=repr)
@pytest.mark.parametrize("tokens", [1, pytest.param(90, marks=thorough)])
def test_fp8(self_tests, kernels, form, tokens):
    stacks = [Float8.empty(shape, form, DEVICE.where) for shape in ((3, 256, 256), (3, 256, 128))]
    for stack in stacks:
        for expert in range(3):
            stack[expert].copy_rows([fp8_rows(form, *stack.shape[1:])])
            stack.scales[expert] *= 1 + expert
    kernels.test(mix_experts, self_tests, ExpertWeights(*stacks, "silu"), 2, tokens)


def stack_of(self_tests, names, outputs, inputs):
    """Each expert has the name of a form, or one for its gates and one for its values."""

    def form_of(own):
        forms = [Floats() if name == "floats" else form_for(name, inputs) for name in own.split()]
        return forms[0] if len(forms) == 1 else Mixed(tuple((form, outputs // 2) for form in forms))

    stack = empty_stack(list(map(form_of, names)), (outputs, inputs), self_tests.dtype, DEVICE.where)
    for expert in range(len(names)):
        for part in parts_of(stack[expert]):
            if isinstance(weight := part.weight, torch.Tensor):
                weight.copy_(self_tests.values(*weight.shape) / inputs**0.5)
            else:
                weight.copy_rows([random_rows(weight.form, *weight.shape, seed=2 * expert + bool(part.rows.start))])
    return stack


@pytest.mark.parametrize("tokens", [2, pytest.param(40, marks=thorough)])
@pytest.mark.parametrize(
    ("ups", "downs", "activation", "gated"),
    [
        (["mxfp4"] * 3, ["act-order-shard"] * 3, ClampedSwiglu(1.702, 0.8), True),
        (["Q4_K", "act-order act-order", "act-order floats"], ["act-order", "fp8", "act-order"], "silu", True),
        pytest.param(["floats", "nvfp4", "floats"], ["Q6_K"] * 3, "silu", True, marks=thorough),
        pytest.param(["Q5_0", "awq", "awq"], ["nf4", "nf4", "floats"], "relu2", False, marks=thorough),
    ],
    ids=["alike", "unlike gates", "unlike experts", "no gates"],
)
def test_stored_forms(self_tests, kernels, ups, downs, activation, gated, tokens):
    stacks = stack_of(self_tests, ups, 24 << gated, 160), stack_of(self_tests, downs, 160, 24)
    floats = [torch.stack([stack[expert].to(self_tests.dtype) for expert in range(3)]) for stack in stacks]
    rest = activation, gated, *(self_tests.values(*stack.shape[:2]) for stack in stacks)
    x, shares = self_tests.values(tokens, 160), self_tests.values(tokens, 2, dtype=torch.float32).softmax(1)
    chosen = (torch.arange(tokens, device=DEVICE.where)[:, None] + torch.tensor([2, 0], device=DEVICE.where)) % 3
    expected = mix_experts(x, shares, chosen, ExpertWeights(*floats, *rest), Terms())
    experts = ExpertWeights(*map(sorted_by_block, stacks), *rest)
    for kernel in (mix_experts, kernels[mix_experts]):
        require_close(kernel(x, shares, chosen, experts, Terms()), expected)


@pytest.mark.parametrize("tokens", [3, 35])
def test_all_tokens_may_choose_the_same_experts_and_have_other_terms(self_tests, kernels, tokens):
    values = self_tests.values
    experts = ExpertWeights(values(11, 32, 24) / 5, values(11, 24, 16) / 4, "silu")
    x, addend, shared = values(3, tokens, 24)
    shares, logits = (values(tokens, 3, dtype=torch.float32) for _ in range(2))
    chosen = torch.tensor([[9, 0, 4]] * tokens, device=DEVICE.where)
    arguments = x, shares, chosen, experts, Terms(addend, shared, logits[:, 2:])
    require_close(kernels[mix_experts](*arguments), mix_experts(*arguments))


@pytest.mark.parametrize(("count", "top_k"), [(3, 3), (4, 2), (8, 2), (128, 1), (256, 8), (512, 10)])
def test_a_start_meets_every_load_that_a_step_can_have(count, top_k):
    tested = {Load.of(load.typical_tokens(top_k, count), top_k, count) for load in Load}
    assert {Load.of(tokens, top_k, count) for tokens in range(1, 9000)} <= tested
