"""Whether a checkpoint takes images, from its small files and its tensors' names. Check and shard share this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor, item_bytes
from text_gen.checkpoint.text import read_json_object
from text_gen.errors import Failure
from text_gen.layers.layout import wrapper_prefix
from text_gen.options import ModelOptions
from text_gen.vision.families import FAMILIES, Family

DEFAULT_IMAGE_TOKENS = 4096
_IMAGE_PROCESSOR, _PROCESSOR = files.PROCESSOR
# torch and transformers on the host, or a CUDA context and its libraries on a GPU.
_RUNTIME_BYTES = 640 << 20
# A row comes from 4 to 16 patches, of which each has some 25,000 values alive in a layer of the largest towers. Those
# with 16 have few rows.
_WORKING_VALUES_A_ROW = 128 << 10
# How many weights an item of a quantized matrix may hold.
_PACKED = {"int32": 8, "uint8": 2}


@dataclass(frozen=True)
class NoImages:
    # Completes "This model takes no images: ".
    reason: str
    is_text_model: bool = False


TEXT_MODEL = NoImages("it has no vision tower", is_text_model=True)


@dataclass(frozen=True)
class Tower:
    """A checkpoint's image processor, vision tower and projector, with nothing loaded."""

    config: Config
    family: Family
    token_id: int
    deepstack_features: int
    tokens: dict[str, str]
    processor_settings: dict[str, Any]
    # 0 if the tensors are not known yet.
    parameters: int
    most_rows: int

    def nbytes(self, dtype: str) -> int:
        """An estimate of what its process takes while it encodes the largest image."""
        return _RUNTIME_BYTES + (self.parameters + self.most_rows * _WORKING_VALUES_A_ROW) * item_bytes(dtype)


def find_tower(config: Config, stored: Mapping[str, Tensor] | None, options: ModelOptions) -> Tower | NoImages:
    """For a native model. No fault here refuses a start, since text can still be served."""
    if config.has(files.GGUF_FILES):
        return NoImages("it is a GGUF model, and images need a checkpoint in transformers' format", is_text_model=True)
    if not config.has("vision_config"):
        return TEXT_MODEL
    if not options.max_images:
        return NoImages("the server was started with --max-images 0")
    try:
        return _find(config, stored, options)
    except Failure as failure:
        return NoImages(without_folder(f"{failure.what}: {failure.why}", config))


def without_folder(message: str, config: Config) -> str:
    """For clients, who have no use for the server's paths."""
    return message.replace(f"{config.path.parent}/", "")


def tower_tensors(family: Family, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Named as in transformers' model without its output head."""
    prefix, parts = wrapper_prefix(stored), tuple(f"{part}." for part in family.parts)
    renamed = ((name.removeprefix(prefix).removeprefix("model."), tensor) for name, tensor in stored.items())
    return {name: tensor for name, tensor in renamed if name.startswith(parts)}


def _find(config: Config, stored: Mapping[str, Tensor] | None, options: ModelOptions) -> Tower | NoImages:
    model_type, folder = config.text("model_type", ""), config.path.parent
    if (family := FAMILIES.get(model_type)) is None:
        return NoImages(f"only the text of the type `{model_type}` is served. Images work with {', '.join(FAMILIES)}")
    processor = _read(folder / _PROCESSOR)
    if not isinstance(settings := processor.get("image_processor"), dict):
        settings = _read(folder / _IMAGE_PROCESSOR)
    if not settings:
        return NoImages(
            f"its files have no settings for an image processor, in {_IMAGE_PROCESSOR} or {_PROCESSOR}. Copy those "
            "files from the model that it was made from"
        )
    tensors = tower_tensors(family, stored or {})
    if stored is not None and (lacking := sorted({*family.parts} - {name.partition(".")[0] for name in tensors})):
        return NoImages(f"its weights have no tensors of `{'` or `'.join(lacking)}`. Serve a checkpoint that has them")
    return Tower(
        config,
        family,
        config.with_aliases(image_token_id="image_token_index").count("image_token_id", family.image_token_id, least=0),
        family.deepstack_features(config.within("vision_config")),
        _tokens(family, _read(folder / "tokenizer_config.json") | processor),
        settings,
        sum(math.prod(tensor.shape) * _PACKED.get(tensor.dtype, 1) for tensor in tensors.values()),
        options.max_image_tokens or DEFAULT_IMAGE_TOKENS,
    )


def _tokens(family: Family, settings: dict[str, Any]) -> dict[str, str]:
    for section in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(section), dict):
            settings = settings[section] | settings
    given = {name: one.get("content") if isinstance(one, dict) else one for name, one in settings.items()}
    return {
        name: own if isinstance(own := given.get(name), str) and own else usual for name, usual in family.tokens.items()
    }


def _read(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}
