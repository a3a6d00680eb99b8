"""Triton's kernels on the 8-bit cache, in its interpreter against plain torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import random_ids
from driving import complete, load_backend, load_cuda, start_engine
from families import save_case
from paged_contracts import install
from test_cuda_attention import DEVICE, GROUPED, HEADS, thorough
from test_cuda_kernels import kernels as kernels
from test_cuda_kernels import self_tests as self_tests

from text_gen.backends.torch.attention.reference import self_test
from text_gen.backends.torch.cache import LayerCache, block_items
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.forward import rotate_and_cache
from text_gen.backends.torch.operations.latent import attend_latents, rotate_and_cache_latents
from text_gen.backends.torch.selection import choose_attention, make_attention
from text_gen.errors import Failure
from text_gen.layers.latent import LatentHeads
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.weights import Norm

KINDS = HEADS | {"key bias": replace(GROUPED, has_key_bias=True)}
# Counts and lengths. The first decode's keys are split.
BATCHES = ([20, 2], [70, 33]), ([1, 1], [290, 1])


@pytest.mark.parametrize(("pairs", "size", "bias"), [(0, 16, False), (5, 24, False), (12, 24, True), (128, 256, False)])
def test_heads_are_rotated_and_rounded(self_tests, kernels, pairs, size, bias):
    heads = Heads(6, 3, size, 1, Rope(np.ones(pairs), 100) if pairs else None, has_key_bias=bias)
    kernels.test(rotate_and_cache, self_tests, heads, True)


def test_integers_do_not_hide_a_nan(self_tests, kernels):
    heads = Heads(1, 1, 16, 1)
    new, memory = (
        self_tests.values(3, 1, 1, 16),
        self_tests.values(1, block_items(heads.cache, 8, self_tests.dtype, True)),
    )
    new[1:, 0, 0, 3] = torch.nan
    cache = LayerCache.over(heads, memory, int8=True)
    kernels[rotate_and_cache](*new, None, torch.tensor([2], device=DEVICE.where), cache)
    assert cache.keys.whole()[0, 2].isnan().all() and cache.values.whole()[0, 2].isnan().all()


@pytest.mark.parametrize(
    "kind", [own if own in ("sinks", "key bias") else pytest.param(own, marks=thorough) for own in KINDS]
)
@pytest.mark.parametrize("name", ["triton", "sdpa"])
def test_attention(self_tests, name, kind):
    attention = make_attention(name, DEVICE.specs, self_tests.dtype, [], int8_cache=True)
    for batch in BATCHES:
        self_test(self_tests, attention, KINDS[kind], *batch, int8=True)


def test_latents(self_tests, kernels):
    heads = LatentHeads(3, 44, Rope(np.ones(4), 100), True, 0.3, Norm("norm", 44, 1e-6))
    kernels.test(rotate_and_cache_latents, self_tests, heads, True)
    for batch in BATCHES:
        kernels.test(attend_latents, self_tests, heads, *batch, True)


@pytest.mark.stand_in
@pytest.mark.parametrize("name", ["flash", "flash3", "varlen"])
def test_a_library_is_refused(monkeypatch, name):
    install(monkeypatch)
    with pytest.raises(Failure, match="cannot read the 8-bit cache of --kv-cache-dtype"):
        choose_attention(name, [GROUPED], torch.float16, DEVICE, Collectives(), int8_cache=True)


@thorough
@pytest.mark.parametrize("case", ["llama", "gemma4_text", "deepseek_v3"])
def test_a_model_in_graphs_agrees_with_the_cpu(tmp_path, caplog, case):
    folder, prompt = save_case(tmp_path, case), random_ids(34)
    backend = load_cuda(folder, int8_cache=True, graph_sizes=(1,))
    tokens, logprobs = complete(start_engine(backend), prompt, 3, chunk=20)
    # A warning says that something has fallen back to plain torch.
    assert (backend.attention.name, backend.graph_sizes) == ("triton", [1])
    assert [own.message for own in caplog.records if own.name.startswith("text_gen")] == []
    expected = complete(start_engine(load_backend(folder, kv_cache_dtype="int8")), tokens, 1)[1][:-1]
    np.testing.assert_allclose(logprobs, expected, atol=0.03)
