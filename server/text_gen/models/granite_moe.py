"""Granite with experts in place of each feed-forward layer."""

from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.sublayers import FeedForward, Sublayer
from text_gen.layers.weights import Linear
from text_gen.models import fields
from text_gen.models.granite import Granite
from text_gen.models.llama import Llama


def granite_experts(family: Llama, block: str, shared: FeedForward | None = None) -> Experts:
    name, config = f"{block}.block_sparse_moe", family.config
    count, inner = config.count("num_local_experts", 8), config.count("intermediate_size")
    aliases = (
        (f"{name}.input_linear.weight", f"{name}.experts.gate_up_proj"),
        (f"{name}.output_linear.weight", f"{name}.experts.down_proj"),
        (f"{name}.router.weight", f"{name}.router.layer.weight"),
    )
    return Experts.split(
        family.rank,
        Linear(f"{name}.router.layer", count, family.width),
        Routing(fields.top_k(config, 2, count), renormalize=True),
        ExpertLayers(f"{name}.experts", count, family.width, inner, family.activation(), aliases=aliases),
        shared,
    )


class GraniteMoe(Granite):
    def feed_forward(self, block: str, index: int) -> Sublayer:
        return granite_experts(self, block)
