"""FP8 checkpoints that compressed-tensors and transformers wrote, against transformers on the same weights widened."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from cases.hybrids import FAMILIES as HYBRIDS
from cases.latent import FAMILIES as LATENT
from checkpoints import LLAMA, assert_matches, edit_json, random_ids, save_tiny
from driving import arranged, complete, describe, load_cuda, on_ranks, start_engine
from packing import fp8_scheme, save_packed, scheme
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of, refusal_of
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from text_gen import formats, models
from text_gen.backends.loading import Loader
from text_gen.backends.torch.fp8 import Float8
from text_gen.backends.torch.weights import Weights
from text_gen.checkpoint.config import Config
from text_gen.layers.split import Rank
from text_gen.layers.weights import Matrix, find_all

PROMPT = random_ids(35)
# These models are wider than most tiny ones, so their float32 sums differ more.
TOLERANCE = 1e-3
# Three blocks of queries and of the feed-forward, which do not halve. The keys and the values are half a block each.
BLOCKS = LLAMA | {"hidden_size": 384, "intermediate_size": 384, "num_key_value_heads": 1, "head_dim": 64}
RAGGED = LLAMA | {"hidden_size": 168, "intermediate_size": 300}
EXPERTS = BLOCKS | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "num_key_value_heads": 2}
PROJECTIONS = "re:.*_proj"
# The family, its sizes, and the schemes.
CASES = {
    "by block": ("llama", BLOCKS, [fp8_scheme("block", activations="dynamic")]),
    "by ragged block": ("qwen2", RAGGED, [fp8_scheme("block")]),
    "by channel, with the vocabulary": ("llama", LLAMA, [fp8_scheme("channel", "Linear", activations="dynamic")]),
    "by tensor": ("qwen2", LLAMA, [fp8_scheme("tensor", activations="static")]),
    "beside integers and a dense layer": (
        "llama",
        BLOCKS,
        [fp8_scheme("channel", "re:.*[qk]_proj"), fp8_scheme("tensor", "re:.*v_proj"), scheme(4, 32, "re:.*down_proj")],
    ),
    "fused projections": ("phi3", RAGGED, [fp8_scheme("block")]),
    "experts": ("qwen3_moe", EXPERTS, [fp8_scheme("block")]),
    "latent attention": ("deepseek_v3", LATENT["deepseek_v3"] | {"v_head_dim": 64}, [fp8_scheme("block", PROJECTIONS)]),
    "Mamba": ("nemotron_h", HYBRIDS["nemotron_h"], [fp8_scheme("tensor")]),
    "gated delta net": ("qwen3_5_text", HYBRIDS["qwen3_5_text"], [fp8_scheme("channel", r"re:.*_proj(_qkv|_z)?$")]),
}


def save_case(folder, case):
    family, sizes, schemes = CASES[case]
    original = save_tiny(folder / "original", family, dtype=torch.bfloat16, **sizes)
    return save_packed(original, folder / "packed", folder / "widened", schemes)


def edit_tensors(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def run(engine):
    return complete(engine, PROMPT, 3, chunk=30)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("saved"), "by block")


@pytest.fixture
def packed(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


@pytest.mark.parametrize("case", CASES)
def test_both_back_ends_match_transformers(tmp_path, quick_kernels, case):
    packed, widened = save_case(tmp_path, case)
    assert plan_of(packed).quantize == "fp8"
    assert_matches(widened, *run(start_engine(load_cuda(packed))), TOLERANCE)
    for ranks in (1, 2):
        # The CPU rounds activations to 16 bits for integers.
        assert_matches(widened, *on_ranks(packed, ranks, run), 1e-2 if "integers" in case else TOLERANCE)


def test_more_shards_than_blocks(saved):
    assert_matches(saved[1], *on_ranks(saved[0], 5, run), TOLERANCE)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["by ragged block", "by channel, with the vocabulary"])
def test_on_tritons_kernels(tmp_path, caplog, case):
    packed, widened = save_case(tmp_path, case)
    assert_matches(widened, *run(start_engine(load_cuda(packed, graph_sizes=(2,)))), TOLERANCE)
    assert "plain torch" not in caplog.text


def quantize_with_transformers(folder, **settings):
    """Its own rounding, names and config. It leaves out the layers that blocks do not divide."""
    config = FineGrainedFP8Config(**settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(tensors):
        return tensors | quantizer.convert({name: one for name, one in tensors.items() if "_proj" in name})

    edit_tensors(folder, quantize)
    edit_json(folder / "config.json", quantization_config=config.to_dict())


def widen(folder, target):
    def multiply(tensors):
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            scales, own = tensors.pop(name).float(), name.removesuffix("_scale_inv")
            tensors[own] = tensors[own].float() * torch.kron(
                scales,
                torch.ones([size // count for size, count in zip(tensors[own].shape, scales.shape, strict=True)]),
            )
        return tensors

    edit_tensors(shutil.copytree(folder, target), multiply)
    edit_json(target / "config.json", quantization_config=...)
    return target


@pytest.mark.parametrize("settings", [{}, {"scale_fmt": "ue8m0"}, {"weight_block_size": (64, 384)}], ids=str)
def test_the_fp8_method_as_transformers_writes_it(tmp_path, settings):
    folder = save_tiny(tmp_path / "model", "qwen3", dtype=torch.bfloat16, **BLOCKS | {"num_key_value_heads": 2})
    quantize_with_transformers(folder, **settings)
    assert plan_of(folder).quantize == "fp8"
    assert_matches(widen(folder, tmp_path / "widened"), *answer_of(folder, quantize="fp8"), TOLERANCE)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_are_those_of_separate_layers(tmp_path, transposed):
    quantize_with_transformers(folder := save_tiny(tmp_path, "qwen3_moe", dtype=torch.bfloat16, **EXPERTS))
    expected = answer_of(folder)

    def stack(tensors):
        for start in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
                for suffix in ("", "_scale_inv"):
                    own = [
                        [tensors.pop(f"{start}.{at}.{part}_proj.weight{suffix}") for part in parts] for at in range(3)
                    ]
                    stacked = torch.stack([torch.cat(expert) for expert in own])
                    tensors[f"{start}.{name}_proj{suffix}"] = stacked.mT if transposed else stacked
        return tensors

    edit_tensors(folder, stack)
    assert answer_of(folder) == expected
    edit_tensors(folder, lambda own: own | {"model.layers.0.mlp.experts.gate_up_proj_scale_inv": torch.ones(3, 3, 3)})
    assert "gives no whole blocks" in refusal_of(folder)


@pytest.mark.parametrize(
    ("settings", "own_file", "scale", "calibration"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, None, "weight_scale", "input_scale"),
        ({"quant_method": "fp8", "weight_block_size": None}, None, "weight_scale_inv", "activation_scale"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, None, "weight_scale", "k_scale"),
        ({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, None, "weight_scale", "v_scale"),
        (..., {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, "weight_scale", "input_scale"),
    ],
)
def test_the_spellings_of_a_scale_for_each_tensor(tmp_path, settings, own_file, scale, calibration):
    folder, widened = save_case(tmp_path, "by tensor")

    def respell(tensors):
        for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
            tensors[f"{layer}.{calibration}"] = tensors.pop(f"{layer}.input_scale")
            tensors[f"{layer}.{scale}"] = tensors.pop(f"{layer}.weight_scale").float().reshape(())
        return tensors

    edit_tensors(folder, respell)
    edit_json(folder / "config.json", quantization_config=settings)
    if own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": own_file}))
    assert_matches(widened, *answer_of(folder), TOLERANCE)


@pytest.mark.parametrize("rank", [Rank(), Rank(0, 2), Rank(1, 2)], ids=str)
def test_no_weight_is_rounded_again_and_the_plan_has_their_size(saved, rank):
    model, expected = describe(saved[0], rank), load_file(saved[1] / "model.safetensors")
    weights, held = Weights(model, torch.bfloat16, torch.device("cpu")), 0
    weights.load(Loader(model, arranged(saved[0])))
    for matrix in find_all(Matrix, model):
        weight = weights.linears[matrix].weight
        parts = [expected[f"{one.linear.name}.weight"][one.outputs][:, one.inputs] for one in matrix.pieces]
        assert torch.equal(weight.to(torch.float32), torch.cat(parts))
        held += weight.codes.nbytes + weight.scales.nbytes if isinstance(weight, Float8) else weight.nbytes
    for on_gpu in (True, False):
        plan = plan_of(saved[0], shards=rank.count, on_gpu=on_gpu)
        assert (plan.dtype, plan.shards[rank.index].weight_bytes) == ("bfloat16", held)


def test_rows_share_a_scale_only_where_the_blocks_stay_whole(saved):
    forms = {one.pieces[-1].linear.name.rpartition(".")[2]: one.form for one in find_all(Matrix, describe(saved[0]))}
    assert [forms[name].block_outputs for name in ("v_proj", "o_proj", "up_proj")] == [1, 128, 128]


def test_float32_scales_do_not_decide_the_models_type(tmp_path):
    quantize_with_transformers(folder := save_tiny(tmp_path, "qwen3_moe", dtype=torch.float16, **EXPERTS))
    assert Loader(describe(folder), arranged(folder)).stored_dtype == plan_of(folder).dtype == "float16"


def test_before_the_tensors_can_be_seen_the_projections_count_as_fp8(saved):
    config = Config.read(saved[0])
    guessed = models.describe(config, Rank(), formats.choose_weights(config, models.describe(config, Rank()), None))
    assert [one.form for one in find_all(Matrix, guessed)] == [one.form for one in find_all(Matrix, describe(saved[0]))]


def test_reading_needs_no_torch(saved):
    program = f"""if True:
        import pathlib, sys
        from text_gen.checkpoint.config import Config
        from text_gen.options import ShardOptions
        from text_gen.shard.backend import load_backend
        folder = pathlib.Path({str(saved[0])!r})
        backend = load_backend(Config.read(folder), ShardOptions(folder=folder, rendezvous_file=folder), print)
        assert backend.info.dtype == "fp8" and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_the_flag_must_agree_with_the_files(saved):
    for flag in ("fp8", "compressed-tensors"):
        assert plan_of(saved[0], quantize=flag).quantize == "fp8"
        assert "this one is not quantized" in refusal_of(saved[1], quantize=flag)
    assert "never rounded twice" in refusal_of(saved[0], quantize="int8")


