"""Each Rust operation against its torch reference, on every instruction set that this processor has."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from driving import in_group

from text_gen import _native
from text_gen.backends.base import Batch
from text_gen.backends.cpu import instruction_set
from text_gen.backends.cpu.cache import BLOCK_SIZE, CpuCache, cpu_cache_layout
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.loading import MatrixValues, NormValues
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.cache import PagedCache
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.forward import ForwardContext
from text_gen.backends.torch.inputs import InputBuilder
from text_gen.backends.torch.ops import Rows, TorchOps
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.backends.torch.weights import Weights as TorchWeights
from text_gen.checkpoint.tensors import FLOATS
from text_gen.layers.cache import CacheFormat, CacheLayout
from text_gen.layers.forms import Integers
from text_gen.layers.ops import Heads, QueryScaling
from text_gen.layers.rope import Rope
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Dense, Linear, Matrix, Norm

BLOCK = BLOCK_SIZE
CPU = Device()


def torch_cache(layers, blocks):
    layout = CacheLayout.of([heads.cache for heads in layers], CacheFormat(BLOCK, 4))
    return PagedCache(layout, [blocks], layers, torch.float32, CPU)


class Harness:
    """Random weights, and one function of `Ops` run on both back ends."""

    def __init__(self, cpu):
        self.cpu, self.rng = cpu, np.random.default_rng(0)
        self.matrices, self.norms, self.vectors, self.moes = {}, {}, {}, []

    def random(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def matrix(self, outputs, inputs, dtype="bfloat16", bias=False, bits=None, **epilogue):
        weight = Dense(Integers(bits)) if bits else Dense()
        matrix = Matrix((Linear("weights", outputs, inputs, bias, weight=weight).whole(),), **epilogue)
        values = (self.random(outputs, inputs) / np.float32(max(inputs, 1) ** 0.5)).astype(dtype)
        self.matrices[matrix] = MatrixValues.of([values], self.random(outputs) if bias else None)
        return matrix

    def norm(self, width, centered=False):
        norm = Norm("norm", width, 1e-5, centered, bias=centered)
        self.norms[norm] = NormValues(self.random(width), self.random(width) if centered else None, 1e-5, centered)
        return norm

    def vector(self, *shape):
        vector = Vector("vector", shape)
        self.vectors[vector] = self.random(*shape).ravel()
        return vector

    def record(self, function, widths, cache=None):
        weights = Weights.pack(self.cpu, self.matrices.items(), self.norms.items(), self.vectors.items())
        ops = Recorder(weights, cache=cache)
        function(ops, *map(ops.input, widths))
        return ops

    def reference(self, function, inputs, batch=None, cache=None):
        weights = TorchWeights((*self.matrices, *self.norms, *self.vectors, *self.moes), torch.float32, CPU.where)
        weights.load(SimpleNamespace(matrices=self.matrices.items, norms=self.norms.items, vectors=self.vectors.items))
        ops = TorchOps(weights, Kernels(), Collectives())
        rows = [torch.from_numpy(x) for x in inputs]
        if not batch:
            return function(ops, *map(Rows, rows)).values.numpy()
        cache = cache or torch_cache([Heads(1, 1, 8, 1)], 4)
        staging, ropes = StagingBuffer(), [heads.rope for heads in cache.layers if heads.rope]
        arrive, moved_to = InputBuilder(ropes, cache, CPU.zeros(32, torch.int64)).stage(staging, batch)
        staging.send(CPU)
        ops.context = ForwardContext(ops.kernels, SdpaAttention(), cache, arrive())
        return function(ops, *(Rows(x[np.argsort(moved_to)]) for x in rows)).values.numpy()[moved_to]

    def check(self, function, *inputs, batch=None):
        """Also checks that a row's result is the same to the bit without the other rows."""
        ops = self.record(function, [x.shape[1] for x in inputs])
        actual = ops.replay(batch, *inputs)
        np.testing.assert_allclose(actual, self.reference(function, inputs, batch), atol=2e-5, rtol=2e-5)
        if not batch:
            np.testing.assert_array_equal(ops.replay(None, *(x[-1:] for x in inputs)), actual[-1:])


@pytest.fixture(params=_native.instruction_sets())
def harness(request):
    return Harness(_native.Cpu(request.param, 3))


