"""The parts of a config that many architectures have, from a GGUF's metadata and the shapes of its tensors."""

from typing import Any

import numpy as np

from text_gen.checkpoint.gguf.container import Header
from text_gen.checkpoint.gguf.metadata import MOST_PARTS, Metadata
from text_gen.checkpoint.gguf.views import View

Fields = dict[str, Any]
SOFTMAX, SIGMOID = 1, 2


class Settings(Metadata):
    """The keys of one architecture. Fields have transformers' names."""

    def __init__(self, header: Header, architecture: str) -> None:
        super().__init__(header, f"{architecture}.")
        self.architecture = architecture
        self.blocks = self.count("block_count", most=MOST_PARTS)
        # The blocks for multi-token prediction come last.
        self.depth = self.blocks - self.count("nextn_predict_layers", 0, least=0, most=self.blocks - 1)
        self.width = self.count("embedding_length")
        self.heads = self.count("attention.head_count", most=MOST_PARTS)
        self.context = self.count("context_length")
        # The tensors that have become part of the config.
        self.consumed: set[str] = set()

    def stores(self, name: str, index: int | None = None) -> bool:
        """Whether that block has the tensor, or else whether any has."""
        indices = range(self.depth) if index is None else [index]
        return any(f"blk.{own}.{name}" in self.header.tensors for own in indices)

    def layer_types(self, name: str, having: str, lacking: str) -> list[str]:
        return [having if self.stores(name, index) else lacking for index in range(self.depth)]

    def inputs_of(self, layer: str, index: int | None = None) -> int:
        """Converters write some sizes by rule, or not at all, so the first such tensor says. Without one, it is 1."""
        names = (f"blk.{own}.{layer}.weight" for own in (range(self.depth) if index is None else [index]))
        return next((self.header.tensors[name].shape[-1] for name in names if name in self.header.tensors), 1)

    def vector(self, name: str, length: int) -> list[float] | None:
        if (stored := self.header.tensors.get(name)) is None:
            return None
        self.consumed.add(name)
        fits = stored.type.is_float and stored.shape == (length,)
        values = View.of(stored).floats(range(length)).astype(np.float64) if fits else None
        if values is None or not np.all(np.isfinite(values) & (values > 0)):
            raise self.refusal(f"`{name}` must be {length} floats above 0")
        return list(values.tolist())

    def sizes(self) -> Fields:
        if (embedding := self.header.tensors.get("token_embd.weight")) is None:
            raise self.refusal("it has no tensor `token_embd.weight`, so it is not a whole model")
        return {
            "vocab_size": embedding.row_count,
            "hidden_size": self.width,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": "output.weight" not in self.header.tensors,
        }

    def head_dim(self, ending: str = "") -> int:
        size = self.count(f"attention.key_length{ending}", self.width // self.heads)
        self.require(f"attention.value_length{ending}", size)
        return size

    def kv_heads(self) -> int:
        return self.count("attention.head_count_kv", self.heads, least=0, most=self.heads) or self.heads

    def rms_epsilon(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon")

    def llama(self, *, rotates_part: bool = False, theta: float = 1e4) -> Fields:
        """What Llama has, and most families after it."""
        size = self.head_dim()
        return self.sizes() | {
            "num_key_value_heads": self.kv_heads(),
            "head_dim": size,
            "intermediate_size": self.inputs_of("ffn_down"),
            "rms_norm_eps": self.rms_epsilon(),
            "rope_parameters": self.rope(size, rotates_part=rotates_part, theta=theta),
            "attention_bias": self.stores("attn_output.bias"),
            "mlp_bias": self.stores("ffn_down.bias"),
        }

    def rope(self, head_dim: int, *, rotates_part: bool = False, theta: float = 1e4) -> Fields:
        rope: Fields = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", theta)}
        width = self.count("rope.dimension_count", head_dim, most=head_dim)
        if rotates_part:
            # Just enough is added that the product with `head_dim` is not rounded down.
            share = width / head_dim
            rope["partial_rotary_factor"] = share if int(head_dim * share) == width else (width + 0.01) / head_dim
        else:
            self.require("rope.dimension_count", head_dim)
        kind = self.text("rope.scaling.type", "linear")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1)) or 1
        if kind == "yarn":
            return rope | self._yarn(factor)
        if kind not in ("none", "linear", "longrope"):
            raise self.unsupported("rope.scaling.type")
        factor = factor if kind == "linear" else 1
        linear = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
        return rope | (self._divisors(width // 2, factor) or linear)

    def _yarn(self, factor: float) -> Fields:
        yarn = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": self.count("rope.scaling.original_context_length", self.context),
            "beta_fast": self.number("rope.scaling.yarn_beta_fast", 32),
            "beta_slow": self.number("rope.scaling.yarn_beta_slow", 1),
            "truncate": self.flag("rope.scaling.yarn_truncate", self.architecture != "gpt-oss"),
        }
        # The key holds transformers' `attention_factor`, or else an `attn_factor` that neither it nor llama.cpp reads.
        # That one is below 1, or comes with an extrapolation factor.
        amplitude = self.number("rope.scaling.yarn_attn_factor", 0)
        self.require("rope.scaling.yarn_ext_factor", 1)
        is_applied = amplitude >= 1 and not self.has("rope.scaling.yarn_ext_factor")
        return yarn | ({"attention_factor": amplitude} if is_applied else {})

    def _divisors(self, pairs: int, factor: float) -> Fields | None:
        """A divisor for each frequency is all that is left of Llama 3's scaling. LongRoPE is two such lists."""
        if self.architecture == "gemma4":
            return None
        if self.architecture == "phi3" and (long := self.vector("rope_factors_long.weight", pairs)):
            short = self.vector("rope_factors_short.weight", pairs) or long
            trained = self.count("rope.scaling.original_context_length", self.context)
        elif long := self.vector("rope_freqs.weight", pairs):
            short, trained = long, self.context
        else:
            return None
        return {
            "rope_type": "longrope",
            "short_factor": [factor * divisor for divisor in short],
            "long_factor": [factor * divisor for divisor in long],
            "original_max_position_embeddings": trained,
            "factor": self.context / trained,
            "attention_factor": self.number("rope.scaling.attn_factor", 1),
        }

    def window(self) -> int | None:
        return self.count("attention.sliding_window", 0, least=0) or None

    def sliding_layers(self, period: int) -> Fields:
        """By default, the last layer of each `period` attends to everything."""
        key, window = "attention.sliding_window_pattern", self.window()
        if isinstance(self.get(key), np.ndarray):
            slides = self.by_layer(key, self.depth)
        else:
            period = self.count(key, period, least=0)
            slides = [(index + 1) % period if period else 1 for index in range(self.depth)]
        kinds = ["sliding_attention" if own and window else "full_attention" for own in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def with_sliding_rope(self, fields: Fields, theta: float) -> Fields:
        """Layers with a window have a base of their own, and no scaling."""
        sliding = {"rope_type": "default", "rope_theta": self.number("rope.freq_base_swa", theta)}
        return fields | {"rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": sliding}}

    def expert_count(self) -> int:
        return self.count("expert_count", 0, least=0, most=MOST_PARTS)

    def experts(self, count_field: str, size_field: str, scoring: int = SOFTMAX) -> Fields:
        self.require("expert_gating_func", scoring)
        count = self.count("expert_count", most=MOST_PARTS)
        chosen = self.count("expert_used_count", most=count)
        return {count_field: count, "num_experts_per_tok": chosen, size_field: self.inputs_of("ffn_down_exps")}

    def deepseek_experts(self) -> Fields:
        groups = self.count("expert_group_count", 1, least=0) or 1
        return self.experts("n_routed_experts", "moe_intermediate_size", SIGMOID) | {
            "n_shared_experts": self.count("expert_shared_count", 1, least=0),
            "n_group": groups,
            "topk_group": self.count("expert_group_used_count", groups, least=0) or groups,
            "norm_topk_prob": self.flag("expert_weights_norm", False),
            "routed_scaling_factor": self.number("expert_weights_scale", 1) or 1,
        }

    def scan(self) -> tuple[int, int, int, int, int]:
        """The heads of a recurrent layer, their size, their groups, the size of a key, and the filter's taps."""
        heads, inner = self.count("ssm.time_step_rank", most=MOST_PARTS), self.count("ssm.inner_size")
        if inner % heads or heads % (groups := self.count("ssm.group_count")):
            raise self.invalid("ssm.time_step_rank", "a divisor of the inner size and a multiple of the groups")
        return heads, inner // heads, groups, self.count("ssm.state_size"), self.count("ssm.conv_kernel")
