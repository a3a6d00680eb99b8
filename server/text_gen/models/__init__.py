"""The native model families, by `model_type`."""

from collections.abc import Callable

from text_gen.checkpoint.config import Config
from text_gen.layers.decoder import Decoder
from text_gen.layers.split import Rank
from text_gen.models import llama

FAMILIES: dict[str, Callable[[Config, Rank], Decoder]] = {
    "llama": llama.llama,
}


def describe(config: Config, rank: Rank) -> Decoder:
    """One rank's part of the model. Nothing is loaded."""
    if (family := FAMILIES.get(config.text("model_type"))) is None:
        raise config.invalid("model_type", f"one of {', '.join(FAMILIES)}")
    return family(config, rank)
