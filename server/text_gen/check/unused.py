"""Tells which stored tensors a model can do without. Any other that it does not read means a wrong config."""

import re
from collections.abc import Collection

from text_gen import formats
from text_gen.checkpoint.config import Config

_HARMLESS = re.compile(
    r"""
    # Buffers that follow from the config, and the bookkeeping of fairseq and Transformer Engine.
      (^|\.)((original_)?inv_freq|rope\.freqs|cos_cached|sin_cached|masked_bias|causal_mask|position_ids|_extra_state)$
    | \.(attn|attention)\.bias$ | (^|\.)(en|de)coder\.version$
    # Multi-token prediction, which only drafts tokens.
    | (^|\.)mtp(_\w+)?\.
    # Towers for images and sound, and what joins them to the text model.
    | (^|\.)(embed_)?(vision|visual|image|video|audio|speech)(_\w+)?(\.|$)
    | (^|\.)(mm|multi_modal|multimodal)_projector\.
    # Heads that were trained beside the one for text.
    | (^|\.)(v_head|value_head|medusa_head|multiple_choice_head|pooler|seq_relationship)\.
    """,
    re.VERBOSE,
)
# Activations and the cache get their scales as they come, if they are rounded at all.
_CALIBRATION = re.compile(
    r"[._](input|output|act|activation)_(scale(_ub)?|global_scale|zero_point)$|\.(q|k|v|kv|prob)_(scale|zero_point)$"
)
_LAYER = re.compile(r"\blayers\.(\d+)\.")
# Only a layer for multi-token prediction joins a token's embedding to a hidden state.
_MTP_PART = re.compile(r"\.(eh_proj|enorm|hnorm)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


def unaccounted(config: Config, unread: Collection[str]) -> list[str]:
    """Those of the `unread` tensors that are not known to be harmless."""
    names = [name for name in unread if not _HARMLESS.search(name)]
    if names and formats.stored_format(config):
        names = [name for name in names if not _CALIBRATION.search(name)]
    layers = {name: int(match[1]) for name in names if (match := _LAYER.search(name))}
    if not layers:
        return names
    # Some models number their MTP layers on from the others.
    marked = {layer for name, layer in layers.items() if _MTP_PART.search(name)}
    mtp_layers = marked or _declared_mtp_layers(config)
    return [name for name in names if name not in layers or layers[name] not in mtp_layers]


def _declared_mtp_layers(config: Config) -> range:
    depth = config.count("num_hidden_layers", 0, least=0)
    return range(depth, depth + max(config.count(name, 0, least=0) for name in _MTP_COUNTS))
