"""The heads for multi-token prediction that some checkpoints have. Each is one more block of its family.

Where a checkpoint has several, the first is used for every draft.
"""

from typing import NamedTuple

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Normalize
from text_gen.layers.mtp import MtpHead
from text_gen.models.llama import Llama


class Names(NamedTuple):
    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    final_norm: str


def stored_names(config: Config) -> Names | None:
    """None for a family that has no such head. `config` is the text model's."""
    match config.text("model_type"):
        case "deepseek_v3" | "glm4_moe" | "glm4_moe_lite":
            block = f"model.layers.{config.count('num_hidden_layers')}"
            return Names(f"{block}.enorm", f"{block}.hnorm", f"{block}.eh_proj", block, f"{block}.shared_head.norm")
        case "qwen3_5_text" | "qwen3_5_moe_text" | "qwen3_next":
            return Names("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")
    return None


def describe_head(family: Llama) -> MtpHead:
    """Its block is the one that the family would have after its last."""
    names = stored_names(family.config)
    assert names
    layers = [*family.block(names.block, family.depth), Normalize(family.norm(names.final_norm))]
    return MtpHead.of(family.norm(names.embedding_norm), family.norm(names.hidden_norm), names.projection, layers)
