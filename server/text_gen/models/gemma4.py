"""Gemma 4: Gemma 3 with larger heads in its full layers, and perhaps experts, per-layer inputs and shared KV."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Layer, Normalize, Sandwich
from text_gen.layers.experts import ExpertLayers, Experts
from text_gen.layers.moe import Routing
from text_gen.layers.ops import Heads, Ops, Rows
from text_gen.layers.per_layer_inputs import PerLayerInput, WithPerLayerInputs
from text_gen.layers.rope import Rope, read_layer_rope
from text_gen.layers.scaling import StoredScale
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention, Sublayer
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Linear, Matrix, Norm
from text_gen.models import fields
from text_gen.models.gemma import Gemma3

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class BesideExperts:
    """A dense feed-forward layer and experts side by side, each between norms of its own, and a norm on their sum."""

    dense: Sandwich
    experts: Experts
    router_norm: Norm
    router_scale: StoredScale
    before_experts: Norm
    after_experts: Norm
    after: Norm

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        router_input = self.router_scale(ops, ops.norm(x, self.router_norm))
        routed = ops.all_reduce(self.experts(ops, ops.norm(x, self.before_experts), None, router_input))
        both = ops.add(self.dense.branch(ops, x), ops.norm(routed, self.after_experts))
        return ops.add(x, ops.norm(both, self.after))


class Gemma4(Gemma3):
    own_keys = ("per_layer_config",)
    defaults: ClassVar = Gemma3.defaults | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512}

    def __init__(self, config: Config, rank: Rank) -> None:
        if config.has("rope_scaling"):
            raise config.not_native("rope_scaling")
        super().__init__(config.with_fallbacks(rope_parameters=_ROPES), rank)
        self.unshared = self.depth - self.config.count("num_kv_shared_layers", 0, least=0)
        # By whether it slides, the last layer so far that has keys and values of its own.
        self.kv_sources: dict[bool, Attention] = {}

    def layers(self) -> list[Layer]:
        if self.config.text("use_bidirectional_attention", "vision") != "vision":
            raise self.config.invalid("use_bidirectional_attention", '"vision" or null, in a model that generates text')
        blocks = [tuple(self.block(f"model.layers.{index}", index)) for index in range(self.depth)]
        stack = [layer for block in blocks for layer in block]
        if width := self.config.count("hidden_size_per_layer_input", 256, least=0):
            stack = [WithPerLayerInputs(tuple((self.own_input(i, width), block) for i, block in enumerate(blocks)))]
        return [*stack, Normalize(self.final_norm())]

    def block(self, name: str, index: int) -> list[Layer]:
        attention, feed_forward = self.sandwiches(name, index)
        has_experts = self.config.flag("enable_moe_block", False)
        last = StoredScale(Vector(f"{name}.layer_scalar", (1,)))
        return [attention, self.beside_experts(name, feed_forward) if has_experts else feed_forward, last]

    def norm(self, name: str, width: int | None = None) -> Norm:
        return replace(super().norm(name, width), offset=0.0)

    def slides(self, index: int) -> bool:
        by_default = (index + 1) % 6 != 0
        return index < self.depth - 1 and (kind != "full_attention" if (kind := self.layer_type(index)) else by_default)

    def sizes(self, index: int) -> tuple[int, int]:
        """A layer's KV heads and their size. Publishers give those of the full layers, and transformers lists all."""
        if "per_layer_config" not in self.config.fields:
            if self.slides(index):
                return self.num_kv_heads, self.head_dim
            has_own = self.config.flag("attention_k_eq_v", False) and self.config.has("num_global_key_value_heads")
            field = "num_global_key_value_heads" if has_own else "num_key_value_heads"
            return fields.kv_head_count(self.config, field, self.num_heads), self.config.count("global_head_dim", 512)
        listed = self.config.within("per_layer_config")
        sizes = {"num_key_value_heads": self.num_kv_heads, "head_dim": self.head_dim}
        if not all(key.isdecimal() and listed.within(key).fields.keys() <= sizes.keys() for key in listed.fields):
            raise self.config.not_native("per_layer_config")
        own = listed.within(next((key for key in listed.fields if int(key) == index), "")).with_defaults(**sizes)
        return fields.kv_head_count(own, "num_key_value_heads", self.num_heads), own.count("head_dim")

    def read_rope(self) -> Rope:
        return read_layer_rope(self.config, "full_attention", self.sizes(self.depth - 1)[1], proportional=True)

    @cached_property
    def local_rope(self) -> Rope:
        head_dim = self.sizes(next(filter(self.slides, range(self.depth))))[1]
        return read_layer_rope(self.config, "sliding_attention", head_dim, proportional=True)

    def attention(self, name: str, index: int) -> Attention:
        (kv_heads, size), slides, bias = self.sizes(index), self.slides(index), self.has_bias("qkv")
        if self.rope_of(index).width != size:
            raise self.config.not_native("per_layer_config")
        heads = Heads(self.num_heads, kv_heads, size, 1.0, self.rope_of(index), self.window(index))
        is_bidirectional = slides and self.config.has("use_bidirectional_attention")
        heads = replace(heads, query_norm=self.norm(f"{name}.q_norm", size), bidirectional_images=is_bidirectional)
        queries = Linear(f"{name}.q_proj", self.num_heads * size, self.width, bias)
        output = Linear(f"{name}.o_proj", self.width, queries.outputs, bias)
        if index >= self.unshared:
            if slides not in self.kv_sources:
                raise self.config.invalid("num_kv_shared_layers", "at most so many that each type of layer has keys")
            if self.kv_sources[slides].heads.total_kv_heads != kv_heads:
                raise self.config.not_native("per_layer_config")
            return self.kv_sources[slides].share_kv(self.rank, heads, queries, output)
        key_norm = self.norm(f"{name}.k_norm", size)
        heads = replace(heads, key_norm=key_norm, value_norm=Norm.weightless(size, key_norm.epsilon))
        keys, values = (Linear(f"{name}.{part}_proj", kv_heads * size, self.width, bias) for part in "kv")
        # The values are then the keys before their norm and rotation.
        values = keys if self.config.flag("attention_k_eq_v", False) and not slides else values
        qkv = [head for linear in (queries, keys, values) for head in linear.runs(size)]
        self.kv_sources[slides] = Attention.split(self.rank, heads, qkv, output)
        return self.kv_sources[slides]

    def ignored_tensors(self) -> tuple[str, ...]:
        shared, parts = range(self.unshared, self.depth), ("k_proj", "v_proj", "k_norm", "v_norm")
        return tuple(f"model.layers.{index}.self_attn.{part}." for index in shared for part in parts)

    def feed_forward(self, block: str, index: int) -> Sublayer:
        is_double = self.config.flag("use_double_wide_mlp", False) and index >= self.unshared
        return self.gated(f"{block}.mlp", self.config.count("intermediate_size") * (1 + is_double))

    def beside_experts(self, name: str, dense: Sandwich) -> BesideExperts:
        count, inner = self.config.count("num_experts"), self.config.count("moe_intermediate_size")
        if (top_k := self.config.count("top_k_experts")) > count:
            raise self.config.invalid("top_k_experts", f"at most the number of experts, {count}")
        routing = Routing(top_k, renormalize=True, expert_scales=Vector(f"{name}.router.per_expert_scale", (count,)))
        stored = ExpertLayers(f"{name}.experts", count, self.width, inner, self.activation())
        return BesideExperts(
            replace(dense, after=self.norm(f"{name}.post_feedforward_layernorm_1")),
            Experts.split(self.rank, Linear(f"{name}.router.proj", count, self.width), routing, stored),
            Norm.weightless(self.width, dense.after.epsilon),
            StoredScale(Vector(f"{name}.router.scale", (self.width,)), self.width**-0.5),
            self.norm(f"{name}.pre_feedforward_layernorm_2"),
            self.norm(f"{name}.post_feedforward_layernorm_2"),
            dense.after,
        )

    def own_input(self, index: int, width: int) -> PerLayerInput:
        if (tokens := self.config.count("vocab_size_per_layer_input", 262_144)) < self.config.count("vocab_size"):
            raise self.config.invalid("vocab_size", f"at most `vocab_size_per_layer_input`, {tokens}")
        table = Linear("model.embed_tokens_per_layer", tokens, self.depth * width)
        rows = self.rank.share(tokens, self.rank.granularity(table.name).outputs)
        name, own = f"model.layers.{index}", range(index * width, (index + 1) * width)
        return PerLayerInput(
            Matrix((table.whole().take_outputs(rows).take_inputs(own, first_rank=True),)),
            rows.start,
            Matrix((Linear("model.per_layer_model_projection", table.inputs, self.width).whole().take_outputs(own),)),
            self.norm("model.per_layer_projection_norm", width),
            Matrix((Linear(f"{name}.per_layer_input_gate", width, self.width).whole(),), self.activation()),
            Matrix((Linear(f"{name}.per_layer_projection", self.width, width).whole(),)),
            self.norm(f"{name}.post_per_layer_input_norm"),
        )
