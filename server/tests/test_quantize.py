"""Quantized models against transformers, which is given the same weights rounded and widened again."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from checkpoints import assert_matches, random_ids
from driving import complete, describe, load_backend, load_cuda, on_ranks, start_engine
from families import FAMILIES, marked, save_case
from safetensors.torch import load_file, save_file

from text_gen.backends.cpu import recorder
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.registry import REGISTRY
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers import layout
from text_gen.layers.forms import Integers
from text_gen.layers.weights import Dense, Matrix, find_all, replace_all

PROMPT = random_ids(35)
# In float32 the CPU rounds activations to 16 bits. Rounding the weights moves these models' logprobs by 0.01 and more.
CPU_TOLERANCE = 2e-3


def rounded(folder, quantize):
    """A copy of the checkpoint."""
    tensors = load_file(folder / "model.safetensors")
    # Views of the tensors, under the names that the family knows.
    views = {name: Tensor("float32", tuple(values.shape), values.numpy()) for name, values in tensors.items()}
    views = layout.arrange(describe(folder), views).tensors
    for matrix in find_all(Matrix, describe(folder, quantize=quantize)):
        if not isinstance(matrix.form, Integers):
            continue
        parts = []
        for piece in matrix.pieces:
            stored = torch.from_numpy(views[f"{piece.linear.name}.weight"].read())
            rows, columns = (slice(own.start, own.stop) for own in (piece.outputs, piece.inputs))
            parts.append((stored.T if piece.linear.transposed else stored)[rows, columns])
        widened = Quantized.of(torch.cat(parts), matrix.form.bits).to(torch.float32)
        for part, values in zip(parts, widened.split([len(part) for part in parts]), strict=True):
            part.copy_(values)
    result = shutil.copytree(folder, folder.with_name(quantize))
    save_file(tensors, result / "model.safetensors", {"format": "pt"})
    return result


def assert_shards_match_float_kernels(folder, quantize, ranks):
    """Each rank rounds its own part, and may round a shared head differently, so no checkpoint holds their weights."""
    pack = recorder.pack

    def widened(cpu, matrix, values):
        if isinstance(matrix.form, Integers) and matrix.size:
            weights = Quantized.of(torch.from_numpy(np.concatenate(values.parts)), matrix.form.bits).to(torch.float32)
            values = replace(values, parts=[weights.numpy()])
        return pack(cpu, replace_all(Dense, matrix, lambda _: Dense()), values)

    tokens, logprobs = on_ranks(folder, ranks, run, quantize)
    with patch.object(recorder, "pack", widened):
        _, expected = on_ranks(folder, ranks, lambda engine: complete(engine, tokens, 1), quantize)
    np.testing.assert_allclose(logprobs, expected[:-1], atol=CPU_TOLERANCE)
    assert logprobs != expected[:-1]


def run(engine):
    return complete(engine, PROMPT, 3, chunk=30)


@pytest.mark.parametrize("case", marked(FAMILIES))
def test_every_family_matches_transformers(tmp_path, without_triton, case):
    folder = save_case(tmp_path / "model", case)
    reference = rounded(folder, "int4")
    assert_matches(reference, *run(start_engine(load_backend(folder, quantize="int4"))), CPU_TOLERANCE)
    assert_matches(reference, *run(start_engine(load_cuda(folder, quantize="int4"))))
    assert_shards_match_float_kernels(folder, "int8", 2)


def test_uneven_shards_of_which_one_has_no_head(tmp_path):
    assert_shards_match_float_kernels(save_case(tmp_path / "model", "mixtral"), "int4", 5)


def test_by_default_activations_have_8_bits_which_cost_far_less_than_4_bit_weights(tmp_path):
    folder = save_case(tmp_path / "model", "mixtral")
    unquantized, exact, default = (
        np.array(complete(start_engine(load_backend(folder, dtype=dtype, quantize=quantize)), PROMPT, 1)[1][:-1])
        for dtype, quantize in (("float32", None), ("float32", "int4"), (None, "int4"))
    )
    assert 0 < np.abs(default - exact).mean() < np.abs(exact - unquantized).mean() / 4


@pytest.mark.parametrize("dtype", ["float32", None])
def test_chunks_change_no_bit(tmp_path, dtype):
    engine = start_engine(load_backend(save_case(tmp_path / "model", "mixtral"), dtype=dtype, quantize="int4"))
    assert complete(engine, PROMPT, 3, chunk=1) == complete(engine, PROMPT, 3, chunk=35)


@pytest.mark.thorough
@pytest.mark.parametrize(("case", "quantize"), [("mixtral", "int4"), ("gpt2", "int8")])
@pytest.mark.timeout(900)
def test_on_tritons_kernels(tmp_path, case, quantize):
    folder = save_case(tmp_path / "model", case)
    backend = load_cuda(folder, quantize=quantize, graph_sizes=(2,))
    assert_matches(rounded(folder, quantize), *run(start_engine(backend)))
    assert backend.kernels.replacements.keys() == REGISTRY.keys()


def test_int4_keeps_the_vocabulary_in_8_bits_and_routers_as_stored(tmp_path):
    model = describe(save_case(tmp_path / "model", "mixtral"), quantize="int4")
    by_name = {matrix.pieces[0].linear.name.split(".")[-1]: str(matrix.form) for matrix in find_all(Matrix, model)}
    assert by_name == {"embed_tokens": "int8", "lm_head": "int8", "gate": "floats"} | dict.fromkeys(
        ("q_proj", "o_proj", "w1", "w2"), "int4"
    )


def test_in_int4_small_weights_that_meet_large_activations_are_rounded_as_finely_as_the_rest():
    """The bound is what Q4_0 loses on weights of one size."""
    weights, x = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 200, 320), np.float32))
    weights[:, ::40] /= 100
    x[:, ::40] *= 100
    exact = x @ weights.T
    assert (x @ Quantized.of(weights, 4).to(torch.float32).T - exact).norm() < 0.086 * exact.norm()
