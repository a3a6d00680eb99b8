"""Adapters on both back ends, against the same models with the adapters merged into their weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf_files
import numpy as np
import pytest
import torch
from adapting import HIGHEST_RANK, merged, random_adapter
from checkpoints import random_ids, save_tiny
from driving import ALONE, admit, arranged, describe, in_group
from families import FAMILIES, VARIANTS, marked, save_case
from interleaving import Request, assert_close, interleave, start_pager
from paging import Row
from proposing import make_backend, on_each_rank, use_quick_kernels
from quantized_files import awq, bitsandbytes, gptq, save_quantized

from text_gen import _native
from text_gen.backends.cpu.backend import CpuBackend
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.draft import DraftModel
from text_gen.backends.loading import Loader, MatrixValues
from text_gen.backends.lora import AdapterWeights, LowRank, MatrixUpdate, slice_adapter
from text_gen.layers.forms import Integers
from text_gen.layers.lora import Adapter, LoraLayer
from text_gen.layers.weights import Dense, Linear, Matrix
from text_gen.verify.gguf import write_dequantized

REQUESTS = [Request(random_ids(30 + 7 * index, index), slot) for index, slot in enumerate((1, 0, 2, 1))]
QUICK = {"llama", "deepseek_v3"}
ROOM = {"adapter_slots": 2, "max_lora_rank": HIGHEST_RANK}
KINDS = marked(["cpu", "torch"], {"cpu"})


@pytest.fixture(autouse=True)
def _quick_kernels(monkeypatch):
    use_quick_kernels(monkeypatch)


def starter(folder, adapters, dtype="float32", quantize=None, kind="cpu"):
    def start_rank(rank, group):
        model, tensors = describe(folder, rank, quantize), arranged(folder)
        backend = make_backend(kind, model, Loader(model, tensors), rank, group, dtype=dtype)
        pager = start_pager(backend, rank, **ROOM)
        for slot, adapter in enumerate(adapters, 1):
            backend.load_adapter(slot, slice_adapter(adapter, model, tensors))
        return pager

    return start_rank


def two_adapters(folder, kind="cpu"):
    model, for_gpu = describe(folder), kind == "torch"
    return [random_adapter(model, 0, for_gpu=for_gpu), random_adapter(model, 1, dora=True, share=0.8, for_gpu=for_gpu)]


def answers_when_merged(folder, adapters):
    model, answers = describe(folder), {}
    for slot, adapter in enumerate([Adapter({}), *adapters]):
        backend = CpuBackend(model, Loader(model, merged(model, arranged(folder), adapter)), "float32", ALONE, None)
        requests = [request._replace(adapter_slot=0) for request in REQUESTS]
        answers[slot] = interleave(start_pager(backend, ALONE).step, requests)
    for slot in (1, 2):
        assert np.abs(np.subtract(answers[slot][0].logprobs, answers[0][0].logprobs)).max() > 0.1
    return [answers[request.adapter_slot][index] for index, request in enumerate(REQUESTS)]


def assert_as_merged(folder, dense, rank_counts, tolerance, kind):
    expected = answers_when_merged(dense, adapters := two_adapters(dense, kind))
    for ranks in rank_counts:
        outputs = on_each_rank(ranks, starter(folder, adapters, kind=kind), lambda step: interleave(step, REQUESTS, 0))
        for output, own in zip(outputs, expected, strict=True):
            assert_close(output, own, tolerance)


@pytest.mark.parametrize("case", marked([*FAMILIES, *VARIANTS], QUICK))
def test_every_layer_of_a_family_takes_an_adapter(tmp_path, case):
    assert_as_merged(save_case(tmp_path, case), tmp_path, (2,) if case in VARIANTS else (1, 5), 5e-4, "cpu")


@pytest.mark.parametrize("case", marked(FAMILIES, {"llama"}))
def test_every_family_takes_an_adapter_on_the_torch_back_end(tmp_path, case):
    assert_as_merged(save_case(tmp_path, case), tmp_path, (2,), 5e-4, "torch")


@pytest.mark.parametrize("kind", KINDS)
def test_a_gguf_of_mixed_types(tmp_path, kind):
    kinds = {"attn_v": "Q6_K", "attn_k": "F16", "ffn_up": "Q5_0", "attn_output": "IQ4_XS", "token_embd": "Q5_K"}
    file = gguf_files.write(tmp_path / "mixed.gguf", gguf_files.llama_tensors("Q4_K", **kinds))
    found, _ = gguf_files.checked(file, tmp_path)
    assert_as_merged(found.folder, write_dequantized(found, tmp_path / "dense"), (1, 3), 2e-3, kind)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("settings", "write"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}, gptq(act_order=True)),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, awq()),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, bitsandbytes()),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_checkpoint(tmp_path, settings, write, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    original = save_tiny(tmp_path / "original", dtype=torch.float16, **sizes)
    assert_as_merged(*save_quantized(original, tmp_path, settings, {"_proj$": write}), (1, 2), 2e-3, kind)


@pytest.mark.parametrize(
    ("case", "dtype", "quantize"),
    [
        ("llama", "bfloat16", None),
        ("qwen3_moe", None, "int4"),
        pytest.param("llama", "float32", None, marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", "float16", "int8", marks=pytest.mark.thorough),
        pytest.param("qwen3_5_text", "bfloat16", None, marks=pytest.mark.thorough),
    ],
)
def test_bits_depend_on_the_request_alone(tmp_path, case, dtype, quantize):
    adapters = two_adapters(save_case(tmp_path, case))
    plain, step = (starter(tmp_path, own, dtype, quantize)(ALONE, None).step for own in ([], adapters))
    alone = [interleave(step if request.adapter_slot else plain, [request])[0] for request in REQUESTS]
    for seed in (None, 0, 1):
        assert interleave(step, REQUESTS, seed, alone) == alone


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("exact", [True, False])
def test_a_product_gains_its_terms_in_every_form(instruction_set, exact):
    rng, (outputs, inputs) = np.random.default_rng(0), (150, 75)
    shapes = (outputs, inputs), (23, inputs), (2, outputs)
    weight, x, (scales, bias) = (rng.standard_normal(shape, np.float32) for shape in shapes)
    # Too small for float16 as they are. The terms meet inside a panel, and leave a whole one alone.
    terms = [
        LowRank(first, *(size * rng.standard_normal(shape, np.float32) for size, shape in sizes))
        for first, rows, rank in ((0, 40, 3), (40, 20, 18), (100, 50, 1))
        for sizes in [((1e6, (rank, inputs)), (1e-7, (rows, rank)))]
    ]
    added = np.tile(bias, (len(x), 1))
    for first, a, b in terms:
        added[:, first : first + len(b)] += x @ a.T @ b.T
    has_adapter = np.array([1, 0, 1, 1, 0, 0, 1, 1, 1, 0, *[1] * 13], bool)
    dots = [(None, False), *((name, False) for name in _native.bf16_dots(instruction_set))]
    for bf16_dots, int16_dots in [*dots, (None, _native.has_int16_dots(instruction_set))]:
        cpu = _native.Cpu(instruction_set, 3, False, bf16_dots, None, True, int16_dots)
        for form in (Dense(), Dense(Integers(4))):
            matrix = Matrix((Linear("layer", outputs, inputs, weight=form).whole(),))
            weights = Weights.pack(cpu, [(matrix, MatrixValues.of([weight.astype("bfloat16")], None))], ())
            update = AdapterWeights({matrix: MatrixUpdate(tuple(terms), scales, bias)}, {})
            adapter, ops = weights.pack_adapter(update, exact=exact), Recorder(weights)
            ops.linear(ops.input(inputs), matrix)
            base, out = (
                ops.replay(None, x),
                ops.replay(None, x, adapters=[adapter if own else None for own in has_adapter]),
            )
            np.testing.assert_array_equal(out[~has_adapter], base[~has_adapter])
            np.testing.assert_allclose(
                out[has_adapter], (base * scales + added)[has_adapter], atol=3e-5 if exact else 5e-3
            )
            np.testing.assert_array_equal(out[-1:], ops.replay(None, x[-1:], adapters=[adapter]))


def test_a_tied_head_and_its_embedding_change_apart_and_a_bias_is_added_once(tmp_path):
    tied = save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    whole, name = describe(tied), "model.embed_tokens"
    layer = LoraLayer(np.ones((1, 72), np.float32), np.ones((211, 1), np.float32))
    biased = LoraLayer(np.ones((0, 100), np.float32), np.ones((72, 0), np.float32), lora_bias=np.ones(72, np.float32))
    for_head = slice_adapter(Adapter({name: layer}), whole, {})
    for_tokens = slice_adapter(Adapter({}, {name: layer}), whole, {})
    assert (list(for_head.linears), for_head.embeddings) == ([whole.vocabulary.head], {})
    assert (for_tokens.linears, list(for_tokens.embeddings)) == ({}, [whole.vocabulary.head])

    def has_bias(rank, _):
        adapter = Adapter({"model.layers.0.mlp.down_proj": biased})
        return [own.bias is not None for own in slice_adapter(adapter, describe(tied, rank), {}).linears.values()]

    assert in_group(3, has_bias) == [[True], [False], [False]]


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["llama", "qwen3_next"])
def test_a_draft_model_changes_no_output_of_an_adapter_on_the_torch_back_end(tmp_path, case):
    adapters, tensors = two_adapters(save_case(tmp_path / "model", case), "torch"), arranged(tmp_path / "model")
    model, expected = describe(tmp_path / "model"), answers_when_merged(tmp_path / "model", adapters)
    small = DraftModel(own := describe(save_tiny(tmp_path / "small")), Loader(own, arranged(tmp_path / "small")))
    backend = make_backend("torch", model, Loader(model, tensors), ALONE, None, small)
    step = start_pager(backend, ALONE, **ROOM).step
    for slot, adapter in enumerate(adapters, 1):
        backend.load_adapter(slot, slice_adapter(adapter, model, tensors))
    for output, own in zip(interleave(step, REQUESTS, 0, expected, lookahead=2), expected, strict=True):
        assert_close(output, own, 5e-4)
        assert output.proposals


def test_slots_are_overwritten_beside_steps_and_drafts_and_a_damaged_one_fails_alone(tmp_path):
    adapters, tensors = two_adapters(save_tiny(tmp_path)), arranged(tmp_path)
    model, small = (DraftModel(own := describe(tmp_path), Loader(own, tensors)) for _ in range(2))
    step = start_pager(backend := CpuBackend(*model, "float32", ALONE, None, small), ALONE).step
    expected = interleave(starter(tmp_path, adapters)(ALONE, None).step, REQUESTS)

    def load(slot, adapter):
        backend.load_adapter(slot, slice_adapter(adapter, model.decoder, tensors))

    load(1, adapters[0])
    with ThreadPoolExecutor(1) as pool:
        loads = [pool.submit(load, 2, adapters[index % 2]) for index in range(20)]
        assert interleave(step, REQUESTS[:2], 0) == expected[:2]
    assert not any(own.exception() for own in loads)
    outputs = interleave(step, REQUESTS, 0, expected, lookahead=2)
    assert [own[:2] for own in outputs] == [own[:2] for own in expected] and all(own.proposals for own in outputs)

    load(2, Adapter({name: replace(own, b=own.b * np.nan) for name, own in adapters[0].linears.items()}))
    admissions = [replace(admit(slot, REQUESTS[0].prompt), adapter_slot=slot) for slot in (2, 1)]
    result = step([Row(slot, 0, len(REQUESTS[0].prompt)) for slot in (2, 1)], admissions)
    assert list(result.errors) == [0] and result.tokens[1] == expected[0].tokens[0]
