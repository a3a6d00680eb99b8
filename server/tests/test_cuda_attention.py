"""Each attention against plain torch: Triton's in its interpreter, and the libraries as models of their contracts."""

import inspect
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from paged_contracts import install, varlen_attn
from test_cuda_kernels import kernels as kernels
from test_cuda_kernels import self_tests as self_tests

from text_gen.backends.torch.attention.reference import SELF_TEST_BATCHES, self_test
from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.forward import rotate_and_cache
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.kernels import tiled_attention
from text_gen.backends.torch.operations.latent import attend_latents, rotate_and_cache_latents
from text_gen.backends.torch.selection import Unsupported, choose_attention, make_attention
from text_gen.backends.torch.self_tests import Mismatch, SelfTests
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.stored_heads import StoredHeads
from text_gen.errors import Failure
from text_gen.layers.latent import LatentHeads
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Norm

DEVICE = StandInDevice()
thorough = pytest.mark.thorough
GROUPED = Heads(6, 2, 24, 0.3)
HEADS = {
    "grouped": GROUPED,
    "one key": Heads(19, 1, 8, 0.3),
    "window": replace(GROUPED, window=17),
    "window of one": replace(GROUPED, window=1),
    "softcap": replace(GROUPED, softcap=2.0),
    "alibi": Heads(3, 3, 16, 0.25, alibi_slopes=(0.5, 0.1, 0.01)),
    "sinks": replace(GROUPED, window=40, sinks=Vector("sinks", (6,))),
    "large heads": Heads(2, 1, 512, 0.04),
    "all at once": Heads(4, 2, 80, 0.1, window=70, softcap=3.0, alibi_slopes=(0.3, 0.1, 0.03, 0.01)),
}
BEYOND = {"flash": {"sinks": "no attention sinks", "large heads": "no heads of size 512"}}
BEYOND["flash3"] = BEYOND["flash"] | {"alibi": "no ALiBi", "all at once": "no ALiBi"}
BEYOND["varlen"] = BEYOND["flash3"] | {"softcap": "no softcap"}
# Counts and lengths: a first chunk, later ones that cross pages and tiles, and decodes.
BATCHES = {"chunks": ([50, 2, 9], [50, 300, 65]), "decodes": ([1, 1, 1], [1, 290, 64])}


@pytest.fixture
def libraries(monkeypatch):
    install(monkeypatch)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("count", [3, pytest.param(20, marks=thorough)])
def test_latent_attention(self_tests, kernels, count, batch):
    heads = LatentHeads(count, 44, Rope(np.ones(4), 100), True, 0.3, Norm("norm", 44, 1e-6))
    kernels.test(attend_latents, self_tests, heads, *BATCHES[batch])


@pytest.mark.parametrize("interleaved", [False, True])
def test_latents_are_rotated_and_cached(self_tests, kernels, interleaved):
    heads = LatentHeads(11, 44, Rope(np.ones(3), 100), interleaved, 0.3, Norm("norm", 44, 1e-6))
    kernels.test(rotate_and_cache_latents, self_tests, heads)


@pytest.mark.parametrize(
    ("heads", "counts", "lengths", "least_splits"),
    [
        (GROUPED, [20, 2], [900, 7], 7),
        (GROUPED, [1, 1], [2200, 128], 17),
        # Some splits lie wholly after a query, or behind its window.
        (replace(HEADS["sinks"], window=200), [120], [1400], 2),
    ],
)
def test_few_queries_share_their_keys_among_many_processors(
    self_tests, monkeypatch, heads, counts, lengths, least_splits
):
    splits, attend = [], tiled_attention.attend
    monkeypatch.setattr(
        tiled_attention, "attend", lambda *arguments: splits.append(arguments[2].most) or attend(*arguments)
    )
    monkeypatch.setattr(tiled_attention, "_OVERHEAD_KEYS", 0)
    self_test(
        self_tests, tiled_attention.TritonAttention(DEVICE.specs._replace(processors=132)), heads, counts, lengths
    )
    assert splits[-1] >= least_splits


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", ["triton", "sdpa"])
def test_attention(self_tests, name, heads, batch):
    self_test(self_tests, make_attention(name, DEVICE.specs, self_tests.dtype, []), HEADS[heads], *BATCHES[batch])


@pytest.mark.stand_in
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(
    ("name", "heads"), [(name, own) for name in BEYOND for own in HEADS if own not in BEYOND[name]]
)
def test_an_adapter_against_a_model_of_its_librarys_contract(libraries, name, heads, batch):
    attention = make_attention(name, DEVICE.specs, torch.float16, [HEADS[heads]])
    self_test(SelfTests(DEVICE, torch.float16), attention, HEADS[heads], *BATCHES[batch])


# Images that are longer than the window and shorter, and that cross pages and tiles.
IMAGES = [50, 2, 9], [50, 300, 65]


@pytest.mark.parametrize("window", [None, 17])
@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("name", ["triton", "sdpa", "sdpa in small parts"])
def test_an_images_tokens_see_each_other(self_tests, name, int8, window):
    attention = SdpaAttention(4000) if "parts" in name else make_attention(name, DEVICE.specs, self_tests.dtype, [])
    heads = replace(GROUPED, window=window, bidirectional_images=True)
    self_test(self_tests, attention, heads, *IMAGES, int8, is_causal=False)


