"""AutoRound's own settings. Its tensors are those of GPTQ or AWQ."""

from text_gen.checkpoint.config import Config
from text_gen.formats import awq, gptq
from text_gen.formats.schemes import Scheme
from text_gen.formats.settings import by_layer, choice, refuse_if_set, require

_FIRST_GPTQ, _AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"


def read(settings: Config) -> list[Scheme]:
    # Its first releases name the layout in another field, in ways that do not tell how zero points are stored.
    settings.text("packing_format")
    layout = choice(settings, "packing_format", _FIRST_GPTQ, _AWQ, "auto_round", "auto_round:gptqmodel")
    refuse_if_set(settings, "rotation_config", "hadamard_config", "transform_config")
    # Layers of 16 bits are left in floats.
    quantized = [settings, *(own for own in by_layer(settings, "extra_config") if own.count("bits") < 16)]
    for own in quantized:
        require(own, "data_type", None, "int", "int_sym", "int_asym")
    if layout == _AWQ:
        return awq.schemes(quantized)
    return gptq.schemes(quantized, zero_offset=int(layout == _FIRST_GPTQ))
