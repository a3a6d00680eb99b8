"""A GGUF as the native families know a model: a config, and tensors under transformers' names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from text_gen.checkpoint.gguf import conversions
from text_gen.checkpoint.gguf.architectures import ARCHITECTURES
from text_gen.checkpoint.gguf.container import Header, LocalFile, read_set
from text_gen.checkpoint.gguf.metadata import Metadata
from text_gen.checkpoint.gguf.settings import Fields, Settings
from text_gen.checkpoint.gguf.tensor_names import Layout, renamed
from text_gen.checkpoint.gguf.views import View
from text_gen.errors import Failure

_BLOCK = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(.+)", re.ASCII)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
# Any other key of the architecture that its description does not read is refused, unless it is 0, false or neutral.
_HARMLESS = re.compile(
    r"""
    # The tensors say the same.
      vocab_size | (expert_(shared_)?)?feed_forward_length | expert_(used|shared)_count | tensor_data_layout
    | full_attention_interval | attention\.(recurrent_layers|head_count_kv) | ssm\.(conv_kernel|\w+_(size|rank|count))
    # These are for images and sound.
    | (vision|audio|mm)\..* | rope\.(dimension_sections|section_order) | n_deepstack_layers | deepstack_mapping
    # These are notes on training, and the epsilon of the kind of norm that the model does not have.
    | rope\.scaling\.(finetuned|original_context_length) | attention\.layer_norm_(rms_)?epsilon
    """,
    re.VERBOSE,
)
_NEUTRAL = {"hidden_activation": "silu", "rope.scaling.attn_factor": 1}
_NEUTRAL |= dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), 1)
# For images and sound. Ollama keeps them in the model's file.
_TOWERS = ("v.", "a.", "mm.")
# How the name of a tensor starts that the family has no name for. The check finds it unused.
UNKNOWN = "unknown "
_NOT_MODELS = {
    "mmproj": "the part of a model that reads images or sound",
    "adapter": "a LoRA adapter",
    "imatrix": "statistics for quantizing",
}


@dataclass(frozen=True)
class GgufModel:
    header: Header
    config: Fields
    layout: Layout
    views: dict[str, View]

    @staticmethod
    def open(paths: Iterable[Path]) -> "GgufModel":
        return GgufModel.of(read_set(list(map(LocalFile, paths))))

    @staticmethod
    def of(header: Header) -> "GgufModel":
        settings = Settings(header, _architecture(header))
        model_type, fields, layout = ARCHITECTURES[settings.architecture](settings)
        settings.require("attention.causal", True)
        for key in settings.unread():
            is_set = value.any() if isinstance(value := settings.get(key), np.ndarray) else value
            if is_set and not _HARMLESS.fullmatch(key):
                settings.require(key, _NEUTRAL.get(key))
        config = {"model_type": model_type, **fields}
        if not all(stored.type.is_float for stored in header.tensors.values()):
            config["quantization_config"] = {"quant_method": "gguf"}
        return GgufModel(header, config, layout, _views(settings, config, layout))

    def stored_name(self, name: str) -> str:
        """What a file calls the tensor that the family knows by this name, whether or not this file has it."""
        if name in self.views:
            return " and ".join(source.name for source in self.views[name].sources)
        name, depth = _EXPERT.sub("{}", name), self.config["num_hidden_layers"]
        stem, dot, suffix = name.rpartition(".")
        for index in (None, *(int(part) for part in name.split(".") if part.isdecimal())):
            prefix = "" if index is None else f"blk.{index}."
            stored = {own: prefix + key for key, own in self.layout.names(index, depth).items()}
            if name in stored or stem in stored:
                return stored.get(name) or stored[stem] + dot + suffix
        return name


def _architecture(header: Header) -> str:
    general = Metadata(header, "general.")
    architecture = general.text("architecture", "")
    if (kind := "mmproj" if architecture == "clip" else general.text("type", "model")) != "model":
        why = f"it holds {_NOT_MODELS.get(kind, repr(kind[:40]))}"
        raise Failure(f"{header.path} is not a model", why, "Give the GGUF file of the model itself")
    if architecture not in ARCHITECTURES:
        why = f"its architecture is {architecture[:40]!r}, and text-gen reads {', '.join(ARCHITECTURES)} from GGUF"
        raise general.refusal(why)
    # Their weights are those of a model with rotated activations.
    if rotated := next((key for key in header.metadata if key.startswith("prism.hadamard.")), None):
        raise Metadata(header, "").unsupported(rotated)
    return architecture


def _views(settings: Settings, config: Fields, layout: Layout) -> dict[str, View]:
    blocks: dict[int | None, dict[str, View]] = defaultdict(dict)
    for name, stored in settings.header.tensors.items():
        if name not in settings.consumed and not name.startswith(_TOWERS):
            match = _BLOCK.fullmatch(name)
            blocks[int(match[1]) if match else None][match[2] if match else name] = View.of(stored)
    views = {}
    for index, own in blocks.items():
        # These only draft. The first is used, with the model's own embedding and output head.
        is_mtp = index is not None and settings.depth <= index < settings.blocks
        if is_mtp and not (layout.mtp and index == settings.depth):
            continue
        for step in (conversions.restore_small_tensors, *layout.steps, conversions.separate_experts):
            step(own, config)
        names = layout.names(index, settings.depth if is_mtp else -1)
        for name, view in own.items():
            new = renamed(name, names)
            if new and new not in views:
                views[new] = view
            elif not is_mtp:
                views[f"{UNKNOWN}{index} {name}"] = view
    return views
