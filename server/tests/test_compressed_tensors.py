"""Checkpoints that the compressed-tensors library wrote, against transformers on the same weights widened."""

import json
import shutil

import pytest
import torch
from checkpoints import LLAMA, assert_matches, edit_json, random_ids, save_tiny
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from driving import complete, describe, load_backend, load_cuda, on_ranks, start_engine
from packing import preset, save_packed, scheme
from quantized_files import assert_read_exactly
from safetensors.torch import load_file, save_file
from serving import plan_of, refusal_of

from text_gen import formats, models
from text_gen.backends.loading import Loader
from text_gen.backends.torch.weights import Weights
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.layers.split import Rank
from text_gen.layers.weights import Matrix, find_all

PROMPT = random_ids(35)
# The CPU rounds activations to 16 bits. Quantizing moves these models' logprobs by 0.01 and more.
CPU_TOLERANCE = 2e-3
# A KV head's queries are 96 inputs of `o_proj`, and the feed-forward has 5 groups of 64: neither halves into groups.
SIZES = LLAMA | {"hidden_size": 192, "intermediate_size": 320, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "head_dim": 32}
# The family, its sizes, and the schemes.
CASES = {
    "W4A16": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}, [scheme(4, 64)]),
    "W8A16 by channel, with ragged rows": ("llama", LLAMA, [scheme(8, None)]),
    "W4A16 by channel, with ragged rows": ("llama", LLAMA, [scheme(4, None)]),
    "two schemes and a dense layer": (
        "qwen2",
        SIZES,
        [scheme(4, 32, "re:.*mlp.(gate|up)_proj"), scheme(8, 64, "re:.*self_attn.*_proj", "lm_head")],
    ),
    "asymmetric": ("llama", SIZES, [scheme(4, 32, symmetric=False)]),
    "3, 6 and 2 bits": (
        "llama",
        SIZES,
        [
            scheme(3, 16, "re:.*[qo]_proj", symmetric=False),
            scheme(6, None, "re:.*(k|down)_proj", symmetric=False),
            scheme(2, 64, "re:.*up_proj"),
        ],
    ),
    "W8A8": ("llama", LLAMA, [preset("W8A8")]),
    "by tensor": ("llama", LLAMA, [preset("W8A8", "re:.*q_proj"), scheme(4, None, "re:.*up_proj", strategy="tensor")]),
    "NVFP4": ("llama", SIZES, [preset("NVFP4")]),
    "MXFP4 beside FP8": ("llama", SIZES, [preset("MXFP4A16", "re:.*mlp.*_proj"), preset("FP8", "re:.*o_proj")]),
    "fused projections": ("phi3", SIZES, [scheme(4, 64)]),
    "convolutions": (
        "lfm2",
        SIZES | {"layer_types": ["conv", "full_attention"]},
        [scheme(4, 64, r"re:.*(_proj|\.w\d)$")],
    ),
    "experts": ("qwen3_moe", SIZES | EXPERTS, [scheme(4, 32, r"re:.*_proj$")]),
}
QUICK = ("W4A16 by channel, with ragged rows", "3, 6 and 2 bits", "W8A8", "NVFP4", "convolutions", "experts")


def save_case(folder, case):
    family, sizes, schemes = CASES[case]
    original = save_tiny(folder / "original", family, dtype=torch.bfloat16, **sizes)
    return save_packed(original, folder / "packed", folder / "widened", schemes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("saved"), "W4A16")


