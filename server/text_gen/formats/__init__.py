"""Decides what each layer's weight is: dense, rounded by `--quantize`, or stored in a quantized format.

To add a format, write a `Scheme` that reads it into one of the forms in `layers/forms.py`, and list its reader here.
"""

from collections.abc import Callable, Sequence
from typing import cast

from text_gen.checkpoint.config import Config
from text_gen.errors import Failure
from text_gen.formats import auto_round, awq, bitsandbytes, compressed_tensors, fp4, fp8, gguf, gptq, modelopt, settings
from text_gen.formats.schemes import Scheme, Tensors, scheme_of
from text_gen.layers import quantization
from text_gen.layers.decoder import Decoder
from text_gen.layers.moe import MoE
from text_gen.layers.weights import Weight, find_all, linears
from text_gen.options import ROUNDINGS, Quantize

# By `quant_method`. A reader turns the settings into the schemes that they allow, and refuses what it cannot read.
READERS: dict[str, Callable[[Config], Sequence[Scheme]]] = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "fp8": modelopt.read_fp8,
    # Its tensors say their own types.
    "gguf": lambda _: (),
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": fp4.read_mxfp4,
}
# The forms that a value of `--quantize` agrees with, besides the form and the method of its own name.
_AGREEING = {"marlin": {"gptq", "awq", "int4"}, "bitsandbytes-nf4": {"nf4"}, "bitsandbytes-fp4": {"fp4"}}


def stored_format(config: Config) -> str | None:
    """The name of the format, if the checkpoint is quantized. Refuses one that has no reader."""
    if config.fields.get("quantization"):
        why = "config.json has `quantization`, as MLX writes it, and text-gen does not read that format"
        raise Failure("The model is quantized", why, settings.OTHER_VERSION)
    if (found := settings.find(config)) is None:
        return None
    if (method := found.text("quant_method", "").lower()) not in READERS:
        known = ", ".join(name for name in READERS if name != "gguf")
        why = f"{found.path.name} says so, and the values of `quant_method` that text-gen reads are {known}"
        raise Failure(f"The model is quantized{f' with {method[:80]}' if method else ''}", why, settings.OTHER_VERSION)
    return method


def stored_schemes(config: Config, quantize: Quantize | None = None) -> Sequence[Scheme]:
    """The ways in which the checkpoint's layers may be stored. Refuses a `quantize` that does not agree with them."""
    method, found = stored_format(config), settings.find(config)
    schemes = READERS[method](found) if method and found else []
    if quantize is None or (method is None and quantize in ROUNDINGS):
        return schemes
    what, forms = f"--quantize {quantize} cannot be used with this model", {str(scheme.form) for scheme in schemes}
    if quantize != ROUNDINGS.get(quantize) and (quantize == method or forms & _AGREEING.get(quantize, {quantize})):
        return schemes
    if quantize in ROUNDINGS:
        why = f"it is quantized with {method} already, and weights are never rounded twice"
    else:
        stored = f"quantized with {method}" if method else "not quantized"
        why = f"it only says how a checkpoint is stored, and this one is {stored}"
    remedy = "Leave --quantize out" + ("" if method else ", or pass --quantize int8 to round the weights to 8 bits")
    raise Failure(what, why, remedy)


def choose_weights(
    config: Config, whole: Decoder, tensors: Tensors | None, quantize: Quantize | None = None
) -> dict[str, Weight]:
    """By the name of the layer, for `models.describe`. A layer that is left out is dense and kept in floats."""
    schemes, method = stored_schemes(config, quantize), stored_format(config)
    if method is None:
        return quantization.rounded(whole, ROUNDINGS[quantize]) if quantize else {}
    if method == "gguf":
        return gguf.weights(tensors or {})
    if not schemes:
        return {}
    if tensors is None:
        # This is only for the plan. The check runs again after the download.
        layers = linears(tuple(find_all(MoE, whole))) if method == "mxfp4" else quantization.projections(whole)
        found = [(linear, schemes[0].as_stored(linear, None)) for linear in layers]
    else:
        found = [(linear, scheme_of(linear, schemes, tensors)) for linear in linears(whole) if not linear.depthwise]
    return {linear.name: scheme for linear, scheme in found if scheme}


def check_values(model: object, tensors: Tensors) -> list[Failure]:
    """The first fault in the small tensors that say how to read some layers. None before the download."""
    if any(tensor.source is None for tensor in tensors.values()):
        return []
    # Asking a protocol is slow, and there may be 50,000 layers.
    layers = linears(model)
    kinds = {kind for kind, one in {type(own.weight): own.weight for own in layers}.items() if isinstance(one, Scheme)}
    try:
        for linear in layers:
            if type(linear.weight) in kinds:
                cast(Scheme, linear.weight).check_values(linear, tensors)
    except Failure as failure:
        return [failure]
    return []


def rounding_notes(config: Config, quantize: Quantize | None) -> list[str]:
    if (rounding := ROUNDINGS.get(quantize, quantize)) == quantize or stored_format(config):
        return []
    return [f"--quantize {quantize} is served as {rounding}, which has as many bits but rounds differently"]