@thorough
@pytest.mark.parametrize("is_causal", [False, True])
def test_an_images_keys_are_shared_among_many_processors(self_tests, monkeypatch, is_causal):
    monkeypatch.setattr(tiled_attention, "_OVERHEAD_KEYS", 0)
    attention = tiled_attention.TritonAttention(DEVICE.specs._replace(processors=132))
    heads = replace(GROUPED, window=200, bidirectional_images=True)
    self_test(self_tests, attention, heads, [280], [700], is_causal=is_causal)


@pytest.mark.stand_in
@pytest.mark.parametrize("window", [None, 17])
@pytest.mark.parametrize("name", BEYOND)
def test_a_library_lets_an_images_tokens_see_each_other(libraries, name, window):
    heads = replace(GROUPED, window=window, bidirectional_images=True)
    attention = make_attention(name, DEVICE.specs, torch.float16, [heads])
    self_test(SelfTests(DEVICE, torch.float16), attention, heads, *IMAGES, is_causal=False)


def test_a_start_sees_an_attention_that_is_causal_within_an_image(monkeypatch):
    prefill = SdpaAttention.prefill
    monkeypatch.setattr(SdpaAttention, "prefill", lambda *own: prefill(*own[:3], replace(own[3], is_causal=True)))
    choose_attention("sdpa", [GROUPED], torch.float32, DEVICE, Collectives())
    with pytest.raises(Failure, match="sdpa cannot be used: Mismatch"):
        choose_attention("sdpa", [replace(GROUPED, bidirectional_images=True)], torch.float32, DEVICE, Collectives())


@pytest.mark.parametrize(("name", "heads"), [(name, own) for name in BEYOND for own in BEYOND[name]])
def test_a_library_is_passed_over_where_any_layer_is_beyond_it(libraries, name, heads):
    with pytest.raises(Unsupported, match=BEYOND[name][heads]):
        make_attention(name, DEVICE.specs, torch.float16, [GROUPED, HEADS[heads]])


def test_the_model_of_varlen_attn_takes_only_what_the_installed_one_does():
    real = inspect.signature(import_module("torch.nn.attention.varlen").varlen_attn).parameters
    if "block_table" in real:
        modelled = inspect.signature(varlen_attn).parameters
        assert [(own.name, own.kind) for own in real.values() if own.name in modelled] == [
            (own.name, own.kind) for own in modelled.values()
        ]
    else:
        with pytest.raises(Unsupported, match="no paging"):
            make_attention("varlen", DEVICE.specs, torch.float16, [GROUPED])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", ["grouped", "all at once"])
def test_sdpa_in_small_parts(self_tests, heads, batch):
    self_test(self_tests, SdpaAttention(most_values=4000), HEADS[heads], *BATCHES[batch])


def test_sdpa_does_not_pad_short_decodes_to_a_long_one(self_tests, monkeypatch):
    lengths, gathered, attend = [3] * 20 + [9000] + [5] * 20, [], torch.nn.functional.scaled_dot_product_attention

    def counting(queries, keys, *arguments, **options):
        gathered.append(keys.shape[0] * keys.shape[2])
        return attend(queries, keys, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    self_test(self_tests, SdpaAttention(), Heads(2, 2, 64, 0.1), [1] * len(lengths), lengths)
    assert len(gathered) == 3 and sum(gathered) < 3 * sum(lengths)


def test_a_page_past_what_32_bits_can_count(kernels):
    """The cache is never touched but for that page, so it takes no memory."""
    self_tests, attention = SelfTests(DEVICE, torch.float16), make_attention("triton", DEVICE.specs, torch.float16, [])
    heads = Heads(2, 1, 16, 0.25)
    page = 2**31 // (32 * 16) + 3
    keys, values = (torch.empty(page + 1, 32, 1, 16, dtype=torch.float16) for _ in range(2))
    cache, new = (
        LayerCache(heads, StoredHeads(keys), StoredHeads(values)),
        self_tests.values(1, 4, 16).split([2, 1, 1], dim=1),
    )
    queries = kernels[rotate_and_cache](*new, None, torch.tensor([page * 32]), cache)
    columns = (torch.tensor(column, dtype=torch.int32) for column in ([0, 1], [1], [[page]]))
    out = attention.decode(queries, cache, AttentionMetadata(*columns, np.ones(1), np.ones(1), 1))
    assert keys[page, 0].equal(new[1][0])
    assert out.equal(new[2].expand(1, 2, 16))


def test_a_start_sees_a_kernel_that_is_wrong_only_in_long_loops(monkeypatch):
    def attend(operands, tile, splits):
        out = SdpaAttention().prefill(operands.queries, LayerCache(GROUPED, *operands[1:3], None), operands.metadata)
        return out * (operands.metadata.seq_lens_cpu.max() <= 512 * splits.most)

    monkeypatch.setattr(tiled_attention, "attend", attend)
    monkeypatch.setattr(tiled_attention, "_OVERHEAD_KEYS", 0)
    device = StandInDevice(DEVICE.specs._replace(processors=132))
    self_test(
        SelfTests(device, torch.float32), tiled_attention.TritonAttention(device.specs), GROUPED, *SELF_TEST_BATCHES[0]
    )
    with pytest.raises(Failure, match="triton cannot be used"):
        choose_attention("triton", [GROUPED], torch.float32, device, Collectives())


def test_a_self_test_sees_a_window_that_is_off_by_one(self_tests):
    class Wider(SdpaAttention):
        def decode(self, queries, cache, metadata):
            return super().decode(queries, replace(cache, heads=replace(cache.heads, window=18)), metadata)

    with pytest.raises(Mismatch):
        self_test(self_tests, Wider(), HEADS["window"], *BATCHES["decodes"])
