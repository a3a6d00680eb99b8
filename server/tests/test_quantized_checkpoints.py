"""GPTQ, AWQ, FP4 and bitsandbytes, against transformers on the same weights widened."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import quantized_files as files
import torch
from cases.experts import FAMILIES as WITH_EXPERTS
from cases.latent import FAMILIES as LATENT
from checkpoints import LLAMA, assert_matches, edit_json, load_reference, random_ids, save_tiny
from driving import arranged, complete, describe, load_cuda, on_ranks, start_engine
from packing import fp8_scheme, scheme
from quantized_files import assert_read_exactly, awq, bitsandbytes, gptq, save_quantized
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of, refusal_of
from stand_in_hub import serving
from test_mtp import save_with_head
from transformers import AwqConfig, GPTQConfig

from text_gen import formats, models
from text_gen.backends.fallback.source import Source
from text_gen.backends.loading import Loader
from text_gen.check.needs import measure
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.files import small_files
from text_gen.checkpoint.tensors import read_tensors
from text_gen.errors import Failure
from text_gen.formats import packing
from text_gen.formats.schemes import scheme_of
from text_gen.layers.layout import arrange
from text_gen.layers.moe import MoE
from text_gen.layers.split import Rank
from text_gen.layers.weights import Linear, find_all, linears
from text_gen.options import CheckOptions, Quantize
from text_gen.verify.dequantizers import Dequantizer

PROMPT = random_ids(35)
TOLERANCE = 2e-3
# Heads of 20 begin inside words, a block of 64 spans two rows, and 160 inputs end with half a group of 64.
SIZES = LLAMA | {"hidden_size": 96, "intermediate_size": 160, "head_dim": 20, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 4}
MOE = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
TOWER = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TOWER |= {"num_hidden_layers": 1, "image_size": 32, "patch_size": 16}
# The family and its sizes.
MODELS = {
    "llama": ("llama", SIZES),
    "experts": ("qwen3_moe", MOE),
    "gpt_oss": ("gpt_oss", WITH_EXPERTS["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 160}),
    "latent": ("deepseek_v3", LATENT["deepseek_v3"] | {"kv_lora_rank": 64, "v_head_dim": 32, "qk_nope_head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_head": 4, "n_layer": 1, "n_positions": 64}),
    "wrapper": ("llava", {"text_config": SIZES | {"model_type": "llama"}, "vision_config": TOWER}),
    "olmo": ("olmo", SIZES | {"head_dim": 12}),
}
PROJECTIONS = r"_proj$"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": NVFP4}}
DYNAMIC = {r"-:.*k_proj": {}, r"+:.*q_proj": {"bits": 8, "group_size": 64}, r"+:.*down_proj": {"sym": False}}


def transposed(write):
    def write_turned(weight):
        tensors, exact = write(weight.T)
        return tensors, exact.T

    return write_turned


# The model, its settings, and the writers by a pattern for the layers.
CASES = {
    "gptq": ("llama", GPTQ, {PROJECTIONS: gptq()}),
    "gptq with act-order, a ragged group and the head": (
        "llama",
        GPTQ | {"desc_act": True, "group_size": 64, "sym": True, "lm_head": True},
        {"_proj$|lm_head": gptq(4, 64, sym=True, act_order=True)},
    ),
    "gptq with act-order in groups of 48": (
        "llama",
        GPTQ | {"desc_act": True, "group_size": 48},
        {PROJECTIONS: gptq(4, 48, act_order=True)},
    ),
    "gptq in 2 bits with empty biases": ("llama", GPTQ | {"bits": 2}, {PROJECTIONS: gptq(2, bias=True)}),
    "gptq v2 in 3 bits": (
        "llama",
        GPTQ | {"bits": 3, "group_size": 16, "checkpoint_format": "gptq_v2"},
        {PROJECTIONS: gptq(3, 16, version=2)},
    ),
    "gptq in 8 bits by row": (
        "llama",
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
        {PROJECTIONS: gptq(8, -1)},
    ),
    "symmetric gptq v2 that calls itself v1": ("llama", GPTQ | {"sym": True}, {PROJECTIONS: gptq(sym=True, version=2)}),
    "gptq by layer": (
        "llama",
        GPTQ | {"sym": True, "dynamic": DYNAMIC},
        {"k_proj": None, "q_proj": gptq(8, 64, sym=True), "down_proj": gptq(), PROJECTIONS: gptq(sym=True)},
    ),
    "gptq of transposed layers": ("gpt2", GPTQ, {r"\.c_": transposed(gptq())}),
    "auto-round": (
        "llama",
        {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "group_size": 32, "sym": False}
        | {"extra_config": {"a": {"bits": 16, "data_type": "float"}, "b": {"bits": 5}}},
        {"q_proj": None, "down_proj": gptq(5, version=2), PROJECTIONS: gptq(version=2)},
    ),
    "gptq in a wrapper": ("wrapper", GPTQ, {"_proj$|lm_head": gptq()}),
    "awq": ("llama", AWQ, {PROJECTIONS: awq()}),
    "awq with the first expert left out": ("experts", AWQ, {r"experts\.0": None, PROJECTIONS: awq()}),
    "awq with latent attention": ("latent", AWQ, {"(kv_b|o)_proj": awq()}),
    "nf4": ("llama", NF4, {PROJECTIONS: bitsandbytes(nested=True)}),
    "fp4 stored as floats": (
        "llama",
        NF4 | {"bnb_4bit_quant_type": "fp4"},
        {PROJECTIONS: bitsandbytes("fp4", 128, storage=torch.bfloat16)},
    ),
    "llm.int8": ("llama", {"quant_method": "bitsandbytes", "load_in_8bit": True}, {PROJECTIONS: files.llm_int8}),
    "nvfp4": ("llama", NVFP4, {PROJECTIONS: files.nvfp4}),
    "mixed precision": ("experts", MIXED, {"experts|lm_head": files.nvfp4, PROJECTIONS: files.fp8}),
    "fp8 with nvfp4 experts": (
        "experts",
        MIXED | {"quant_method": "fp8"},
        {"experts": files.nvfp4, "_proj": files.fp8},
    ),
    "fp8 with mxfp4 experts": ("experts", {"quant_method": "fp8"}, {"experts": files.mxfp4, "_proj": files.fp8}),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, {"experts": files.gpt_oss_mxfp4}),
    "stacked nvfp4": ("gpt_oss", NVFP4, {"experts": files.stacked(files.nvfp4)}),
    "stacked fp8": ("gpt_oss", NVFP4 | {"quant_algo": "FP8"}, {"experts": files.stacked(files.fp8)}),
}
QUICK = ("gptq with act-order, a ragged group and the head", "awq with the first expert left out", "nf4", "mxfp4")
ALL = [case if case in QUICK else pytest.param(case, marks=pytest.mark.thorough) for case in CASES]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's quantized checkpoint and the widened one. Each is written once."""
    originals, cases = {}, {}

    def save(model, settings, writers):
        if model not in originals:
            family, sizes = MODELS[model]
            originals[model] = save_tiny(tmp_path_factory.mktemp("original"), family, dtype=torch.float16, **sizes)
        return save_quantized(originals[model], tmp_path_factory.mktemp("case"), settings, writers)

    def get(case):
        if not isinstance(case, str):
            return save(*case)
        cases[case] = cases.get(case) or save(*CASES[case])
        return cases[case]

    return get


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda case: shutil.copytree(saved(case)[0], tmp_path / "model")


