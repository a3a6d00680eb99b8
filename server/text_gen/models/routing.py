"""DeepSeek-V3's routing and layer of experts, which GLM, Kimi and Nemotron have taken over."""

from text_gen.checkpoint.config import Config
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Linear
from text_gen.models import fields
from text_gen.models.llama import Llama


def grouped_sigmoid(config: Config, router: str, count: int) -> Routing:
    """The family's defaults must be in `config`."""
    groups, top_groups = config.count("n_group", 1), config.count("topk_group", 1)
    if count % groups or (groups > 1 and count < 2 * groups):
        raise config.invalid("n_group", f"a divisor of the {count} experts that leaves at least 2 in a group")
    if top_groups > groups:
        raise config.invalid("topk_group", f"at most the number of groups, {groups}")
    return Routing(
        fields.top_k(config, 8, count // groups * top_groups),
        "sigmoid",
        Vector(f"{router}.e_score_correction_bias", (count,)),
        groups,
        top_groups,
        renormalize=config.flag("norm_topk_prob", True),
        factor=config.number("routed_scaling_factor", 1.0),
    )


def deepseek_experts(family: Llama, name: str) -> Experts:
    config = family.config.with_aliases(n_routed_experts="num_local_experts")
    count, inner = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    return Experts.split(
        family.rank,
        Linear(f"{name}.gate", count, family.width),
        grouped_sigmoid(config, f"{name}.gate", count),
        ExpertLayers(f"{name}.experts", count, family.width, inner, family.activation()),
        family.gated(f"{name}.shared_experts", inner * config.count("n_shared_experts", least=0)),
    )