@pytest.mark.parametrize("dtype", FLOATS)
def test_product_at_every_tile_height(harness, dtype):
    matrix = harness.matrix(150, 53, dtype, bias=True)
    for rows in [*range(1, 27), 97, 205]:
        harness.check(lambda ops, x, y: ops.linear(x, matrix, y), harness.random(rows, 53), harness.random(rows, 150))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 16), (300, 3301), (40, 0), (0, 40)])
@pytest.mark.parametrize("gated", [False, True])
def test_product_of_deep_tiny_and_empty_matrices(harness, outputs, inputs, gated):
    matrix = harness.matrix(outputs * (1 + gated), inputs, bias=True, gated=gated)
    for rows in (1, 2, 29, 101):
        harness.check(lambda ops, x: ops.linear(x, matrix), harness.random(rows, inputs))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(harness, activation, gated):
    matrix = harness.matrix(90, 1, "float32", activation=activation, gated=gated)
    x = np.concatenate([np.linspace(-6, 6, 97), [-1e4, -100, 100, 1e4]], dtype=np.float32)[:, None]
    harness.check(lambda ops, x: ops.linear(x, matrix), x)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "inputs"), [(70, 150), (201, 190), (70, 256)])
def test_weights_are_quantized_to_the_bit_as_torch_does_it(harness, dtype, bits, rows, inputs):
    table = harness.matrix(rows, inputs, dtype, bits=bits)
    values = harness.matrices[table]
    values.parts[0][3, :40] = values.parts[0][:, 7] = 0
    expected = Quantized.of(torch.from_numpy(values.parts[0].view(dtype).astype(np.float32)), bits).to(torch.float32)
    ops = harness.record(lambda ops: ops.embed(table, 0), [])
    np.testing.assert_array_equal(ops.replay(Batch.of_prompt(np.arange(rows, dtype=np.uint32), BLOCK)), expected)


@pytest.mark.parametrize(("outputs", "inputs"), [(75, 53), (40, 0), (0, 40)])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_product_with_every_part_of_the_epilogue(harness, outputs, inputs, bits):
    matrix = harness.matrix(2 * outputs, inputs, "float32", bias=True, bits=bits, activation="silu", gated=True)
    operands = harness.random(29, inputs), harness.random(29, outputs)
    actual = harness.record(lambda ops, x, y: ops.linear(x, matrix, y), [inputs, outputs]).replay(None, *operands)
    # Activations are rounded to one part in 32258 of their group's largest.
    np.testing.assert_allclose(
        actual, harness.reference(lambda ops, x, y: ops.linear(x, matrix, y), operands), atol=1e-3
    )


def test_softcap(harness):
    matrix = harness.matrix(50, 1, softcap=30.0)
    harness.check(lambda ops, x: ops.linear(x, matrix), np.array([[-1e5], [-40], [0.01], [3], [1e5]], np.float32))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [5, 64, 583])
def test_norm(harness, width, centered):
    norm = harness.norm(width, centered)
    harness.check(lambda ops, x: ops.norm(x, norm), harness.random(40, width) * 3 + 1)


@pytest.mark.parametrize(("rows", "width"), [(1, 53), (205, 53), (101, 1601)])
@pytest.mark.parametrize("bits", [None, 8])
def test_a_product_that_applies_its_own_norm_equals_the_two_apart(harness, rows, width, bits):
    norm, matrix = harness.norm(width, centered=True), harness.matrix(width, width, bits=bits)
    x = harness.random(rows, width)

    def run(function):
        return harness.record(function, [width]).replay(None, x)

    def as_residual_too(ops, x):
        normed = ops.norm(x, norm)
        return ops.linear(normed, matrix, normed)

    apart = run(lambda ops, x: ops.linear(ops.scale(ops.norm(x, norm), 1.0), matrix))
    np.testing.assert_array_equal(run(lambda ops, x: ops.linear(ops.norm(x, norm), matrix)), apart)
    np.testing.assert_array_equal(run(as_residual_too), apart + run(lambda ops, x: ops.norm(x, norm)))


def test_add_and_scale(harness):
    harness.check(lambda ops, a, b: ops.add(a, ops.scale(b, 2.5)), harness.random(90, 77), harness.random(90, 77))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("by_position", [False, True])
def test_embedding_gives_zeros_for_rows_of_other_ranks(harness, dtype, by_position):
    table = harness.matrix(70, 21, dtype)
    batch = Batch.of_prompt(harness.rng.permutation(100).astype(np.uint32), BLOCK)
    harness.check(lambda ops: ops.embed(table, 10, by_position=by_position), batch=batch)


def cache_for(heads, dtype, blocks):
    return CpuCache(dtype, cpu_cache_layout([heads.cache], dtype), [blocks])


