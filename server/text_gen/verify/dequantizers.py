"""Widens quantized weights with their format's own library, so that the reference shares no reader with the server."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.fallback.source import as_torch
from text_gen.formats import awq, bitsandbytes, compressed_tensors, dequantized, fp4
from text_gen.formats.schemes import Scheme, Tensors
from text_gen.layers.weights import Linear
from text_gen.verify.finding import Finding

# A layer's tensors, by what follows its name.
Parts = dict[str, torch.Tensor]
_OWN_READER = "text-gen's own reader"


class Dequantizer:
    def __init__(self) -> None:
        self._layers: dict[str, str] = {}

    def __call__(self, scheme: Scheme, linear: Linear, tensors: Tensors) -> NDArray[np.float32]:
        library, function = _choose(scheme)
        if function is None or not _is_usable(library):
            self._layers[linear.name] = _OWN_READER + (f", since {library} cannot be imported" if function else "")
            return dequantized.widen(scheme, linear, tensors)
        self._layers[linear.name] = library
        parts = {name.removeprefix(f"{linear.name}."): as_torch(tensors[name]) for name in scheme.tensors(linear)}
        return function(scheme, linear, parts).float().numpy()

    def findings(self) -> list[Finding]:
        counts = Counter(self._layers.values())
        lines = [f"The reference has {count} matrices dequantized by {library}" for library, count in counts.items()]
        return [Finding("weights", line, None) for line in lines]


@cache
def _is_usable(library: str) -> bool:
    """One that was made for another release of torch may raise anything."""
    try:
        import_module(library)
    except Exception:
        return False
    return True


def _choose(scheme: Scheme) -> tuple[str, Callable[[Any, Linear, Parts], torch.Tensor] | None]:
    match scheme:
        # The library no longer reads act-order, nor zero points that are not packed as their weights are.
        case compressed_tensors.StoredIntegers(has_indices=False):
            if scheme.packed_zero_points or not (scheme.packed and scheme.form.zero_points):
                return "compressed_tensors", _integers
        case fp4.Fp4(divides=True):
            return "compressed_tensors", _nvfp4_of_compressed_tensors
        case fp4.Fp4():
            return ("modelopt.torch", _nvfp4_of_modelopt) if scheme.form.row_scales else ("transformers", _mxfp4)
        case bitsandbytes.FourBits() | bitsandbytes.EightBits():
            return "bitsandbytes", _bitsandbytes
        case awq.Awq():
            return "auto_round", _awq
    return _OWN_READER, None


def _integers(scheme: compressed_tensors.StoredIntegers, linear: Linear, parts: Parts) -> Any:
    library = import_module("compressed_tensors.quantization")
    strategy = "group" if scheme.group_size else "channel" if scheme.scalar_shape is None else "tensor"
    settings = library.QuantizationArgs(
        num_bits=scheme.form.bits,
        strategy=strategy,
        group_size=scheme.group_size,
        symmetric=not scheme.form.zero_points,
    )
    compressors = import_module("compressed_tensors.compressors")
    compressor = compressors.PackedQuantizationCompressor if scheme.packed else compressors.IntQuantizationCompressor
    parts |= {"weight_scale": parts["weight_scale"].float()}
    return compressor.decompress(parts, library.QuantizationScheme(targets=[], weights=settings))["weight"]


def _nvfp4_of_compressed_tensors(scheme: fp4.Fp4, linear: Linear, parts: Parts) -> Any:
    # Its `decompress` would round to bfloat16.
    library = import_module("compressed_tensors.quantization")
    unpack = import_module("compressed_tensors.compressors.nvfp4.helpers").unpack_fp4_from_uint8
    levels = unpack(parts["weight_packed"], linear.outputs, linear.inputs, torch.float32)
    settings = library.QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
    scales, layer_scale = parts[scheme.scale_name].float(), parts[scheme.layer_scale_name].float()
    return library.dequantize(levels, scales, args=settings, global_scale=layer_scale)


def _nvfp4_of_modelopt(scheme: fp4.Fp4, linear: Linear, parts: Parts) -> Any:
    kind = import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor
    weight = kind(torch.Size((linear.outputs, linear.inputs)), torch.float32, parts["weight"])
    return weight.dequantize(scale=parts[scheme.scale_name], double_scale=parts["weight_scale_2"], block_sizes={-1: 16})


def _mxfp4(scheme: fp4.Fp4, linear: Linear, parts: Parts) -> Any:
    convert = import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks, scales = (parts[name].view(torch.uint8)[None] for name in (scheme.codes_name, scheme.scale_name))
    return convert(blocks.view(1, linear.outputs, -1, 16), scales, dtype=torch.float32)[0].T


def _bitsandbytes(scheme: Scheme, linear: Linear, parts: Parts) -> Any:
    library = import_module("bitsandbytes.functional")
    if "SCB" in parts:
        return library.int8_vectorwise_dequant(parts["weight"], parts["SCB"])
    codes = parts.pop("weight")
    state = library.QuantState.from_dict(parts, device=codes.device)
    state.dtype = torch.float32
    return library.dequantize_4bit(codes, state)


def _awq(scheme: awq.Awq, linear: Linear, parts: Parts) -> Any:
    dequantize = import_module("auto_round.export.export_to_awq.utils").dequantize_gemm
    size = min(scheme.group_size or linear.inputs, linear.inputs)
    return dequantize(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, size).T
