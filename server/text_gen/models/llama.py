"""Llama 1 to 3, and the base of the families that differ from it in a few points."""

from typing import ClassVar

from text_gen.checkpoint.config import Config
from text_gen.layers.blocks import Layer, Normalize, Residual
from text_gen.layers.decoder import Decoder, Vocabulary
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope, read_rope
from text_gen.layers.split import Rank
from text_gen.layers.sublayers import Attention, FeedForward, Sublayer
from text_gen.layers.weights import Activation, Linear, Norm, Piece
from text_gen.models import fields


class Llama:
    # For fields that a config leaves out, as in transformers.
    defaults: ClassVar[dict[str, object]] = {"max_position_embeddings": 2048}
    # The `layer_types` that the family computes.
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    # Whether its attention reads `sliding_window`. In the other families only transformers' cache does.
    has_window: ClassVar[bool] = False
    # The keys that it computes, of those for which `shared_keys.py` sends a model to transformers.
    own_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Config, rank: Rank) -> None:
        self.config, self.rank = config.with_defaults(**self.defaults), rank
        self.width, self.num_heads = self.config.count("hidden_size"), self.config.count("num_attention_heads")
        self.num_kv_heads = fields.kv_head_count(self.config, "num_key_value_heads", self.num_heads)
        self.head_dim = self.config.count("head_dim", self.width // self.num_heads)
        self.depth = self.config.count("num_hidden_layers")
        self.rope = self.read_rope()

    @classmethod
    def describe(cls, config: Config, rank: Rank) -> Decoder:
        family = cls(config, rank)
        vocabulary, layers = family.vocabulary(), tuple(family.layers())
        ignored, scale = family.ignored_tensors(), family.embedding_scale()
        return Decoder(vocabulary, layers, family.context_length(), ignored=ignored, embedding_scale=scale)

    def context_length(self) -> int:
        ropes = [rope for index in range(self.depth) if (rope := self.rope_of(index))]
        return min(rope.context_length for rope in ropes or [self.rope])

    def ignored_tensors(self) -> tuple[str, ...]:
        return ()

    def vocabulary(self) -> Vocabulary:
        return fields.vocabulary(self.config, self.rank, "model.embed_tokens", self.width, tied=False)

    def embedding_scale(self) -> float:
        return 1.0

    def layers(self) -> list[Layer]:
        blocks = [layer for index in range(self.depth) for layer in self.block(f"model.layers.{index}", index)]
        return [*blocks, Normalize(self.final_norm())]

    def block(self, name: str, index: int) -> list[Layer]:
        return self.residuals(
            (self.norm(f"{name}.input_layernorm"), self.attention(f"{name}.self_attn", index)),
            (self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        )

    def residuals(self, *branches: tuple[Norm, Sublayer]) -> list[Layer]:
        return Residual.each(self.rank, *branches)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return Norm(name, width or self.width, self.config.number("rms_norm_eps", 1e-6))

    def final_norm(self) -> Norm:
        return self.norm("model.norm")

    def read_rope(self) -> Rope:
        return read_rope(self.config, self.head_dim)

    def rope_of(self, index: int) -> Rope | None:
        return self.rope

    def attention(self, name: str, index: int) -> Attention:
        heads, output = self.heads(name, index), self.attention_output(name)
        return Attention.split(self.rank, heads, self.qkv(name), output, self.projection_norms(name))

    def projection_norms(self, name: str) -> tuple[Norm, Norm] | None:
        """Norms over all the queries and over all the keys. Those of a single head belong to `heads`."""
        return None

    def heads(self, name: str, index: int) -> Heads:
        scale = self.head_dim**-0.5
        return Heads(self.num_heads, self.num_kv_heads, self.head_dim, scale, self.rope_of(index), self.window(index))

    def window(self, index: int) -> int | None:
        return None

    def has_bias(self, projection: str) -> bool:
        """`projection` is "qkv", "output" or "feed_forward"."""
        return self.config.flag("mlp_bias" if projection == "feed_forward" else "attention_bias", False)

    def qkv(self, name: str) -> list[Piece]:
        counts = {"q": self.num_heads, "k": self.num_kv_heads, "v": self.num_kv_heads}
        size, bias = self.head_dim, self.has_bias("qkv")
        linears = [Linear(f"{name}.{part}_proj", count * size, self.width, bias) for part, count in counts.items()]
        return [head for linear in linears for head in linear.runs(size)]

    def attention_output(self, name: str) -> Linear:
        return Linear(f"{name}.o_proj", self.width, self.num_heads * self.head_dim, self.has_bias("output"))

    def activation(self) -> Activation:
        return fields.activation(self.config, "hidden_act", "silu")

    def feed_forward(self, block: str, index: int) -> Sublayer:
        return self.gated(f"{block}.mlp", self.config.count("intermediate_size"))

    def gated(
        self, name: str, inner: int, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> FeedForward:
        bias = self.has_bias("feed_forward")
        up = [Linear(f"{name}.{part}", inner, self.width, bias).whole() for part in parts[:2]]
        return FeedForward.split(
            self.rank, self.activation(), up, Linear(f"{name}.{parts[2]}", self.width, inner, bias)
        )

    def uniform_window(self) -> int | None:
        return self.config.count("sliding_window") if self.config.has("sliding_window") else None

    def layer_type(self, index: int) -> str | None:
        kinds = self.config.fields.get("layer_types")
        if kinds is not None and not (isinstance(kinds, list) and len(kinds) == self.depth):
            raise self.config.invalid("layer_types", f"a list with an entry for each of the {self.depth} layers")
        return str(kinds[index]) if kinds else None

    def sliding_window(self, index: int, slides_by_default: bool = True) -> int | None:
        """The config's window, if `layer_types` or else the family's rule says that this layer has one."""
        slides = kind == "sliding_attention" if (kind := self.layer_type(index)) else slides_by_default
        return self.uniform_window() if slides else None
