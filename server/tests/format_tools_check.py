"""Checkpoints that AutoRound, bitsandbytes and ModelOpt wrote, against what those tools make of them.

`make test-formats` installs the tools and runs this.
"""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from cases.experts import FAMILIES as WITH_EXPERTS
from checkpoints import LLAMA, assert_matches, edit_json, load_reference, random_ids, save_tiny
from driving import complete, on_ranks
from quantized_files import assert_read_exactly
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of

from text_gen.backends.fallback.source import Source
from text_gen.verify.dequantizers import Dequantizer

PROMPT = random_ids(35)
SIZES = LLAMA | {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "llama": SIZES | {"num_hidden_layers": 1},
    "qwen3_moe": SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": WITH_EXPERTS["gpt_oss"] | SIZES | {"head_dim": 32},
}


def original(tmp_path, family="llama"):
    return save_tiny(tmp_path / "original", family, dtype=torch.bfloat16, **MODELS[family])


def save_widened(source, weights):
    """`weights` are by their names in the file, and replace those of the `source`."""
    folder = shutil.copytree(source, source.with_name("widened"))
    tensors = load_file(source / "model.safetensors")
    assert weights and weights.keys() <= tensors.keys()
    exact = {name: tensor.float().contiguous().clone() for name, tensor in (tensors | weights).items()}
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", dtype="float32")
    return folder


def assert_served(packed, widened, form, library=None):
    shutil.copy(widened / "tokenizer.json", packed)
    assert plan_of(packed).quantize == form
    assert_read_exactly(packed, widened, (1, 3))
    assert_matches(widened, *answer_of(packed), 2e-3)
    assert_matches(widened, *on_ranks(packed, 3, lambda engine: complete(engine, PROMPT, 3)), 2e-3)
    dequantizer = Dequantizer()
    reference = replace(Source.find(packed, trust_remote_code=False), widen=dequantizer).load(torch.float32)
    torch.testing.assert_close(reference.state_dict(), load_reference(widened).state_dict(), rtol=3e-7, atol=0)
    assert not library or any(finding.text.endswith(f"by {library}") for finding in dequantizer.findings())


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16", "llm_int8_skip_modules": ["k_proj", "lm_head"]},
        {"load_in_8bit": True},
    ],
    ids=str,
)
def test_bitsandbytes(tmp_path, settings):
    import bitsandbytes

    source, config = original(tmp_path), transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(packed := tmp_path / "packed")
    weights = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, bitsandbytes.nn.Params4bit):
            weight.quant_state.dtype = torch.float32
            weights[name] = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        elif isinstance(weight, bitsandbytes.nn.Int8Params):
            weights[name] = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    form = config.bnb_4bit_quant_type if config.load_in_4bit else "int8"
    assert_served(packed, save_widened(source, weights), form, "bitsandbytes")


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("auto_gptq", {"bits": 4, "sym": True}),
        ("auto_gptq", {"bits": 4, "sym": False, "layer_config": {"down_proj": {"bits": 8}, "k_proj": {"bits": 16}}}),
        ("auto_gptq", {"bits": 3, "sym": False}),
        ("auto_gptq", {"bits": 2, "sym": True}),
        ("auto_gptq", {"bits": 8, "sym": True, "group_size": -1}),
        ("auto_awq", {"bits": 4, "sym": False}),
        ("auto_round", {"bits": 4, "sym": True, "layer_config": {"down_proj": {"bits": 2}}}),
        ("auto_round", {"bits": 4, "sym": False}),
        ("auto_round", {"bits": 3, "sym": False}),
    ],
    ids=str,
)
def test_auto_round(tmp_path, layout, settings):
    from auto_round import AutoRound

    source = original(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))
    tool = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **{"group_size": 64} | settings)
    tool.quantize_and_save(str(tmp_path / "packed"), format=layout)
    [config] = (tmp_path / "packed").rglob("config.json")
    tensors = {name: one for file in config.parent.glob("*.safetensors") for name, one in load_file(file).items()}
    stated, weights = json.loads(config.read_text())["quantization_config"], {}
    for name, weight in load_file(source / "model.safetensors").items():
        start = name.removesuffix("weight")
        if f"{start}qweight" in tensors:
            parts = {key.removeprefix(start): one for key, one in tensors.items() if key.startswith(start)}
            weights[name] = _widen_auto_round(
                stated.get("packing_format", stated["quant_method"]), parts, *weight.shape
            )
            assert (weights[name] - weight).norm() < 0.6 * weight.float().norm()
    form = "awq" if "awq" in stated.get("packing_format", stated["quant_method"]) else "gptq"
    assert_served(config.parent, save_widened(source, weights), form, "auto_round" if form == "awq" else None)