def run(engine):
    return complete(engine, PROMPT, 3, chunk=30)


@pytest.mark.parametrize("case", CASES)
def test_every_rank_reads_exactly_its_weights(saved, case):
    assert plan_of(saved(case)[0], shards=3).backend == "native"
    assert_read_exactly(*saved(case), (1, 7))


@pytest.mark.parametrize("case", ["gptq v2 in 3 bits", "awq", "nf4"])
def test_reading_in_stretches_changes_nothing(saved, monkeypatch, case):
    monkeypatch.setattr(packing, "STRETCH_WORDS", 1)
    assert_read_exactly(*saved(case))


@pytest.mark.parametrize("case", ALL)
def test_both_back_ends_match_transformers(saved, quick_kernels, case):
    packed, widened = saved(case)
    assert_matches(widened, *answer_of(packed), TOLERANCE)
    assert_matches(widened, *on_ranks(packed, 4, run), TOLERANCE)
    assert_matches(widened, *run(start_engine(load_cuda(packed))), TOLERANCE)


@pytest.mark.parametrize("case", ALL)
def test_the_reference_of_verify_has_the_widened_weights(saved, case):
    (packed, widened), dequantizer = saved(case), Dequantizer()
    source = Source.find(packed, trust_remote_code=False, keep_wrapper=True)
    reference = replace(source, widen=dequantizer).load(torch.float32)
    torch.testing.assert_close(reference.state_dict(), load_reference(widened).state_dict(), rtol=3e-7, atol=0)
    assert "matrices dequantized by" in dequantizer.findings()[0].text


