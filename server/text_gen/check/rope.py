"""`--rope-scaling` and `--rope-factor`, as a change to config.json. So every back end reads them as the model's own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from text_gen import models
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.overlay import overlay
from text_gen.checkpoint.wrappers import text_section
from text_gen.errors import Failure
from text_gen.layers.rope import Rope
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all
from text_gen.models.shared_keys import own_classes
from text_gen.options import CheckOptions

# The older spelling first, as it wins where both are set.
_SECTIONS = ("rope_scaling", "rope_parameters")
# These describe the rotation itself, and not how it is stretched.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# Ministral 3 has these in the same section, but scales its queries by them.
_QUERY_SCALING = ("llama_4_scaling_beta", "original_max_position_embeddings")


@dataclass(frozen=True)
class RopeScaling:
    kind: str
    factor: float

    @staticmethod
    def of(options: CheckOptions) -> "RopeScaling | None":
        return RopeScaling(options.rope_scaling, options.rope_factor) if options.rope_scaling else None

    def config_file(self, config: Config) -> bytes:
        return json.dumps(self._changed(config)).encode()

    def _changed(self, config: Config) -> dict[str, Any]:
        if text := text_section(config):
            return config.fields | {text: self._changed(config.within(text))}
        section = next((name for name in _SECTIONS if config.fields.get(name)), _SECTIONS[0])
        own = config.within(section).fields
        names = _KEPT + (_QUERY_SCALING if _QUERY_SCALING[0] in own else ())
        kept = {name: value for name, value in own.items() if name in names}
        others = {name: value for name, value in config.fields.items() if name not in _SECTIONS}
        return others | {section: kept | {"rope_type": self.kind, "factor": self.factor}}

    def apply(self, config: Config, scratch: Path, *, trust_remote_code: bool) -> Config:
        """Refuses a model that would ignore the change."""
        text = config.within(name) if (name := text_section(config)) else config
        for section in _SECTIONS:
            if any(isinstance(value, dict) for value in text.within(section).fields.values()):
                raise _cannot_honour(f"`{section}` has a setting for each kind of layer")
        folder = config.path.parent
        changed = Config.read(overlay(folder, scratch / "stretched", {files.CONFIG: self.config_file(config)}))
        try:
            model = models.describe(changed, Rank(), trust_remote_code=trust_remote_code)
            rotates = len(find_all(Rope, model)) == 1
        except NotNative:
            rotates = _has_one_rope(config, trust_remote_code=trust_remote_code)
        if not rotates:
            family = config.text("model_type", "custom")
            raise _cannot_honour(f"this `{family}` model has no single setting of rotary positions to replace")
        return changed


def _cannot_honour(why: str) -> Failure:
    remedy = "Leave them out, and unset ROPE_SCALING and ROPE_FACTOR"
    return Failure("--rope-scaling and --rope-factor cannot be honoured", why, remedy)


def _has_one_rope(config: Config, *, trust_remote_code: bool) -> bool:
    """There is no telling what a model's own code reads. Others have a setting for each kind of layer, or none."""
    if trust_remote_code and own_classes(config):
        return False
    from text_gen.backends.fallback.source import Source

    theirs = Source.find(config.path.parent, trust_remote_code=False).config.get_text_config()
    return "rope_type" in (getattr(theirs, "rope_parameters", None) or ()) and not getattr(theirs, "alibi", False)
