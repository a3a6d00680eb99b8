"""The CPU's products with a checkpoint's quantized weights, against NumPy on the widened weights."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu.stored import FORMS, form_for
from text_gen import _native
from text_gen.backends.base import Batch
from text_gen.backends.cpu import instruction_set
from text_gen.backends.cpu.cache import BLOCK_SIZE
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.loading import Fp8Values, GroupwiseValues, MatrixValues, MixedValues
from text_gen.backends.random_rows import random_rows
from text_gen.layers.forms import Floats, Fp8
from text_gen.layers.groupwise import BitPlane, Groupwise
from text_gen.layers.weights import Dense, Linear, Matrix

INSTRUCTIONS = [(name, dots) for name in _native.instruction_sets() for dots in _native.integer_dots(name)]
# The error of a product, over the size of its values.
TOLERANCES = {"float32": 2e-6, "words": 3e-5, "bytes": 0.007}


@pytest.fixture(params=INSTRUCTIONS, ids=lambda pair: pair[1], scope="module")
def cpus(request):
    name, dots = request.param
    rounding = _native.Cpu(name, 3, exact=False, integer_dots=dots)
    return {"float32": _native.Cpu(name, 3, integer_dots=dots), "words": rounding, "bytes": rounding}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def stacked(pieces, inputs, arithmetic="words", bias=False, **epilogue):
    """A matrix of pieces that are given as a form's name and a number of rows; its values; and those widened."""
    linears, rows = [], {}
    for index, (name, outputs) in enumerate(pieces):
        form = form_for(name, inputs) if name in FORMS else Floats()
        form = replace(form, wide_inputs=arithmetic != "bytes") if isinstance(form, Groupwise) else form
        linears.append(Linear(str(index), outputs, inputs, weight=Dense(form)))
        floats = (normal(outputs, inputs) / 16).astype(name) if name not in FORMS else None
        rows[str(index)] = random_rows(form, outputs, inputs, index) if floats is None else floats

    def values(matrix, bias=None):
        if len(matrix.parts) > 1:
            return MixedValues([values(part) for part in matrix.parts], bias)
        kind = {Groupwise: GroupwiseValues, Fp8: Fp8Values, Floats: MatrixValues.of}[type(matrix.form)]
        return kind([rows[piece.linear.name] for piece in matrix.pieces], bias)

    matrix = Matrix(tuple(linear.whole() for linear in linears), **epilogue)
    widened = [own.astype(np.float32) if isinstance(own, np.ndarray) else own.widened() for own in rows.values()]
    return matrix, values(matrix, normal(matrix.outputs) if bias else None), np.concatenate(widened)


def multiplier(cpu, matrix, values, residual_width=None):
    ops = Recorder(Weights.pack(cpu, [(matrix, values)], ()))
    ops.linear(ops.input(matrix.inputs), matrix, None if residual_width is None else ops.input(residual_width))
    return lambda *inputs: ops.replay(None, *inputs)


def looked_up(cpu, matrix, values):
    ops = Recorder(Weights.pack(cpu, [(matrix, values)], ()))
    ops.embed(matrix, 0)
    return ops.replay(Batch.of_prompt(np.arange(matrix.outputs, dtype=np.uint32), BLOCK_SIZE))


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", FORMS)
def test_a_product_is_near_that_of_the_widened_weights_and_the_same_in_any_batch(cpus, name):
    for arithmetic, cpu in cpus.items():
        for outputs, inputs in ((37, 592), (3, 41)):
            matrix, values, weights = stacked([(name, outputs), (name, 21)], inputs, arithmetic)
            multiply, x = multiplier(cpu, matrix, values), normal(39, inputs)
            actual = multiply(x)
            assert_near(actual, x.astype(np.float64) @ weights.T, TOLERANCES[arithmetic])
            for rows in (slice(1), slice(5, 7), slice(20, 35)):
                np.testing.assert_array_equal(multiply(x[rows]), actual[rows])


@pytest.mark.parametrize("name", FORMS)
def test_an_embedding_has_the_very_weights(cpus, name):
    matrix, values, weights = stacked([(name, 5), (name, 45)], 304, "bytes")
    np.testing.assert_array_equal(looked_up(cpus["bytes"], matrix, values), weights)