def test_a_family_that_is_not_native_is_widened_for_transformers(saved):
    packed, widened = saved(("olmo", GPTQ | {"desc_act": True}, {PROJECTIONS: gptq(act_order=True, bias=True)}))
    plan = plan_of(packed, quantize="gptq")
    assert "widened to floats" in str(plan) and plan.backend.startswith("transformers")
    assert plan.shards[0].weight_bytes == 4 * load_reference(widened).num_parameters()
    assert_matches(widened, *answer_of(packed, dtype=None, quantize="gptq"))
    assert "never rounded twice" in refusal_of(packed, quantize="int8")
    edit_tensors(packed, {"lm_head.weight": torch.ones(211, 96).char()})
    assert "`lm_head.weight` is int8" in refusal_of(packed)
    edit_tensors(packed, {f"{KEY}.scales": None})
    assert f"`{KEY}.scales` is missing" in refusal_of(packed)


@pytest.mark.parametrize("case", ["gptq", "awq", "nf4", "nvfp4", "mxfp4"])
def test_the_plan_is_the_same_before_the_download(saved, case):
    config, stored = Config.read(saved(case)[0]), read_tensors(saved(case)[0])
    headers = {name: replace(tensor, source=None) for name, tensor in stored.items()}
    after, by_headers, by_config = (measure(config, own, CheckOptions(model="")) for own in (stored, headers, None))
    assert by_headers.awaits_values and not after.awaits_values and not by_headers.faults
    assert after.shares(2, None)[1].quantized_bytes == by_headers.shares(2, None)[1].quantized_bytes > 0
    # Without the tensors, bitsandbytes' blocks are taken to fit the rows.
    guessed, held = (needs.shares(1, None)[0].quantized_bytes for needs in (by_config, after))
    assert case == "nf4" or guessed == held


@pytest.mark.parametrize(
    ("settings", "write"),
    [
        (GPTQ, gptq()),
        (GPTQ | {"bits": 2, "group_size": 128, "desc_act": True}, gptq(2, 128, act_order=True)),
        (GPTQ | {"bits": 3, "group_size": -1}, gptq(3, -1)),
        (AWQ, awq()),
        (NF4, bitsandbytes(nested=True)),
        (NVFP4, files.nvfp4),
        ({"quant_method": "fp8"}, files.mxfp4),
    ],
)
def test_weights_take_little_more_than_their_tensors(settings, write, tmp_path):
    tensors, _ = write(torch.empty(256, 512))
    save_file({f"layer{end}": one.contiguous() for end, one in tensors.items()}, tmp_path / "model.safetensors")
    config, linear = Config(tmp_path / "config.json", {"quantization_config": settings}), Linear("layer", 256, 512)
    form = scheme_of(linear, formats.stored_schemes(config), read_tensors(tmp_path)).form
    assert form.nbytes(256, 512, 0) < 1.15 * sum(one.nbytes for one in tensors.values())


@pytest.mark.thorough
def test_a_quantized_head_overrules_a_config_that_ties_it(saved, copy_of):
    edit_json((folder := copy_of(QUICK[0])) / "config.json", tie_word_embeddings=True)
    assert answer_of(folder) == answer_of(saved(QUICK[0])[0])


@pytest.mark.thorough
def test_an_mtp_head_may_be_quantized_and_is_left_out_if_it_is_damaged(tmp_path, caplog):
    save_with_head(original := tmp_path / "original", "glm4_moe")
    packed, widened = save_quantized(original, tmp_path, GPTQ, {r"(attn|experts?)\..*_proj$": gptq()})
    whole = models.describe(config := Config.read(packed), Rank(), mtp=True)
    tensors, expected = (arrange(whole, read_tensors(folder)).tensors for folder in (packed, widened))
    head = models.describe(config, Rank(), formats.choose_weights(config, whole, tensors), mtp=True).mtp
    [linear] = [linear for linear in linears(head) if linear.name.endswith("experts.7.down_proj")]
    read = linear.weight.read(linear.whole(), tensors, "float32").widened()
    assert (read == expected[f"{linear.name}.weight"].read()).all()
    assert plan_of(packed).drafts and answer_of(packed) == answer_of(packed, speculate=0)
    edit_tensors(packed, {f"{linear.name}.g_idx": torch.ones(linear.inputs).int()})
    assert not plan_of(packed).drafts and f"MTP head, since `{linear.name}.g_idx`" in caplog.text


