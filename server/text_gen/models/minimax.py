"""MiniMax-M2: norms over all heads of the queries and of the keys, and a sigmoid router."""

from typing import ClassVar

from text_gen.layers.moe import Routing
from text_gen.layers.rope import Rope, read_rope
from text_gen.layers.sublayers import Sublayer
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Norm
from text_gen.models import fields
from text_gen.models.llama import Llama
from text_gen.models.mistral import mixtral_experts


class MiniMaxM2(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196_608,
        "rope_theta": 5e6,
    }

    def read_rope(self) -> Rope:
        share = self.config.count("rotary_dim", self.head_dim) / self.head_dim
        return read_rope(self.config.with_defaults(partial_rotary_factor=share), self.head_dim, partial=True)

    def projection_norms(self, name: str) -> tuple[Norm, Norm]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        return self.norm(f"{name}.q_norm", queries), self.norm(f"{name}.k_norm", keys)

    def has_bias(self, projection: str) -> bool:
        return False

    def feed_forward(self, block: str, index: int) -> Sublayer:
        count = self.config.with_aliases(num_local_experts="num_experts").count("num_local_experts", 256)
        bias = Vector(f"{block}.block_sparse_moe.e_score_correction_bias", (count,))
        routing = Routing(fields.top_k(self.config, 8, count), "sigmoid", bias, renormalize=True)
        return mixtral_experts(self, block, count, routing)
