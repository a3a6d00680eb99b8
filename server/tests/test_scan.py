"""The recurrences of Mamba 2 and the gated delta rule, on the CPU, in torch and in Triton."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from paging import ids

from text_gen import _native
from text_gen.backends.base import Batch
from text_gen.backends.cpu.cache import CpuCache, cpu_cache_layout
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.torch.operations.convolution import convolve
from text_gen.backends.torch.operations.group_norm import gated_norm
from text_gen.backends.torch.operations.scan import ScanWeights, scan_chunks, scan_tokens
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import Mismatch, SelfTests, require_close
from text_gen.backends.torch.spans import Spans
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.layers.group_norm import GatedNorm, GroupNorm, Groups
from text_gen.layers.ops import Convolution
from text_gen.layers.scan import Scan
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Linear, Matrix

DEVICE = StandInDevice()
LOG_DECAY, STEP_BIAS, SKIP = (Vector(name, (6,)) for name in ("A_log", "dt_bias", "D"))
# Both start inside a group, and end in a tile that is narrower than the others.
SCANS = {
    "delta rule": Scan(6, 2, 20, 40, True, LOG_DECAY, STEP_BIAS).share(range(1, 3)),
    "mamba": Scan(6, 3, 33, 35, False, LOG_DECAY, STEP_BIAS, SKIP, 0.1, 1.5).share(range(2, 4)),
}


@pytest.fixture(params=SCANS)
def scan(request):
    return SCANS[request.param]


def random_inputs(scan, *shape):
    rng = np.random.default_rng(0)
    widths = (
        2 * len(scan.groups) * scan.key_dim + scan.num_heads * scan.value_dim,
        scan.num_heads * (1 + scan.is_delta_rule),
    )
    log_decay, step_bias, skip = torch.from_numpy(rng.standard_normal((3, scan.num_heads), np.float32))
    weights = ScanWeights(scan, log_decay - 3, step_bias, scan.skip and skip)
    return weights, [rng.standard_normal((*shape, width), np.float32) for width in widths]


def in_torch(kernel, weights, qkv, steps, dtype=torch.float32):
    """One sequence from its start."""
    rows = torch.tensor([[0], [1], [0], [len(qkv)]], device=weights.log_decay.device)
    states = weights.log_decay.new_empty(1, weights.scan.cache.values)
    out = states.new_empty(len(qkv) + 1, weights.scan.num_heads * weights.scan.value_dim)
    operands = torch.tensor(qkv).to(rows.device, dtype), torch.tensor(steps).to(rows.device)
    kernel(weights, Spans(*rows, np.array([0]), np.array([len(qkv)])), states, out, *operands)
    return out[:-1]


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_a_scan_has_the_same_bits_wherever_chunks_end_and_drafts_fail(instruction_set, scan):
    length = 60
    weights, operands = random_inputs(scan, 3, length)
    named = zip((scan.log_decay, scan.step_bias, scan.skip), weights[1:], strict=True)
    vectors = [(vector, values.numpy()) for vector, values in named if vector]
    packed = Weights.pack(_native.Cpu(instruction_set, 3), (), (), vectors)
    ops = Recorder(packed, cache=CpuCache("float32", cpu_cache_layout([scan.cache], "float32"), [3]))
    ops.apply(scan, *(ops.input(own.shape[2]) for own in operands))
    x = np.concatenate(operands, axis=2)

    def run(rows, draft_counts=()):
        """`rows` are the start and the inputs of each sequence."""
        counts, everything = ids([len(own) for _, own in rows]), np.concatenate([own for _, own in rows])
        each, tables = ids(range(len(everything))), ids([2, 0, 1]).reshape(3, 1, 1)
        starts = ids([start for start, _ in rows])
        batch = Batch(ids(range(3)), starts, counts, *[each] * 4, tables, each, ids(draft_counts))
        inputs = map(np.ascontiguousarray, np.split(everything, [operands[0].shape[2]], axis=1))
        return np.split(ops.replay(batch, *inputs), counts.cumsum()[:-1])

    run([(0, np.full_like(own, np.nan)) for own in x])
    whole = np.stack(run([(0, own) for own in x]))
    require_close(torch.from_numpy(whole[1]), in_torch(scan_tokens, weights, *(own[1] for own in operands)))

    for seed in range(5):
        choose, done = random.Random(seed), [0, 0, 0]
        while max(done) <= length - 12:
            known, accepted, rejected = ([choose.randint(least, 6) for _ in done] for least in (1, 0, 0))
            ends = np.sum([done, known, accepted], axis=0)
            wrong = [np.full((count, x.shape[2]), np.nan, "f") for count in rejected]
            rows = [(done[i], np.concatenate([x[i, done[i] : ends[i]], wrong[i]])) for i in range(3)]
            for i, out in enumerate(run(rows, np.add(accepted, rejected))):
                np.testing.assert_array_equal(out[: ends[i] - done[i]], whole[i, done[i] : ends[i]])
            ops.accept_drafts(ids(accepted))
            done = ends


def test_the_chunked_form_is_the_recurrence(scan):
    Kernels().test(scan_chunks, SelfTests(DEVICE, torch.float32), scan, (150, 2))


def worst_case():
    """Every key is the same and nothing decays, so the triangular system is at its worst."""
    weights, (qkv, steps) = random_inputs(scan := SCANS["delta rule"], 70)
    qkv[:, : 4 * scan.key_dim], steps[:] = qkv[0, : 4 * scan.key_dim], [-30, -30, 30, 30]
    return ScanWeights(scan, weights.log_decay.to(DEVICE.where), weights.step_bias.to(DEVICE.where), None), qkv, steps


def test_chunks_stay_accurate_in_the_worst_case():
    expected = in_torch(scan_tokens, *worst_case())
    for kernel in (scan_chunks, triton_kernels(DEVICE.specs)[scan_chunks]):
        require_close(in_torch(kernel, *worst_case()), expected)


def test_in_the_worst_case_the_tensor_cores_lose_far_less_than_one_rounding_to_bfloat16():
    kernels = triton_kernels(DEVICE.specs)[scan_chunks], scan_tokens
    actual, expected = (in_torch(kernel, *worst_case(), torch.bfloat16) for kernel in kernels)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < torch.finfo(torch.bfloat16).eps / 64


@pytest.mark.parametrize(
    ("reference", "counts", "capability"),
    [(scan_tokens, (1, 3), (9, 0)), (scan_chunks, (70, 2), (9, 0)), (scan_chunks, (32, 35), (8, 0))],
)
def test_tritons_scan(scan, reference, counts, capability):
    kernels = triton_kernels(DEVICE.specs._replace(capability=capability))
    kernels.test(reference, SelfTests(DEVICE, torch.bfloat16), scan, counts)


@pytest.mark.parametrize(("taps", "activation"), [(4, "silu"), (7, "identity")])
def test_tritons_convolution(taps, activation):
    filters = Matrix((Linear("filters", 270, taps, bias=taps == 4, depthwise=True).whole(),), activation)
    triton_kernels(DEVICE.specs).test(convolve, SelfTests(DEVICE, torch.bfloat16), Convolution(filters))


@pytest.mark.parametrize(("groups", "weights"), [(Groups(20, 6, 40, 60), 20), (Groups(40, 3, 20, 70), 70)])
@pytest.mark.parametrize("gates_first", [False, True])
def test_tritons_gated_norm(groups, weights, gates_first):
    norm = GroupNorm(groups, Vector("weight", (weights,)), 0.1, spans_ranks=weights != groups.size)
    triton_kernels(DEVICE.specs).test(gated_norm, SelfTests(DEVICE, torch.bfloat16), GatedNorm(norm, gates_first))


def test_a_self_test_sees_drafts_that_enter_the_state(scan):
    def always_advancing(weights, spans, *rest):
        scan_tokens(weights, replace(spans, advances=True), *rest)

    with pytest.raises(Mismatch):
        Kernels({scan_tokens: always_advancing}).test(scan_tokens, SelfTests(DEVICE, torch.float32), scan, (1, 3))
