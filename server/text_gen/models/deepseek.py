"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: latent attention, and routed experts beside shared ones."""

import math
from typing import ClassVar

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Layer
from text_gen.layers.latent import LatentAttention, LatentHeads
from text_gen.layers.rope import Rope, read_rope
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Sublayer
from text_gen.layers.weights import Linear, Norm
from text_gen.models.llama import Llama
from text_gen.models.routing import deepseek_experts

# Of the two norms inside the attention, whatever `rms_norm_eps` says.
_LATENT_EPSILON = 1e-6


class DeepseekV3(Llama):
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }

    def read_rope(self) -> Rope:
        width = self.config.count("qk_rope_head_dim")
        if self.config.count("head_dim", width) != width:
            raise self.config.not_native("head_dim")
        return read_rope(self.config, width)

    def block(self, name: str, index: int) -> list[Layer]:
        return self.residuals(
            (self.norm(f"{name}.input_layernorm"), self.latent_attention(f"{name}.self_attn")),
            (self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        )

    def latent_attention(self, name: str) -> LatentAttention:
        config, count, bias = self.config, self.num_heads, self.config.flag("attention_bias", False)
        if self.num_kv_heads != count:
            raise config.invalid("num_key_value_heads", f"the number of attention heads, {count}")
        latent_dim, key_dim, value_dim = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        query_dim, query_latent = key_dim + self.rope.width, None
        queries = Linear(f"{name}.q_proj", count * query_dim, self.width)
        if config.has("q_lora_rank"):
            inner = config.count("q_lora_rank")
            norm = Norm(f"{name}.q_a_layernorm", inner, _LATENT_EPSILON)
            query_latent = Linear(f"{name}.q_a_proj", inner, self.width, bias), norm
            queries = Linear(f"{name}.q_b_proj", count * query_dim, inner)
        scale, interleaved = query_dim**-0.5 * self.yarn_amplitude() ** 2, config.flag("rope_interleave", True)
        norm = Norm(f"{name}.kv_a_layernorm", latent_dim, _LATENT_EPSILON)
        return LatentAttention.split(
            self.rank,
            LatentHeads(count, latent_dim, self.rope, interleaved, scale, norm),
            query_latent,
            queries,
            Linear(f"{name}.kv_a_proj_with_mqa", latent_dim + self.rope.width, self.width, bias),
            Linear(f"{name}.kv_b_proj", count * (key_dim + value_dim), latent_dim),
            Linear(f"{name}.o_proj", self.width, count * value_dim, bias),
        )

    def yarn_amplitude(self) -> float:
        """Of whole queries and keys. The rope's own amplitude reaches only their rotated parts."""
        rope = self.config.within("rope_scaling" if self.config.fields.get("rope_scaling") else "rope_parameters")
        weight = rope.number("mscale_all_dim", 0)
        if not weight or rope.text("rope_type", rope.text("type", "default")) == "default":
            return 1.0
        return 1 + 0.1 * weight * math.log(max(rope.number("factor"), 1))

    def is_sparse(self, index: int) -> bool:
        return index >= self.config.count("first_k_dense_replace", least=0)

    def feed_forward(self, block: str, index: int) -> Sublayer:
        if not self.is_sparse(index):
            return super().feed_forward(block, index)
        # The models' own code has other choices for these, which transformers would pass over in silence.
        for field, value in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            if self.config.has(field) and self.config.fields[field] != value:
                raise self.config.invalid(field, f"{value}, unless --trust-remote-code runs the model's own code")
        return deepseek_experts(self, f"{block}.mlp")

    def has_bias(self, projection: str) -> bool:
        return False


class Glm4MoeLite(DeepseekV3):
    defaults: ClassVar = DeepseekV3.defaults | {
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }

    def __init__(self, config: Config, rank: Rank) -> None:
        super().__init__(config.with_aliases(qk_rope_head_dim="head_dim"), rank)

    def is_sparse(self, index: int) -> bool:
        if not self.config.has("mlp_layer_types"):
            return index > 0
        kinds = self.config.fields["mlp_layer_types"]
        if not isinstance(kinds, list) or len(kinds) != self.depth:
            raise self.config.invalid("mlp_layer_types", f"a list with an entry for each of the {self.depth} layers")
        # A layer for multi-token prediction is numbered past the list, and is like the last.
        return bool(kinds[min(index, self.depth - 1)] == "sparse")