@pytest.fixture
def packed(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


def run(engine):
    return complete(engine, PROMPT, 3, chunk=30)


@pytest.mark.parametrize(
    "case", [case if case in QUICK else pytest.param(case, marks=pytest.mark.thorough) for case in CASES]
)
def test_both_back_ends_match_transformers(tmp_path, without_triton, case):
    packed, widened = save_case(tmp_path, case)
    assert_read_exactly(packed, widened, (1, 3))
    assert plan_of(packed).tensors_checked
    assert_matches(widened, *run(start_engine(load_cuda(packed))))
    for ranks in (1, 2):
        assert_matches(widened, *on_ranks(packed, ranks, run), CPU_TOLERANCE)


def test_more_shards_than_groups(saved):
    assert_matches(saved[1], *on_ranks(saved[0], 6, run), CPU_TOLERANCE)


@pytest.mark.thorough
def test_on_tritons_kernels(tmp_path):
    packed, widened = save_case(tmp_path, "experts")
    assert_matches(widened, *run(start_engine(load_cuda(packed, graph_sizes=(2,)))))


@pytest.mark.parametrize("rank", [Rank(), Rank(0, 2), Rank(1, 2)], ids=str)
def test_no_weight_is_rounded_again_and_the_plan_has_their_size(saved, rank):
    model, expected = describe(saved[0], rank), load_file(saved[1] / "model.safetensors")
    weights, held = Weights(model, torch.bfloat16, torch.device("cpu")), 0
    weights.load(Loader(model, read_tensors(saved[0])))
    for matrix in find_all(Matrix, model):
        weight = weights.linears[matrix].weight
        parts = [expected[f"{one.linear.name}.weight"][one.outputs][:, one.inputs] for one in matrix.pieces]
        assert torch.equal(weight.to(torch.float32), torch.cat(parts))
        held += weight.nbytes
    plan = plan_of(saved[0], shards=rank.count)
    assert (plan.quantize, plan.shards[rank.index].weight_bytes) == ("int4", held)


def test_chunks_change_no_bit(saved):
    engine = start_engine(backend := load_backend(saved[0]))
    assert complete(engine, PROMPT, 3, chunk=1) == complete(engine, PROMPT, 3, chunk=35)
    assert backend.info.dtype == "int4"


def test_before_the_tensors_can_be_seen_the_projections_count_as_packed(saved):
    config = Config.read(saved[0])
    guessed = models.describe(config, Rank(), formats.choose_weights(config, models.describe(config, Rank()), None))
    sizes = [[matrix.nbytes(2) for matrix in find_all(Matrix, model)] for model in (guessed, describe(saved[0]))]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("config_groups.group_0.format", "nvfp4-pack-quantized"),
        ("config_groups.group_0.weights.type", "codebook"),
        ("config_groups.group_0.weights.num_bits", 7),
        ("config_groups.group_0.weights.actorder", "other"),
        ("config_groups.group_0.weights.strategy", "block"),
        ("config_groups.group_0.weights.group_size", 24),
        ("config_groups", {}),
        ("transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("sparsity_config.format", "sparse-24-bitmask"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(packed, path, value):
    part = settings = json.loads((packed / "config.json").read_text())["quantization_config"]
    *sections, name = path.split(".")
    for section in sections:
        part = part.setdefault(section, {})
    part[name] = value
    edit_json(packed / "config.json", quantization_config=settings)
    assert f"`quantization_config.{path}` is " in refusal_of(packed)


KEY = "model.layers.1.self_attn.k_proj"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight_scale": torch.ones(64, 3).int()}, f"`{KEY}.weight_scale` is int32"),
        ({"weight_scale": torch.ones(64, 6).bfloat16()}, f"`{KEY}.weight_scale` is [64, 6], but"),
        ({"weight_scale": None}, f"asks for `{KEY}.weight_scale`"),
        ({"weight_packed": torch.ones(64, 24)}, f"`{KEY}.weight_packed` is float32"),
        ({"weight_zero_point": torch.ones(8, 3)}, f"`{KEY}.weight_zero_point` is float32"),
        ({"weight_shape": torch.tensor([64, 190])}, f"`{KEY}.weight_shape` says [64, 190], but"),
        ({"weight_g_idx": torch.zeros(192, dtype=torch.int32)}, f"`{KEY}.weight_g_idx` does not put 64 inputs"),
        ({"weight_packed": None, "weight": torch.ones(64, 192)}, f"leaves no place for `{KEY}.weight_s"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused_by_name(packed, changes, words):
    tensors = {name: tensor.clone() for name, tensor in load_file(packed / "model.safetensors").items()}
    tensors |= {f"{KEY}.{name}": tensor for name, tensor in changes.items()}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, packed / "model.safetensors")
    assert words in refusal_of(packed)


def test_act_order_as_older_releases_wrote_it(saved, packed, tmp_path):
    """The same groups, with the inputs shuffled. A layer that was never reordered has indices of -1."""
    expected = shutil.copytree(saved[1], tmp_path / "expected")
    tensors, weights = (load_file(folder / "model.safetensors") for folder in saved)
    for layer in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
        shape = tensors[f"{layer}.weight_shape"].tolist()
        order = torch.arange(shape[1]) if layer == KEY else torch.randperm(shape[1])
        levels = unpack_from_int32(tensors[f"{layer}.weight_packed"], 4, shape)
        tensors[f"{layer}.weight_packed"] = pack_to_int32(levels[:, order], 4)
        tensors[f"{layer}.weight_g_idx"] = torch.full(shape[1:], -1).int() if layer == KEY else (order // 64).int()
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"][:, order].contiguous()
    save_file(tensors, packed / "model.safetensors")
    save_file(weights, expected / "model.safetensors")
    assert_read_exactly(packed, expected, (1, 2))


def test_it_is_not_quantized_again(packed):
    assert "it is quantized with compressed-tensors already" in refusal_of(packed, quantize="int8")