def _widen_auto_round(layout, parts, outputs, inputs):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    group, scales = inputs // len(parts["scales"]), parts["scales"].float()
    if "awq" in layout:
        return dequantize_gemm(parts["qweight"], parts["qzeros"], scales, 4, group).T
    kind = qlinear_torch_zp.QuantLinear if layout.endswith("gptq") else qlinear_torch.QuantLinear
    layer = kind(32 * len(parts["qweight"]) // inputs, group, inputs, outputs, False)
    layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], scales
    return torch.cat([layer(rows) for rows in torch.eye(inputs).split(64)]).T


@pytest.mark.parametrize(
    ("family", "recipe", "form"),
    [
        ("llama", "NVFP4_DEFAULT_CFG", "nvfp4"),
        ("llama", "FP8_DEFAULT_CFG", "fp8"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8"),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8"),
        ("llama", "mixed", "nvfp4"),
        ("qwen3_moe", "NVFP4_DEFAULT_CFG", "nvfp4"),
        ("gpt_oss", "NVFP4_DEFAULT_CFG", "nvfp4"),
        ("gpt_oss", "FP8_DEFAULT_CFG", "fp8"),
    ],
)
def test_modelopt(tmp_path, monkeypatch, family, recipe, form):
    # ModelOpt 0.49 compiles a function with TorchScript, which torch no longer has. It runs as plain Python too.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    source = original(tmp_path, family)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    settings = getattr(quantization, "NVFP4_DEFAULT_CFG" if recipe == "mixed" else recipe)
    if recipe == "mixed":
        in_fp8 = {"quantizer_name": "*o_proj.*_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
        settings = settings | {"quant_cfg": [*settings["quant_cfg"], in_fp8]}
    quantization.quantize(model, settings, lambda model: model(torch.tensor([random_ids(200)])))
    export_hf_checkpoint(model, export_dir=(packed := tmp_path / "packed"))
    algorithm = json.loads((packed / "hf_quant_config.json").read_text())["quantization"]["quant_algo"]
    assert (algorithm == "MIXED_PRECISION") == (recipe == "mixed")
    tensors, unrounded = load_file(packed / "model.safetensors"), load_file(source / "model.safetensors")
    weights = {name: _widen_modelopt(name, tensors) for name, one in tensors.items() if _are_codes(name, one)}
    for name, weight in weights.items():
        assert (weight - unrounded[name]).norm() < 0.15 * unrounded[name].float().norm()
    assert_served(packed, save_widened(source, weights), form, "modelopt.torch" if form == "nvfp4" else None)


def _are_codes(name, tensor):
    return tensor.itemsize == 1 and "scale" not in name


def _widen_modelopt(name, tensors):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    is_stack = not name.endswith("weight")
    codes, start = tensors[name], f"{name}_weight" if is_stack else name
    scales = tensors[f"{start}_scale"]
    if codes.dtype != torch.uint8:
        if scales.dim() == 4:
            scales = torch.kron(scales[:, 0, :, 0].contiguous(), torch.ones(128, 128))[: len(codes)]
        return codes.float() * (scales[:, None] if scales.dim() == 1 else scales)
    codes, scales = (codes.mT, scales.mT) if is_stack else (codes, scales)
    weight = NVFP4QTensor(torch.Size((*codes.shape[:-1], 2 * codes.shape[-1])), torch.float32, codes.contiguous())
    widened = weight.dequantize(scale=scales, double_scale=tensors[f"{start}_scale_2"], block_sizes={-1: 16})
    return widened.mT if is_stack else widened