def ragged(tables, spans):
    """A batch of `{slot: positions}`."""
    slots, starts, counts = np.array(
        [(slot, span.start, len(span)) for slot, span in spans.items()], np.uint32
    ).T.copy()
    positions = np.concatenate(list(spans.values())).astype(np.uint32)
    logits_indices = np.arange(len(positions), dtype=np.uint32)
    return Batch(slots, starts, counts, positions, positions, positions, positions, tables[:, None], logits_indices)


def rope(width):
    return Rope(10_000.0 ** -np.linspace(0, 1, width // 2), 1000)


ATTENTIONS = {
    "grouped": lambda harness: Heads(6, 2, 64, 0.125, rope(64)),
    "odd size, part rotated": lambda harness: Heads(2, 2, 40, 0.2, rope(16)),
    "more queries than a tile": lambda harness: Heads(17, 1, 8, 0.3),
    "window": lambda harness: Heads(4, 2, 16, 0.25, rope(16), window=35),
    "window of one": lambda harness: Heads(2, 1, 16, 0.25, window=1),
    "softcap": lambda harness: Heads(2, 1, 16, 1.0, softcap=2.0),
    "alibi": lambda harness: Heads(4, 2, 16, 0.25, alibi_slopes=(0.5, 0.2, 0.05, 0.01)),
    "norms": lambda harness: Heads(4, 2, 24, 0.2, rope(24), query_norm=harness.norm(24), key_norm=harness.norm(24)),
    "value norm": lambda harness: Heads(2, 1, 24, 0.2, value_norm=harness.norm(24)),
    "sinks": lambda harness: Heads(4, 2, 16, 0.25, window=9, sinks=harness.vector(4)),
    "query scaling": lambda harness: Heads(2, 1, 16, 0.25, rope(16), query_scaling=QueryScaling(0.4, 20)),
    "key bias": lambda harness: Heads(4, 2, 24, 0.2, rope(24), has_key_bias=True),
    "large heads": lambda harness: Heads(2, 1, 512, 0.04, rope(512)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), (None, 2e-3)])
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_over_scattered_blocks(harness, kind, dtype, tolerance):
    heads = ATTENTIONS[kind](harness)
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    tables = harness.rng.permutation(12).astype(np.uint32).reshape(3, 4)
    qkv = harness.random(3, 4 * BLOCK, width)

    def attend(ops, x):
        return ops.attend(x, heads)

    ops = harness.record(attend, [width], cache_for(heads, dtype, 12))
    cache = torch_cache([heads], 12)

    # What a failed request left in the blocks must not reach the next.
    ops.replay(ragged(tables, dict.fromkeys(range(3), range(4 * BLOCK))), np.full((12 * BLOCK, width), np.nan, "f"))
    chunks = []
    for spans in (
        {0: range(31), 2: range(64)},
        {2: range(64, 65), 1: range(1), 0: range(31, 32)},
        {0: range(32, 33), 1: range(1, 128)},
        {0: range(33, 101)},
    ):
        batch, x = ragged(tables, spans), np.concatenate([qkv[slot, span] for slot, span in spans.items()])
        actual = ops.replay(batch, x)
        np.testing.assert_allclose(
            actual, harness.reference(attend, [x], batch, cache), atol=tolerance, equal_nan=False
        )
        chunks.append(actual[batch.slots.repeat(batch.counts) == 0])
    np.testing.assert_array_equal(np.concatenate(chunks), ops.replay(ragged(tables, {1: range(101)}), qkv[0, :101]))


@pytest.mark.parametrize("kind", ["grouped", "softcap", "alibi", "sinks", "query scaling"])
def test_attention_over_several_spans(harness, kind):
    heads, blocks = replace(ATTENTIONS[kind](harness), window=300 if kind == "sinks" else None), 18
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    ops = harness.record(lambda ops, x: ops.attend(x, heads), [width], cache_for(heads, "float32", blocks))
    tables, cache = harness.rng.permutation(blocks).astype(np.uint32)[None], torch_cache([heads], blocks)
    for span in (range(560), range(560, 561)):
        batch, x = ragged(tables, {0: span}), harness.random(len(span), width)
        expected = harness.reference(lambda ops, x: ops.attend(x, heads), [x], batch, cache)
        np.testing.assert_allclose(ops.replay(batch, x), expected, atol=2e-5)


def test_attention_to_the_keys_and_values_of_an_earlier_layer(harness):
    first = Heads(4, 2, 16, 0.25, rope(16), window=40, query_norm=harness.norm(16), key_norm=harness.norm(16))
    second, tables = replace(first, kv_source=first), np.array([[2, 0, 1]], np.uint32)

    def attend(ops, qkv, queries):
        return ops.add(ops.attend(qkv, first), ops.attend(queries, second))

    ops, cache = harness.record(attend, [128, 64], cache_for(first, "float32", 3)), torch_cache([first, second], 3)
    for span in (range(75), range(75, 76)):
        batch, inputs = ragged(tables, {0: span}), [harness.random(len(span), width) for width in (128, 64)]
        np.testing.assert_allclose(
            ops.replay(batch, *inputs), harness.reference(attend, inputs, batch, cache), atol=2e-5
        )


@pytest.mark.parametrize(("dtype", "bad"), [(None, np.inf), (None, np.nan), ("int8", np.nan), ("float32", -np.inf)])
def test_a_value_that_is_not_finite_in_the_cache_spoils_only_the_queries_that_see_it(harness, dtype, bad):
    heads = Heads(1, 1, 8, 0.3, window=4)
    ops = harness.record(lambda ops, x: ops.attend(x, heads), [24], cache_for(heads, dtype, 1))
    batch, x = Batch.of_prompt(np.zeros(24, np.uint32), BLOCK), harness.random(24, 24)
    expected = ops.replay(batch, x)
    x[13, -1], expected[13:17] = bad, np.nan
    np.testing.assert_array_equal(ops.replay(batch, x), expected)


def test_only_the_rows_at_logits_indices_come_out(harness):
    heads, matrix = Heads(1, 1, 8, 0.3), harness.matrix(24, 8)
    ops = harness.record(
        lambda ops, x: ops.linear(ops.attend(x, heads), matrix, x), [24], cache_for(heads, "float32", 1)
    )
    batch, x = Batch.of_prompt(np.zeros(20, np.uint32), BLOCK), harness.random(20, 24)
    whole = ops.replay(batch, x)
    for logits_indices in ([], [19], [0, 3, 4, 18]):
        np.testing.assert_array_equal(
            ops.replay(replace(batch, logits_indices=np.array(logits_indices, np.uint32)), x), whole[logits_indices]
        )


@pytest.mark.parametrize("widths", [(7, 7), (100_000, 3, 0, 99_999)])
def test_collectives_add_in_rank_order_and_agree_on_every_rank(widths):
    rng = np.random.default_rng(0)
    terms = rng.standard_normal((len(widths), 3, max(widths)), np.float32)

    def run(place, group):
        rank, weights = place.index, Weights(_native.Cpu("portable", 2), {}, {})
        reduce, gather = Recorder(weights, group), Recorder(weights, group)
        reduce.all_reduce(reduce.input(max(widths)))
        gather.all_gather(gather.input(widths[rank]), widths)
        ids = np.arange(rank, rank + 5, dtype=np.uint32)
        group.broadcast(ids)
        return reduce.replay(None, terms[rank]), gather.replay(None, terms[rank, :, : widths[rank]].copy()), ids

    for reduced, gathered, ids in in_group(len(widths), run):
        np.testing.assert_array_equal(reduced, sum(terms))
        np.testing.assert_array_equal(gathered, np.hstack([terms[r, :, :width] for r, width in enumerate(widths)]))
        assert ids.tolist() == [0, 1, 2, 3, 4]


def test_the_fastest_instruction_set_is_chosen():
    assert instruction_set.choose_instruction_set() == _native.instruction_sets()[0]


def test_an_instruction_set_that_miscomputes_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["broken", "portable"])
    probe = instruction_set.probe
    monkeypatch.setattr(instruction_set, "probe", lambda name: probe("portable") + (name == "broken"))
    assert instruction_set.choose_instruction_set() == "portable"
    assert "The broken kernels give wrong results" in caplog.text


def test_integer_instructions_that_miscompute_are_passed_over(monkeypatch, caplog):
    fastest = _native.instruction_sets()[0]
    assert instruction_set.choose_integer_dots(fastest) == _native.integer_dots(fastest)[0]
    monkeypatch.setattr(_native, "integer_dots", lambda _: ["broken", "portable"])
    monkeypatch.setattr(instruction_set, "probe_integers", lambda _, dots: np.float32([dots == "broken"]))
    assert instruction_set.choose_integer_dots("portable") == "portable"
    assert "The broken kernels give wrong results" in caplog.text
