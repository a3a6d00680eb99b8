"""Quantizes a checkpoint with the compressed-tensors library's own rounding, packing and config."""

import shutil

import torch
from checkpoints import edit_json
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file


def scheme(bits, group_size, *targets, **weights):
    strategy = {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    weights = {"num_bits": bits, "symmetric": True, **strategy} | weights
    return {"targets": list(targets or [r"re:.*_proj$"]), "weights": weights}


def preset(name, *targets):
    """One of the library's own, such as W8A8 or NVFP4."""
    return preset_name_to_scheme(name, list(targets or [r"re:.*_proj$"]))


def fp8_scheme(strategy, *targets, activations=None):
    """`activations` are "dynamic" or "static" if they are to be in FP8 too."""
    weights = {"num_bits": 8, "type": "float", "strategy": strategy}
    inputs = weights | {
        "strategy": "token" if activations == "dynamic" else "tensor",
        "dynamic": activations == "dynamic",
    }
    return {
        "targets": list(targets or [r"re:.*_proj$"]),
        "weights": weights | ({"block_structure": [128, 128]} if strategy == "block" else {}),
        "input_activations": inputs if activations else None,
    }


def save_packed(original, packed, widened, schemes):
    """Writes the quantized checkpoint, and one in float32 whose weights are exactly its levels times its scales."""
    tensors = load_file(original / "model.safetensors")
    layers = _as_layers(tensors)
    groups = {f"group_{index}": one for index, one in enumerate(schemes)}
    apply_quantization_config(layers, QuantizationConfig(config_groups=groups))
    exact = {name: tensor.float() for name, tensor in tensors.items()}
    for name, layer in layers.named_modules():
        if hasattr(layer, "quantization_scheme"):
            del tensors[f"{name}.weight"]
            settings = layer.quantization_scheme.weights
            is_fp8 = settings.type == "float" and settings.num_bits == 8
            exact[f"{name}.weight"] = (_calibrate_fp8 if is_fp8 else _calibrate_groups)(layer, settings)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    for folder, contents in ((packed, tensors | layers.state_dict()), (widened, exact)):
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(
            {name: one.contiguous() for name, one in contents.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    compressor.update_config(packed)
    edit_json(widened / "config.json", dtype="float32")
    return packed, widened


def _calibrate_groups(layer, settings):
    """Sets the layer's scales, and returns what the library makes of its weights."""
    weight, shape, extra = layer.weight.data, layer.weight_scale.shape, {}
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = extra["global_scale"] = generate_gparam(weight.min(), weight.max())
    grouped = weight.reshape(*shape, -1)
    scales, zeros = calculate_qparams(grouped.amin(-1), grouped.amax(-1), settings, **extra)
    layer.weight_scale.data = scales
    if not settings.symmetric:
        layer.weight_zero_point.data = zeros
    levels = quantize(weight, scales, zeros, settings, **extra).float()
    return dequantize(levels, scales.float(), zeros.float(), settings, **extra)


def _calibrate_fp8(layer, settings):
    """Sets the layer's scales, and returns what the library makes of its weights."""
    weight, shape = layer.weight.data, layer.weight_scale.shape
    block = settings.block_structure or (1 if settings.strategy == "channel" else len(weight), weight.shape[1])
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True).view(shape)
    # Random blocks all have about the same range, which would hide a scale that is taken from the wrong one.
    largest = largest * (1 + 2 * torch.rand(shape)).to(largest.dtype)
    layer.weight_scale.data, zeros = calculate_qparams(-largest, largest, settings)
    codes = quantize(weight, layer.weight_scale, zeros, settings, dtype=torch.float8_e4m3fn)
    return dequantize(codes, layer.weight_scale.float(), args=settings)


def _as_layers(tensors):
    """A linear layer for each matrix, under its name in the file. transformers would fuse the experts."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        if tensor.dim() == 2:
            *path, last, _ = name.split(".")
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            layer = torch.nn.Linear(tensor.shape[1], len(tensor), bias=False, device="meta")
            layer.weight = torch.nn.Parameter(tensor, requires_grad=False)
            parent.add_module(last, layer)
    return root
