"""Mixtures of experts: the CPU's kernel against torch, and the forms in which experts are stored."""

from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import save_tiny
from families import FAMILIES
from serving import plan_of
from test_kernels import harness as harness

from text_gen import models
from text_gen.backends.torch.exact_product import exact_matmul
from text_gen.backends.torch.operations.moe import route
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import Mismatch, SelfTests
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import Weights
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.errors import Failure
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.forms import Integers
from text_gen.layers.moe import MoE, Routing
from text_gen.layers.split import Rank
from text_gen.layers.stacked_experts import unstack
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import ClampedSwiglu, Dense, Linear, Matrix, Stack, count_matrices, find_all

DEVICE = StandInDevice()
COUNT, WIDTH, INNER = 12, 40, 35
ROUTINGS = {
    "softmax": lambda vector: Routing(3),
    "renormalized and scaled": lambda vector: Routing(3, renormalize=True, expert_scales=vector(COUNT)),
    "biased": lambda vector: Routing(1, "sigmoid", vector(COUNT), factor=2.5),
    "grouped": lambda vector: Routing(5, "sigmoid", vector(COUNT), groups=4, top_groups=2, renormalize=True),
    "three groups": lambda vector: Routing(2, "sigmoid", groups=3),
}


def random_moe(harness, routing, activation="silu", gated=True, bias=False, gates_shared=False):
    def stack(outputs, inputs, **epilogue):
        first = Matrix((Linear("experts.0.part", outputs, inputs, bias).whole(),), **epilogue)
        for matrix in (own := Stack(first, COUNT)).matrices:
            harness.matrices[matrix] = harness.matrices.pop(harness.matrix(outputs, inputs, bias=bias))
        return own

    up = stack(INNER * (1 + gated), WIDTH, activation=activation, gated=gated)
    harness.moes.append(moe := MoE(routing, up, stack(WIDTH, INNER), gates_shared))
    return moe


def check(harness, moe, rows=33, terms=0):
    widths = WIDTH, COUNT + moe.gates_shared, *[WIDTH] * terms
    harness.check(lambda ops, *operands: ops.apply(moe, *operands), *(harness.random(rows, one) for one in widths))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing(harness, routing):
    check(harness, random_moe(harness, ROUTINGS[routing](harness.vector)))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_in_triton(routing):
    kernels, tests = triton_kernels(DEVICE.specs), SelfTests(DEVICE, torch.bfloat16)
    own = ROUTINGS[routing](lambda count: Vector("vector", (count,)))
    kernels.test(route, tests, own, COUNT, COUNT + 1)
    shares, chosen = kernels[route](torch.full((1, COUNT), torch.nan), own, None, None)
    assert shares.isnan().all() and len({*chosen[0].tolist()} & {*range(COUNT)}) == own.top_k


def test_a_self_test_sees_a_nan_that_chooses_no_expert():
    def careless(*arguments):
        shares, chosen = route(*arguments)
        return shares, chosen.masked_fill(shares.isnan(), COUNT)

    with pytest.raises(Mismatch):
        Kernels({route: careless}).test(route, SelfTests(DEVICE, torch.float32), Routing(3), COUNT, COUNT)


@pytest.mark.parametrize(
    ("activation", "gated"), [("relu2", False), ("sigmoid", True), (ClampedSwiglu(1.702, 0.8), True)]
)
def test_activations_and_biases(harness, activation, gated):
    check(harness, random_moe(harness, Routing(2), activation, gated, bias=True))


@pytest.mark.parametrize(("gates_shared", "terms"), [(False, 1), (True, 1), (True, 2)])
def test_shared_expert_and_residual_over_several_stretches(harness, gates_shared, terms):
    check(harness, random_moe(harness, Routing(10), gates_shared=gates_shared), 241, terms)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_row_that_is_not_finite_stays_so_and_changes_no_other(harness, routing):
    moe = random_moe(harness, ROUTINGS[routing](harness.vector))
    ops = harness.record(lambda ops, *operands: ops.apply(moe, *operands), [WIDTH, COUNT])
    x, logits = harness.random(5, WIDTH), harness.random(5, COUNT)
    expected = ops.replay(None, x, logits)
    logits[2] = expected[2] = np.nan
    np.testing.assert_array_equal(ops.replay(None, x, logits), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [2, 19, 260])
