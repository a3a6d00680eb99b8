"""Latent attention: the CPU's kernels against torch, what the cache holds, and the ways in which it is published."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import assert_matches, edit_json, random_ids
from driving import complete, load_backend, start_engine
from families import save_case
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of, refusal_of
from test_kernels import BLOCK, CPU, Harness, cache_for, ragged, rope

from text_gen import _native, models
from text_gen.backends.base import Batch
from text_gen.backends.cpu.cache import cpu_cache_layout
from text_gen.backends.torch.operations import latent
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.checkpoint.config import Config
from text_gen.layers.latent import LatentHeads
from text_gen.layers.split import Rank


def heads_of(harness, count, latent_dim=44, interleaved=True):
    return LatentHeads(count, latent_dim, rope(8), interleaved, 0.1, harness.norm(latent_dim))


def widths_of(heads):
    return [heads.num_heads * heads.latent_dim, heads.num_heads * heads.rope_dim, heads.cache.width]


def record(harness, heads, dtype, blocks):
    def attend(ops, *operands):
        return ops.apply(heads, *operands, ops.rotation(heads.rope))

    return harness.record(attend, widths_of(heads), cache_for(heads, dtype, blocks))


def attend_plainly(harness, heads, queries, rope_queries, keys):
    """Of one whole sequence, in float64, with each rotation as a product of complex numbers."""
    positions, norm = np.arange(len(keys)), harness.norms[heads.norm]
    turns = np.exp(1j * heads.rope.angles(positions, positions, positions).astype(float))[:, None]

    def rotate(x):
        x = x.reshape(len(keys), -1, heads.rope_dim)
        first, second = (x[..., ::2], x[..., 1::2]) if heads.interleaved else np.split(x, 2, -1)
        return (first + 1j * second) * turns

    latents, rope_keys = np.split(keys.astype(float), [heads.latent_dim], 1)
    latents = latents / np.sqrt((latents**2).mean(1, keepdims=True) + norm.epsilon) * norm.weight
    scores = queries.reshape(len(keys), heads.num_heads, -1) @ latents.T
    scores += (rotate(rope_queries) @ rotate(rope_keys)[:, 0].conj().T).real
    weights = np.exp(scores * heads.scale) * (positions <= positions[:, None, None])
    return (weights / weights.sum(-1, keepdims=True) @ latents).reshape(len(keys), -1)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize(
    ("count", "latent_dim", "dtype", "tolerance"),
    [(3, 44, "float32", 2e-5), (18, 6, None, 1e-3), (3, 45, "int8", 0.05)],
)
def test_it_is_right_and_the_same_to_the_bit_in_any_chunks(instruction_set, count, latent_dim, dtype, tolerance):
    # Three splits. With 18 heads, the whole prompt has more tiles and more tasks than are taken at once.
    harness, length, blocks = Harness(_native.Cpu(instruction_set, 3)), 530, 17
    heads = heads_of(harness, count, latent_dim, interleaved=count == 3)
    ops, tables = record(harness, heads, dtype, 2 * blocks), harness.rng.permutation(2 * blocks).reshape(2, -1)
    inputs = [harness.random(length, width) for width in widths_of(heads)]

    def run(spans, inputs=inputs):
        rows = np.concatenate(list(spans.values()))
        return ops.replay(ragged(tables.astype(np.uint32), spans), *(x[rows] for x in inputs))

    whole = run({0: range(length)})
    np.testing.assert_allclose(whole, attend_plainly(harness, heads, *inputs), atol=tolerance)
    # What a failed request left in the blocks must not reach the next.
    run({1: range(length)}, [np.full_like(x, np.nan) for x in inputs])
    for span in (range(31), range(31, 32), range(32, 255), range(255, 258), range(258, 529), range(529, 530)):
        beside = run({0: range(512, 513), 1: span})
        np.testing.assert_array_equal(beside, whole[[512, *span]])


@pytest.mark.parametrize(("dtype", "bad"), [(None, np.inf), ("int8", np.nan), ("float32", np.inf), ("float32", np.nan)])
@pytest.mark.parametrize("column", [0, -1])
def test_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(dtype, bad, column):
    harness = Harness(_native.Cpu(_native.instruction_sets()[0], 1))
    heads = heads_of(harness, 3)
    ops, batch = record(harness, heads, dtype, 1), Batch.of_prompt(np.zeros(24, np.uint32), BLOCK)
    inputs = [harness.random(24, width) for width in widths_of(heads)]
    expected = ops.replay(batch, *inputs)
    wanted = replace(batch, logits_indices=np.array([2, 23], np.uint32))
    np.testing.assert_array_equal(ops.replay(wanted, *inputs), expected[[2, 23]])
    inputs[2][13, column] = bad
    actual = ops.replay(batch, *inputs)
    np.testing.assert_array_equal(actual[:13], expected[:13])
    assert np.isnan(actual[13:]).all()


@pytest.mark.parametrize("batch", [([50, 2, 9], [50, 300, 65]), ([1, 1, 1], [1, 290, 64])], ids=["chunks", "decodes"])
@pytest.mark.parametrize("most_values", [latent.MOST_VALUES, 4000])
def test_the_torch_reference_whole_and_in_stretches(batch, most_values, monkeypatch):
    monkeypatch.setattr(latent, "MOST_VALUES", most_values)
    Kernels().test(latent.attend_latents, SelfTests(CPU, torch.float32), heads_of(Harness(None), 3), *batch)


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_rank_caches_one_latent_and_one_rope_key_for_a_token(ranks):
    sizes = {"hidden_size": 7168, "intermediate_size": 64, "num_attention_heads": 128, "num_hidden_layers": 2}
    config = Config(Path("config.json"), {"model_type": "deepseek_v3", "vocab_size": 10} | sizes)
    layout = cpu_cache_layout(models.describe(config, Rank(0, ranks)).cache_specs(), None)
    # Each of the two has a scale.
    assert layout.total_bytes(layout.least_blocks(32_768), slots=1) == 32_768 * 2 * ((512 + 64) * 2 + 8)


def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    folder = save_case(tmp_path, "deepseek_v3")
    expected = answer_of(folder)
    edit_json(folder / "config.json", model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc")
    assert plan_of(folder).backend == "native" and answer_of(folder) == expected
    edit_json(folder / "config.json", scoring_func="softmax")
    assert "`scoring_func`" in refusal_of(folder)


@pytest.mark.parametrize("kind", ["cpu", "torch"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_layer_of_keys_and_values_is_widened_without_loss(tmp_path, bits, kind):
    folder, reference = (save_case(tmp_path / name, "deepseek_v3") for name in ("packed", "reference"))
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.kv_b_proj"
    (outputs, inputs), half = tensors.pop(f"{name}.weight").shape, 2 ** (bits - 1)
    levels, scales = torch.randint(-half, half, (outputs, 48)), (torch.rand(outputs, 1) * 0.4 / half).bfloat16()
    save_file(tensors | {f"{name}.weight": levels[:, :inputs] * scales.float()}, reference / "model.safetensors")
    words = ((levels + half).view(outputs, -1, 32 // bits) << torch.arange(0, 32, bits)).sum(-1).int()
    packed = {
        "packed": words[:, : -(-inputs * bits // 32)].clone(),
        "scale": scales,
        "shape": torch.tensor([outputs, inputs]),
    }
    save_file(tensors | {f"{name}.weight_{part}": one for part, one in packed.items()}, folder / "model.safetensors")
    scheme = {"group_0": {"weights": {"num_bits": bits, "strategy": "channel"}}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": scheme}
    edit_json(folder / "config.json", quantization_config=settings)
    assert_matches(reference, *complete(start_engine(load_backend(folder, kind)), random_ids(45), 2))
