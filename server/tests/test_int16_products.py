"""Products that multiply bfloat16 weights as 16-bit integers."""

import numpy as np
import pytest
from test_kernels import Harness

from text_gen import _native
from text_gen.backends.cpu import instruction_set

FASTEST = _native.instruction_sets()[0]
WITH_DOTS = [name for name in _native.instruction_sets() if _native.has_int16_dots(name)]


@pytest.fixture(params=WITH_DOTS)
def harness(request):
    return Harness(_native.Cpu(request.param, 3, exact=False, int16_dots=True))


@pytest.mark.parametrize(("outputs", "inputs"), [(75, 53), (40, 3301), (40, 0), (0, 40)])
def test_a_whole_layer_is_far_closer_than_with_bfloat16_inputs(harness, outputs, inputs):
    matrix, norm = harness.matrix(2 * outputs, inputs, bias=True, activation="silu", gated=True), harness.norm(inputs)
    x, residual = harness.random(29, inputs), harness.random(29, outputs)
    normed = harness.record(lambda ops, x: ops.norm(x, norm), [inputs]).replay(None, x)
    ops = harness.record(lambda ops, x, y: ops.linear(ops.norm(x, norm), matrix, y), [inputs, outputs])
    exact, rounded = (
        harness.reference(lambda ops, x, y: ops.linear(x, matrix, y), [values, residual])
        for values in (normed, normed.astype("bfloat16").astype(np.float32))
    )
    error = np.abs(ops.replay(None, x, residual) - exact).sum()
    assert error <= np.abs(rounded - exact).sum() / 8 + 1e-6 * exact.size


@pytest.mark.parametrize(("dtype", "exact"), [("float32", False), ("float16", False), ("bfloat16", True)])
def test_other_weights_and_exact_matrices_round_nothing(harness, dtype, exact):
    matrix = harness.matrix(50, 70, dtype, exact=exact)
    harness.check(lambda ops, x: ops.linear(x, matrix), harness.random(20, 70))


def test_they_are_used_where_the_processor_has_them():
    assert instruction_set.int16_dots_work(FASTEST) == (FASTEST in WITH_DOTS)
    with pytest.raises(ValueError, match="has no dot products of 16-bit integers"):
        _native.Cpu("portable", 1, exact=False, int16_dots=True)


def test_they_are_passed_over_if_they_miscompute(monkeypatch, caplog):
    monkeypatch.setattr(_native, "has_int16_dots", lambda _: True)
    monkeypatch.setattr(instruction_set, "probe_int16", lambda _, int16_dots: np.full(3, 0.02 * int16_dots))
    assert not instruction_set.int16_dots_work(FASTEST)
    assert "The 16-bit integer kernels give wrong results" in caplog.text
