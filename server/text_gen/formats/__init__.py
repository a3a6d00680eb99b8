"""Decides what each layer's weight is: dense, rounded by `--quantize`, or stored in a quantized format.

To add a format, write a `Weight` that reads it into one of the forms in `layers/forms.py`, and list its reader here.
"""

from collections.abc import Callable, Mapping

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.checkpoint.wrappers import text_config
from text_gen.errors import Failure
from text_gen.formats import compressed_tensors
from text_gen.layers import quantization
from text_gen.layers.decoder import Decoder
from text_gen.layers.weights import Weight
from text_gen.options import Quantize

# Is given `quantization_config`, the whole model, and the stored tensors if they can be seen yet.
Reader = Callable[[Config, Decoder, Mapping[str, Tensor] | None], dict[str, Weight]]
READERS: dict[str, Reader] = {"compressed-tensors": compressed_tensors.read}
_FIELD = "quantization_config"
_UNQUANTIZED = "Give the model that it was quantized from, in float32, float16 or bfloat16"


def stored_format(config: Config) -> str | None:
    """The name of the format, if the checkpoint is quantized. Refuses one that has no reader."""
    for field in ("quantization", _FIELD):
        if settings := config.fields.get(field):
            method = settings.get("quant_method") if isinstance(settings, dict) else settings
            if field == _FIELD and str(method) in READERS:
                return str(method)
            why = (
                f"config.json has `{field}`, and the only quantized format that text-gen reads is {', '.join(READERS)}"
            )
            raise Failure(f"The model is quantized{f' with {method}' if method else ''}", why, _UNQUANTIZED)
    return None


def refuse_for_transformers(config: Config, reason: str) -> None:
    if name := stored_format(text_config(config)):
        why = f"only native families read quantized weights, and this one goes to transformers because {reason}"
        raise Failure(f"The model is quantized with {name}", why, _UNQUANTIZED)


def choose_weights(
    config: Config, whole: Decoder, tensors: Mapping[str, Tensor] | None, quantize: Quantize | None = None
) -> dict[str, Weight]:
    """By the name of the layer, for `models.describe`. A layer that is left out is dense and kept in floats."""
    name = stored_format(config)
    if name and quantize:
        why = f"it is quantized with {name} already, and weights are never rounded twice"
        raise Failure(f"--quantize {quantize} cannot be used with this model", why, "Leave --quantize out")
    if name:
        return READERS[name](config.within(_FIELD), whole, tensors)
    return quantization.rounded(whole, quantize) if quantize else {}