@pytest.mark.thorough
def test_on_the_hub_sizes_are_known_before_the_download_and_values_checked_after_it(copy_of, tmp_path):
    edit_tensors(folder := copy_of("gptq"), {f"{KEY}.g_idx": torch.ones(96).int()})
    edit_json(folder / "config.json", quantization_config=...)
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ))
    with serving(tmp_path / "home", folder) as hub:
        before = hub.prepare({"run_directory": None})[-1]
        assert before["facts"]["quantize"] == "gptq" and "model.safetensors" not in hub.downloaded
        assert "checked again once they are downloaded" in before["text"]
        [fault] = hub.prepare()[-1]["faults"]
        assert fault["why"].startswith(f"`{KEY}.g_idx` does not put")


def test_scales_for_the_cache_alone_are_passed_over(saved, tmp_path):
    folder = shutil.copytree(saved("gptq")[1], tmp_path / "model")
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    edit_tensors(folder, {f"{KEY}.k_scale": torch.ones(())})
    assert answer_of(folder) == answer_of(saved("gptq")[1])


def test_the_settings_as_transformers_writes_them(saved, copy_of):
    folder = copy_of("gptq")
    edit_json(folder / "config.json", quantization_config=GPTQConfig(4, group_size=32, sym=False).to_dict())
    assert_read_exactly(folder, saved("gptq")[1])
    config = Config(folder / "config.json", {"quantization_config": json.loads(AwqConfig().to_json_string())})
    assert [one.group_size for one in formats.stored_schemes(config)] == [128]


def test_the_first_releases_of_compressed_tensors_name_their_field_otherwise(tmp_path):
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": scheme(4, 32)}}
    older, newer = (Config(tmp_path / "c", {f"{name}_config": settings}) for name in ("compression", "quantization"))
    assert formats.stored_schemes(older) == formats.stored_schemes(newer) != []
    assert formats.stored_format(Config(tmp_path / "c", {"compression_config": {"ratio": 2}})) is None


@pytest.mark.parametrize("junk", [None, True, -1, 0.5, 1 << 70, "", "x", [], [[]], {}, {"self": {"self": 1}}], ids=str)
def test_no_value_of_a_setting_ends_in_a_traceback(junk):
    def changed(fields):
        for name, value in fields.items():
            yield fields | {name: junk}
            yield from (fields | {name: own} for own in (changed(value) if isinstance(value, dict) else ()))

    groups = {
        "a": scheme(4, 32, actorder="group", type="int"),
        "b": fp8_scheme("block") | {"format": "float-quantized"},
    }
    compressed = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    linear, refused = Linear("layer", 64, 96), 0
    for settings in [compressed, *(settings for _, settings, _ in CASES.values())]:
        for own in changed({"quantization_config": settings}):
            try:
                schemes = formats.stored_schemes(Config(Path("nowhere/config.json"), own))
                assert all(one.as_stored(linear, None).form.nbytes(64, 96, 0) for one in schemes)
            except Failure:
                refused += 1
    assert refused


def test_the_experts_of_gpt_oss_are_split_by_whole_blocks():
    fields = {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64}
    fields |= {"num_hidden_layers": 1, "vocab_size": 8, "quantization_config": {"quant_method": "mxfp4"}}
    config = Config(Path("config.json"), fields)
    weights = formats.choose_weights(config, models.describe(config, Rank()), None)
    parts = (find_all(MoE, models.describe(config, Rank(index, 4), weights))[0] for index in range(4))
    assert [moe.down.first.inputs / 32 for moe in parts] == [23, 23, 22, 22]


@pytest.mark.parametrize("case", ["gptq", "nf4", "nvfp4", "mxfp4"])
def test_scales_do_not_decide_the_models_type(saved, case):
    packed = saved(case)[0]
    assert Loader(describe(packed), arranged(packed)).stored_dtype == plan_of(packed).dtype == "float16"


@pytest.mark.parametrize(
    ("case", "name", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True}),
        ("mixed precision", "hf_quant_config.json", {"quantization": MIXED}),
    ],
)
def test_settings_in_a_file_of_their_own(saved, copy_of, case, name, settings):
    edit_json((folder := copy_of(case)) / "config.json", quantization_config=...)
    (folder / name).write_text(json.dumps(settings))
    assert name in small_files({name}) and plan_of(folder).quantize
    assert_read_exactly(folder, saved(case)[1])


