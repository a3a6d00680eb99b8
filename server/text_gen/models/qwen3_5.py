"""Qwen3.5, Qwen3.6 and Qwen3-Next: hybrids of gated delta nets and gated attention."""

from dataclasses import replace
from typing import ClassVar

from text_gen.layers.blocks import Layer
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.ops import Heads
from text_gen.layers.recurrent import GatedAttention, Recurrent, RecurrentWeights, Stacked, cut
from text_gen.layers.rope import Rope, read_rope, with_axes
from text_gen.layers.scan import Scan
from text_gen.layers.sublayers import Attention, Sublayer
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Linear, Norm, Piece
from text_gen.models import fields
from text_gen.models.llama import Llama


class Qwen35(Llama):
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
    }
    layer_kinds = ("full_attention", "linear_attention")

    def block(self, name: str, index: int) -> list[Layer]:
        mixer = (
            self.gated_attention(f"{name}.self_attn", index)
            if self.attends(index)
            else self.delta_net(f"{name}.linear_attn")
        )
        return self.residuals(
            (self.norm(f"{name}.input_layernorm"), mixer),
            (self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        )

    def attends(self, index: int) -> bool:
        """The layer after the last is the one for multi-token prediction."""
        if index >= self.depth:
            return True
        if kind := self.layer_type(index):
            return kind == "full_attention"
        return (index + 1) % self.config.count("full_attention_interval", 4) == 0

    def norm(self, name: str, width: int | None = None) -> Norm:
        return replace(super().norm(name, width), offset=1.0)

    def read_rope(self) -> Rope:
        rope = read_rope(self.config, self.head_dim, partial=True)
        return with_axes(rope, self.config, (11, 11, 10), interleaved=True)

    def has_bias(self, projection: str) -> bool:
        return projection != "feed_forward" and super().has_bias(projection)

    def heads(self, name: str, index: int) -> Heads:
        query_norm, key_norm = (self.norm(f"{name}.{part}_norm", self.head_dim) for part in "qk")
        return replace(super().heads(name, index), query_norm=query_norm, key_norm=key_norm)

    def queries_and_gates(self, name: str) -> list[Piece]:
        """Each head's query, followed by its gate."""
        outputs = 2 * self.num_heads * self.head_dim
        return Linear(f"{name}.q_proj", outputs, self.width, self.has_bias("qkv")).runs(self.head_dim)

    def qkv(self, name: str) -> list[Piece]:
        return self.queries_and_gates(name)[::2] + super().qkv(name)[self.num_heads :]

    def gated_attention(self, name: str, index: int) -> Sublayer:
        attention = Attention.split(self.rank, self.heads(name, index), self.qkv(name), self.attention_output(name))
        return GatedAttention.of(attention, self.queries_and_gates(name)[1::2])

    def delta_net(self, name: str) -> Sublayer:
        config, heads = self.config, self.config.count("linear_num_value_heads", 32)
        groups = fields.kv_head_count(config.with_defaults(linear_num_key_heads=16), "linear_num_key_heads", heads)
        key_dim, value_dim = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
        log_decay, step_bias = Vector(f"{name}.A_log", (heads,)), Vector(f"{name}.dt_bias", (heads,))
        scan = Scan(heads, heads // groups, key_dim, value_dim, True, log_decay, step_bias)
        *qkv, gate, a, b = self.delta_inputs(name, scan)
        sizes, taps = (groups * key_dim, groups * key_dim, heads * value_dim), config.count("linear_conv_kernel_dim", 4)
        filters = cut(Linear(f"{name}.conv1d", sum(sizes), taps, depthwise=True).whole(), *sizes)
        output = Linear(f"{name}.out_proj", self.width, heads * value_dim)
        weights = RecurrentWeights(qkv, filters, (a, b), gate, f"{name}.norm.weight", output)
        return Recurrent.split(self.rank, scan, weights, self.activation(), config.number("rms_norm_eps", 1e-6))

    def delta_inputs(self, name: str, scan: Scan) -> list[Stacked]:
        """The projections onto q, k, v, z, a and b."""
        keys, values = len(scan.groups) * scan.key_dim, scan.num_heads * scan.value_dim
        sizes = {"qkv": 2 * keys + values, "z": values, "a": scan.num_heads, "b": scan.num_heads}
        qkv, *rest = (Linear(f"{name}.in_proj_{part}", size, self.width).whole() for part, size in sizes.items())
        return [[piece] for piece in (*cut(qkv, keys, keys, values), *rest)]


class Qwen35Moe(Qwen35):
    defaults: ClassVar = Qwen35.defaults | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}

    def feed_forward(self, block: str, index: int) -> Sublayer:
        return self.experts(f"{block}.mlp", renormalize=True)

    def experts(self, name: str, *, renormalize: bool) -> Sublayer:
        count, inner = self.config.count("num_experts"), self.config.count("moe_intermediate_size", 512)
        return Experts.split(
            self.rank,
            Linear(f"{name}.gate", count, self.width),
            Routing(fields.top_k(self.config, 8, count), renormalize=renormalize),
            ExpertLayers(f"{name}.experts", count, self.width, inner, self.activation()),
            self.gated(f"{name}.shared_expert", self.config.count("shared_expert_intermediate_size", 512)),
            Linear(f"{name}.shared_expert_gate", 1, self.width),
        )


class Qwen3Next(Qwen35Moe):
    defaults: ClassVar = Qwen35Moe.defaults | {"num_experts": 512, "num_experts_per_tok": 10}

    def feed_forward(self, block: str, index: int) -> Sublayer:
        config = self.config
        is_dense = index in config.ids("mlp_only_layers") or (index + 1) % config.count("decoder_sparse_step", 1)
        if is_dense or not config.count("num_experts", least=0):
            return self.gated(f"{block}.mlp", config.count("intermediate_size"))
        return self.experts(f"{block}.mlp", renormalize=config.flag("norm_topk_prob", True))

    def delta_inputs(self, name: str, scan: Scan) -> list[Stacked]:
        """They are stored group by group."""

        def by_group(parts: str, *sizes: int) -> list[Stacked]:
            linear = Linear(f"{name}.in_proj_{parts}", len(scan.groups) * sum(sizes), self.width)
            return list(zip(*(cut(group, *sizes) for group in linear.runs(sum(sizes))), strict=True))

        keys, heads, values = scan.key_dim, scan.heads_per_group, scan.heads_per_group * scan.value_dim
        return by_group("qkvz", keys, keys, values, values) + by_group("ba", heads, heads)[::-1]