@pytest.mark.parametrize(("name", "arithmetic"), [("Q4_K", "bytes"), ("nvfp4", "words"), ("fp8-blocks", "float32")])
def test_a_deep_product_with_many_rows_has_the_bits_of_each_alone(cpus, name, arithmetic):
    matrix, values, weights = stacked([(name, 20)], 4500, arithmetic)
    multiply, x = multiplier(cpus[arithmetic], matrix, values), normal(115, 4500)
    actual = multiply(x)
    assert_near(actual, x.astype(np.float64) @ weights.T, TOLERANCES[arithmetic])
    np.testing.assert_array_equal(np.concatenate([multiply(row[None]) for row in x[::19]]), actual[::19])


@pytest.mark.parametrize(
    "pieces",
    [
        [("Q4_K", 70)],
        [("fp8", 35), ("fp8", 35)],
        [("Q4_K", 35), ("Q6_K", 35)],
        [("Q4_K", 9), ("Q6_K", 13), ("bfloat16", 20), ("fp8-blocks", 17), ("act-order", 6), ("act-order", 5)],
        [("Q4_K", 0), ("Q6_K", 0)],
        [("awq", 0)],
    ],
    ids=lambda pieces: " ".join(name for name, _ in pieces),
)
@pytest.mark.parametrize("inputs", [0, 640])
@pytest.mark.parametrize("gated", [False, True])
def test_every_part_of_the_epilogue(cpus, pieces, inputs, gated):
    matrix, values, weights = stacked(pieces, inputs, bias=True, activation="silu", gated=gated)
    outputs = matrix.outputs // (1 + gated)
    x, residual = normal(41, inputs), normal(41, outputs)
    sums = x.astype(np.float64) @ weights.T + values.bias
    expected = sums[:, :outputs] / (1 + np.exp(-sums[:, :outputs])) * (sums[:, outputs:] if gated else 1) + residual
    multiply = multiplier(cpus["words"], matrix, values, outputs)
    actual = multiply(x, residual)
    assert_near(actual, expected, 2 * TOLERANCES["words"])
    np.testing.assert_array_equal(multiply(x[-1:], residual[-1:]), actual[-1:])


def test_an_embedding_of_several_forms(cpus):
    matrix, values, weights = stacked([("Q8_0", 7), ("float16", 3), ("fp8", 20)], 64)
    np.testing.assert_array_equal(looked_up(cpus["words"], matrix, values), weights)


@pytest.mark.parametrize(
    ("width", "run", "size"), [(1, 1, 4), (1, 32, 32), (2, 1, 7), (2, 32, 64), (4, 1, 150), (4, 16, 16), (8, 1, 33)]
)
def test_planes_and_scales_are_read_wherever_they_lie(cpus, width, run, size):
    matrix, values, _ = stacked([("Q8_0" if width == 8 else "Q5_0", 19)], 290)
    [rows], parts = values.parts, -(-290 * width // (8 * size))
    # As in a file: not aligned, with gaps, and here backwards too.
    file = np.random.default_rng(0).integers(256, size=(19, parts, size + 3), dtype=np.uint8)
    scales = np.zeros((19, rows.scales.shape[1], 3), np.uint8)[::-1, ::-1, 1:].view(np.float16)[..., 0]
    scales[:] = rows.scales
    rows = replace(rows, planes=(BitPlane(file[::-1, :, 1:-2], width, run, flip=1 << (width - 1)),), scales=scales)
    np.testing.assert_array_equal(looked_up(cpus["words"], matrix, GroupwiseValues([rows], None)), rows.widened())


def test_a_nan_in_fp8_reaches_its_output(cpus):
    matrix, values, _ = stacked([("fp8-blocks", 20)], 200)
    values.parts[0].codes[[3, 17], [199, 0]] = 127, 255
    actual = multiplier(cpus["words"], matrix, values)(normal(1, 200))
    assert np.flatnonzero(np.isnan(actual)).tolist() == [3, 17]


@pytest.mark.parametrize(("name", "dots"), INSTRUCTIONS)
def test_the_self_test_passes(name, dots):
    assert instruction_set.stored_forms_work(name, dots, FORMS.values())


def test_instructions_that_miscompute_a_form_are_passed_over(monkeypatch, caplog):
    replay = Recorder.replay
    # Only the matrices of that self-test have 40 outputs for one row.
    monkeypatch.setattr(Recorder, "replay", lambda *all: (out := replay(*all)) + (out.shape == (1, 40)))
    assert instruction_set.choose_instruction_set() == _native.instruction_sets()[0]
    assert instruction_set.choose_instruction_set([FORMS["Q4_K"]]) == "portable"
    assert ("kernels give wrong results" in caplog.text) == (len(_native.instruction_sets()) > 1)