def compressed(weights=None, **group):
    own = fp8_scheme("block")
    own |= group | {"weights": own["weights"] | (weights or {})}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group": own}}


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size"),
        ({"quant_method": "fp8", "quant_algo": "W4A8_AWQ"}, "quant_algo"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        (compressed({"strategy": "group"}), "strategy"),
        (compressed({"symmetric": False}), "symmetric"),
        (compressed(format="mxfp8-quantized"), "format"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(packed, settings, field):
    edit_json(packed / "config.json", quantization_config=settings)
    assert f".{field}` is " in refusal_of(packed)


KEY = "model.layers.1.self_attn.k_proj"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight_scale": torch.ones(2, 2)}, f"`{KEY}.weight_scale` is [2, 2], but"),
        ({"weight_scale": torch.ones(1, 3, dtype=torch.int32)}, f"`{KEY}.weight_scale` is int32"),
        ({"weight_scale": None}, f"asks for `{KEY}.weight_scale`"),
        ({"weight_zero_point": torch.ones(1, 2)}, f"leaves no place for `{KEY}.weight_zero_point`"),
        ({"weight": torch.ones(64, 384)}, f"leaves no place for `{KEY}.weight_scale`"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused_by_name(packed, changes, words):
    edit_tensors(packed, lambda tensors: tensors | {f"{KEY}.{name}": tensor for name, tensor in changes.items()})
    assert words in refusal_of(packed)


def test_fp8_tensors_without_settings_are_refused(packed):
    edit_json(packed / "config.json", quantization_config=...)
    assert "is float8_e4m3fn" in refusal_of(packed)
