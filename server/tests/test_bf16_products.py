"""Products that round their inputs to bfloat16, on each such instruction that this processor has."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import assert_matches, random_ids, save_tiny
from driving import complete, load_backend, start_engine
from test_kernels import Harness, ragged

from text_gen import _native
from text_gen.backends.cpu import instruction_set

FASTEST = _native.instruction_sets()[0]
DOTS = _native.bf16_dots(FASTEST)
PROMPT = random_ids(70)


@pytest.fixture(params=DOTS)
def harness(request):
    return Harness(_native.Cpu(FASTEST, 3, exact=False, bf16_dots=request.param))


def rounded(values):
    return values.astype("bfloat16").astype(np.float32)


@pytest.mark.parametrize(("outputs", "inputs"), [(75, 53), (40, 3301), (40, 0), (0, 40)])
def test_only_the_input_is_rounded_and_only_after_its_norm(harness, outputs, inputs):
    matrix, norm = harness.matrix(2 * outputs, inputs, bias=True, activation="silu", gated=True), harness.norm(inputs)
    x, residual = harness.random(29, inputs), harness.random(29, outputs)
    normed = harness.record(lambda ops, x: ops.norm(x, norm), [inputs]).replay(None, x)
    ops = harness.record(lambda ops, x, y: ops.linear(ops.norm(x, norm), matrix, y), [inputs, outputs])
    expected = harness.reference(lambda ops, x, y: ops.linear(x, matrix, y), [rounded(normed), residual])
    np.testing.assert_allclose(ops.replay(None, x, residual), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("dtype", "exact"), [("float32", False), ("float16", False), ("bfloat16", True)])
def test_other_weights_and_exact_matrices_round_nothing(harness, dtype, exact):
    matrix = harness.matrix(50, 70, dtype, exact=exact)
    harness.check(lambda ops, x: ops.linear(x, matrix), harness.random(20, 70))


@pytest.mark.parametrize("kept", [range(9), [2, 4, 5], [8]])
def test_the_first_token_of_each_sequence_is_not_rounded(harness, kept):
    table, matrix = harness.matrix(9, 70, "float32"), harness.matrix(50, 70)
    batch = ragged(np.zeros((3, 1), np.uint32), {0: range(3), 1: range(7, 8), 2: range(5)})
    batch = replace(batch, tokens=np.arange(9, dtype=np.uint32), logits_indices=np.array(kept, np.uint32))
    actual = harness.record(lambda ops: ops.linear(ops.embed(table, 0), matrix), []).replay(batch)
    x = harness.matrices[table].parts[0]
    x = np.where(batch.positions[:, None] == 0, x, rounded(x))[kept]
    np.testing.assert_allclose(actual, harness.reference(lambda ops, x: ops.linear(x, matrix), [x]), atol=5e-6)


@pytest.mark.parametrize("dots", DOTS)
@pytest.mark.parametrize(("outputs", "inputs"), [(75, 53), (40, 3301), (40, 0), (0, 40)])
def test_split_inputs_are_nearly_exact(dots, outputs, inputs):
    harness = Harness(_native.Cpu(FASTEST, 3, exact=False, bf16_dots=dots, split_inputs=True))
    matrix, norm = harness.matrix(2 * outputs, inputs, bias=True, activation="silu", gated=True), harness.norm(inputs)
    values = [harness.random(29, inputs), harness.random(29, outputs)]

    def layer(ops, x, y):
        return ops.linear(ops.norm(x, norm), matrix, y)

    actual = harness.record(layer, [inputs, outputs]).replay(None, *values)
    np.testing.assert_allclose(actual, harness.reference(layer, values), atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(("rounds", "tolerance"), [("0", 0.005), ("1", 0.1)])
def test_rounding_is_the_same_in_any_chunks(tmp_path, monkeypatch, rounds, tolerance):
    save_tiny(tmp_path, dtype=torch.bfloat16)

    def answer(chunk):
        return complete(start_engine(load_backend(tmp_path, dtype=None)), PROMPT, 4, chunk)

    monkeypatch.delenv("TEXT_GEN_ROUND_INPUTS", raising=False)
    default = answer(70)
    monkeypatch.setenv("TEXT_GEN_ROUND_INPUTS", rounds)
    assert (answer(70) != default) == (rounds == "1" and bool(DOTS))
    assert answer(70) == answer(13) == answer(1)
    assert_matches(tmp_path, *answer(70), tolerance=tolerance)


def test_the_fastest_dot_product_is_chosen():
    assert instruction_set.choose_bf16_dots(FASTEST) == next(iter(DOTS), None)


@pytest.mark.parametrize(("names", "chosen"), [(["broken", "sound"], "sound"), (["broken"], None)])
def test_a_dot_product_that_miscomputes_is_passed_over(monkeypatch, caplog, names, chosen):
    monkeypatch.setattr(_native, "bf16_dots", lambda _: names)
    expected = instruction_set.probe_bf16("portable", None)
    monkeypatch.setattr(instruction_set, "probe_bf16", lambda _, dots: expected + 0.01 * (dots == "broken"))
    assert instruction_set.choose_bf16_dots(FASTEST) == chosen
    assert "The broken kernels give wrong results" in caplog.text
