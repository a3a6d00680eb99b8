"""Decides what each layer's weight is: dense, rounded by `--quantize`, or stored in a quantized format.

To add a format, write a `Weight` that reads it into one of the forms in `layers/forms.py`, and list its reader here.
"""

from collections.abc import Callable, Mapping
from typing import get_args

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.files import MODELOPT_CONFIG
from text_gen.checkpoint.tensors import Tensor
from text_gen.checkpoint.text import read_json_object
from text_gen.checkpoint.wrappers import text_config
from text_gen.errors import Failure
from text_gen.formats import compressed_tensors, fp8
from text_gen.layers import quantization
from text_gen.layers.decoder import Decoder
from text_gen.layers.weights import Weight
from text_gen.options import Quantize, Rounding

# Is given `quantization_config`, the whole model, and the stored tensors if they can be seen yet.
Reader = Callable[[Config, Decoder, Mapping[str, Tensor] | None], dict[str, Weight]]
READERS: dict[str, Reader] = {
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "modelopt": fp8.read_modelopt,
}
_FIELD = "quantization_config"
_UNQUANTIZED = "Give the model that it was quantized from, in float32, float16 or bfloat16"


def stored_format(config: Config) -> str | None:
    """The name of the format, if the checkpoint is quantized. Refuses one that has no reader."""
    for field in ("quantization", _FIELD):
        if settings := config.fields.get(field):
            method = _method(settings) if isinstance(settings, dict) else settings
            if field == _FIELD and str(method) in READERS:
                return str(method)
            why = f"config.json has `{field}`, and the quantized formats that text-gen reads are {', '.join(READERS)}"
            raise Failure(f"The model is quantized{f' with {method}' if method else ''}", why, _UNQUANTIZED)
    return "modelopt" if _settings(config).has("quant_algo") else None


def refuse_for_transformers(config: Config, reason: str) -> None:
    if name := stored_format(text_config(config)):
        why = f"only native families read quantized weights, and this one goes to transformers because {reason}"
        raise Failure(f"The model is quantized with {name}", why, _UNQUANTIZED)


def choose_weights(
    config: Config, whole: Decoder, tensors: Mapping[str, Tensor] | None, quantize: Quantize | None = None
) -> dict[str, Weight]:
    """By the name of the layer, for `models.describe`. A layer that is left out is dense and kept in floats."""
    name = stored_format(config)
    if quantize and quantize in get_args(Rounding):
        if not name:
            return quantization.rounded(whole, quantize)
        why = f"it is quantized with {name} already, and weights are never rounded twice"
        raise Failure(f"--quantize {quantize} cannot be used with this model", why, "Leave --quantize out")
    weights = READERS[name](_settings(config), whole, tensors) if name else {}
    if quantize and quantize != name and quantize not in {str(weight.form) for weight in weights.values()}:
        stored = f"quantized with {name}" if name else "not quantized"
        why = f"it only says how a checkpoint is stored, and this one is {stored}"
        remedy = "Leave --quantize out" + ("" if name else ", or pass --quantize int8 to round the weights to 8 bits")
        raise Failure(f"--quantize {quantize} cannot be used with this model", why, remedy)
    return weights


def _method(settings: Mapping[str, object]) -> object:
    # Some of ModelOpt's releases name only their algorithm.
    return settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)


def _settings(config: Config) -> Config:
    if config.fields.get(_FIELD):
        return config.within(_FIELD)
    path = config.path.with_name(MODELOPT_CONFIG)
    return Config(path, read_json_object(path) if path.exists() else {}).within("quantization")