@pytest.mark.parametrize(
    ("case", "form", "agreeing"),
    [
        ("gptq", "gptq", {"gptq", "marlin"}),
        ("awq", "awq", {"awq", "marlin"}),
        ("nf4", "nf4", {"bitsandbytes", "bitsandbytes-nf4"}),
        ("llm.int8", "int8", {"bitsandbytes"}),
        ("nvfp4", "nvfp4", set()),
    ],
)
def test_the_flag_must_agree_with_the_files(saved, case, form, agreeing):
    for flag in get_args(Quantize):
        if flag in agreeing:
            assert plan_of(saved(case)[0], quantize=flag).quantize == form
        else:
            assert refusal_of(saved(case)[0], quantize=flag).startswith(f"--quantize {flag} cannot be used")


def test_the_names_of_bitsandbytes_round_a_model_that_is_not_quantized(saved, caplog):
    assert plan_of(saved("nf4")[1], quantize="bitsandbytes-nf4").quantize == "int4"
    assert "--quantize bitsandbytes-nf4 is served as int4" in caplog.text
    assert "this one is not quantized" in refusal_of(saved("gptq")[1], quantize="gptq")


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        (GPTQ | {"bits": 7}, "bits"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"group_size": "128"}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"dynamic": {"q": {"bits": 1}}}, "dynamic.q.bits"),
        (GPTQ | {"dynamic": ["q"]}, "dynamic"),
        (AWQ | {"version": "gemv"}, "version"),
        (AWQ | {"bits": 8}, "bits"),
        (GPTQ | {"quant_method": "auto-round"}, "packing_format"),
        (NF4 | {"bnb_4bit_quant_type": "int4"}, "bnb_4bit_quant_type"),
        (NVFP4 | {"group_size": 32}, "group_size"),
        (MIXED | {"quantized_layers": {"q": {"quant_algo": "W4A16_AWQ"}}}, "quantized_layers.q.quant_algo"),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(copy_of, settings, field):
    edit_json((folder := copy_of("gptq")) / "config.json", quantization_config=settings)
    assert f"`quantization_config.{field}` is " in refusal_of(folder)


KEY = "model.layers.1.self_attn.k_proj"
STATE = f"{KEY}.weight.quant_state.bitsandbytes__nf4"
STACK = "model.layers.0.mlp.experts.down_proj"


def edit_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("case", "name", "tensor", "words"),
    [
        ("gptq", f"{KEY}.g_idx", torch.arange(96).int(), "does not put 32 inputs into each group from 0 to 2"),
        ("gptq", f"{KEY}.g_idx", torch.arange(96).int() % 3, "so `desc_act` must be true"),
        ("gptq", f"{KEY}.qweight", torch.ones(24, 80).int(), "is [24, 80], but"),
        ("gptq", f"{KEY}.qzeros", None, "asks for"),
        ("gptq", f"{KEY}.bias", torch.ones(80), "is not zero"),
        (QUICK[0], f"{KEY}.g_idx", None, "asks for"),
        (QUICK[0], f"{KEY}.g_idx", -torch.ones(96).int(), "does not put 64 inputs"),
        (QUICK[0], f"{KEY}.qzeros", torch.ones(2, 10).int(), "so `sym` must be false"),
        ("awq", f"{KEY}.scales", torch.ones(3, 80).int(), "is int32"),
        ("nf4", STATE, files.as_bytes("{"), "is not the JSON object"),
        ("nf4", STATE, files.as_bytes('{"shape": [96, 80]}'), "has the shape [96, 80], where [80, 96]"),
        ("nf4", STATE, files.as_bytes('{"shape": [80, 96], "blocksize": 64}'), "has the nested_blocksize null"),
        ("nf4", STATE, None, "asks for"),
        ("nf4", f"{KEY}.weight.absmax", torch.ones(7).byte(), "is [7], but"),
        ("nf4", f"{KEY}.weight.quant_map", torch.full([16], torch.nan), "not finite"),
        ("llm.int8", f"{KEY}.weight_format", torch.tensor(1).byte(), "in a GPU's tiles"),
        ("nvfp4", f"{KEY}.weight_scale_2", torch.tensor(torch.inf), "is inf"),
        ("nvfp4", f"{KEY}.pre_quant_scale", torch.ones(96), "leaves no place"),
        ("mxfp4", f"{STACK}_blocks", torch.ones(4, 96, 4, 16).byte(), "not [4, 96, 5, 16]"),
        ("mxfp4", f"{STACK}_scales", torch.ones(3, 96, 5).byte(), "has shape [3, 96, 5]"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_damaged_tensor_is_named_before_loading(copy_of, case, name, tensor, words):
    edit_tensors(folder := copy_of(case), {name: tensor})
    assert f"`{name}`" in (refusal := refusal_of(folder)) and words in refusal
