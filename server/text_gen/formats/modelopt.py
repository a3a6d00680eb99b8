"""NVIDIA's ModelOpt, and `quant_method: fp8`, whose checkpoints ModelOpt may have given experts in NVFP4."""

from text_gen.checkpoint.config import Config
from text_gen.formats import fp4, fp8
from text_gen.formats.schemes import Scheme
from text_gen.formats.settings import require, sections
from text_gen.layers.forms import FP8_BLOCK

_MIXED = "MIXED_PRECISION"
# Those that store weights alike differ in how activations would be rounded. The narrowest come first.
_ALGORITHMS: dict[str, list[Scheme]] = {
    "NVFP4": [fp4.NVFP4],
    "W4A16_NVFP4": [fp4.NVFP4],
    "FP8": [fp8.ScaledFp8(fp8.TENSOR), fp8.ScaledFp8(fp8.CHANNEL)],
    "FP8_PER_CHANNEL_PER_TOKEN": [fp8.ScaledFp8(fp8.CHANNEL), fp8.ScaledFp8(fp8.TENSOR)],
    "FP8_PB_WO": [fp8.ScaledFp8((FP8_BLOCK, FP8_BLOCK))],
}


def read(settings: Config) -> list[Scheme]:
    # It may have calibrated only the KV cache.
    if not settings.has("quant_algo") and any(map(settings.has, ("kv_cache_quant_algo", "kv_cache_scheme"))):
        return []
    require(settings, "quant_algo", *_ALGORITHMS, _MIXED)
    by_layer = sections(settings, "quantized_layers") if settings.text("quant_algo") == _MIXED else [settings]
    for own in by_layer:
        require(own, "quant_algo", *_ALGORITHMS)
        if "NVFP4" in own.text("quant_algo"):
            require(own, "group_size", None, fp4.NVFP4.group_size)
    # Where the layers are listed only in the other file, any may occur.
    used = {own.text("quant_algo") for own in by_layer} or _ALGORITHMS
    return list(dict.fromkeys(scheme for name in _ALGORITHMS if name in used for scheme in _ALGORITHMS[name]))


def read_fp8(settings: Config) -> list[Scheme]:
    """DeepSeek-V4 has experts in MXFP4, of which these settings say nothing."""
    return [*fp8.read(settings), *(read(settings) if settings.has("quant_algo") else ()), fp4.MXFP4]