def test_a_router_keeps_all_bits_of_its_weights_in_triton(rows, dtype):
    tests = SelfTests(DEVICE, dtype)
    weight, bias = (tests.values(*shape, dtype=torch.float32) for shape in ((5, 150), (5,)))
    triton_kernels(DEVICE.specs).test(exact_matmul, tests, weight, bias, rows)


def test_a_model_in_16_bits_holds_its_routers_in_float32():
    weights = Weights(model := describe(), torch.bfloat16, DEVICE.where)
    assert {weights.linears[layer.router].weight.dtype for layer in find_all(Experts, model)} == {torch.float32}


def test_the_plan_for_a_gpu_counts_them_so(tmp_path):
    save_tiny(tmp_path, "mixtral", dtype=torch.bfloat16, **FAMILIES["mixtral"])
    weights = Weights(models.describe(Config.read(tmp_path), Rank()), torch.bfloat16, DEVICE.where)
    held = sum(own.weight.nbytes for own in weights.linears.values())
    assert plan_of(tmp_path, on_gpu=True).shards[0].weight_bytes == held


def as_tensor(values):
    return Tensor(values.dtype.name, values.shape, values)


def layer_of(layers):
    return Experts.split(Rank(), Linear("router", layers.count, layers.width), Routing(1), layers)


@pytest.mark.parametrize("width", [4, 5, 8], ids=["square down", "no square", "square up"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_stacked_experts_are_read_as_a_layer_each(width, transposed, interleaved):
    random = np.random.default_rng(0).standard_normal
    weights = {"gate": random((3, 4, width)), "up": random((3, 4, width)), "down": random((3, width, 4))}
    biases = {part: random(values.shape[:2]) for part, values in weights.items()}
    stored = {}
    for suffix, parts in (("", weights), ("_bias", biases)):
        fused = np.stack([parts["gate"], parts["up"]], 2 if interleaved else 1).reshape(3, 8, *parts["up"].shape[2:])
        for name, values in (("gate_up_proj", fused), ("down_proj", parts["down"])):
            stored[f"e.{name}{suffix}"] = as_tensor(values.swapaxes(1, -1) if transposed else values)

    found = unstack(layer_of(ExpertLayers("e", 3, width, 4, "silu", bias=True, interleaved=interleaved)), stored)
    assert len(found) == 18
    for part in weights:
        for expert in range(3):
            weight, bias = (found[f"e.{expert}.{part}_proj.{kind}"] for kind in ("weight", "bias"))
            np.testing.assert_array_equal(weight.read(), weights[part][expert])
            np.testing.assert_array_equal(weight.read(range(1, 3), range(2, 4)), weights[part][expert, 1:3, 2:4])
            np.testing.assert_array_equal(bias.read(range(1, 4)), biases[part][expert, 1:4])


def test_a_stack_of_another_shape_is_refused_under_its_stored_name():
    stored = {"fused": Tensor("float32", (4, 8, 5)), "e.down_proj": Tensor("float32", (3, 5, 4))}
    with pytest.raises(Failure) as caught:
        unstack(layer_of(ExpertLayers("e", 3, 5, 4, "silu", aliases=(("fused", "e.gate_up_proj"),))), stored)
    assert caught.value.why == "`fused` has shape [4, 8, 5], not [3, 8, 5]"


def describe(weights=None):
    config = Config(Path("config.json"), {"model_type": "qwen3_moe", "vocab_size": 10} | FAMILIES["qwen3_moe"])
    return models.describe(config, Rank(), weights)


def test_sizes_are_counted_without_describing_each_expert():
    model = describe()
    counted = sum(copies * matrix.size for matrix, copies in count_matrices(model).items())
    assert not any("matrices" in vars(stack) for stack in find_all(Stack, model))
    assert counted == sum(matrix.size for matrix in find_all(Matrix, model))


def test_an_expert_may_be_quantized_unlike_the_others():
    model = describe({"model.layers.1.mlp.experts.2.down_proj": Dense(Integers(8))})
    [stack] = [stack for stack in find_all(Stack, model) if stack.other_weights]
    assert [index for index, matrix in enumerate(stack.matrices) if matrix.form == Integers(8)] == [2]
