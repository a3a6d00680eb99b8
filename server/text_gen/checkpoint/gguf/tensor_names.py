"""What each family calls the tensors of a GGUF, and the steps that make them what the family expects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from text_gen.checkpoint.gguf import conversions
from text_gen.checkpoint.gguf.conversions import Step

_PARTS = re.compile(r"(.*?)(?:\.(\d+))?(\.weight|\.bias)?", re.DOTALL)


@dataclass(frozen=True)
class Layout:
    """A name stands for a layer, with its weight and its bias, or for one tensor. `{}` is the number of an expert."""

    outer: Mapping[str, str]
    block_prefix: str
    block: Mapping[str, str]
    steps: tuple[Step, ...] = ()
    # The whole names of what an MTP block has beside a block's usual tensors, and how the names of those start.
    mtp: Mapping[str, str] = field(default_factory=dict)
    mtp_prefix: str = ""

    def but(self, names: Mapping[str, str] | None = None, *steps: Step) -> "Layout":
        return replace(self, block={**self.block, **(names or {})}, steps=(*self.steps, *steps))

    def names(self, index: int | None, depth: int) -> dict[str, str]:
        """The whole names for one block, or for what is outside the blocks."""
        if index is None:
            return dict(self.outer)
        prefix = (self.mtp_prefix if index == depth else self.block_prefix).format(index)
        own = {stored: name.format(index) for stored, name in self.mtp.items() if index == depth}
        return {stored: f"{prefix}.{name}" for stored, name in self.block.items()} | own


def renamed(name: str, names: Mapping[str, str]) -> str | None:
    if name in names:
        return names[name]
    match = _PARTS.fullmatch(name)
    assert match
    stem, expert, suffix = match.groups()
    if stem not in names or not suffix or ("{}" in names[stem]) != bool(expert):
        return None
    return names[stem].format(expert) + suffix


def _gated(
    name: str, ending: str = "", parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    return {
        f"ffn_{stored}{ending}": f"{name}.{part}" for stored, part in zip(("gate", "up", "down"), parts, strict=True)
    }


def _attention(name: str) -> dict[str, str]:
    names = {f"attn_{part}": f"{name}.{part}_proj" for part in "qkv"} | {"attn_output": f"{name}.o_proj"}
    return names | {f"attn_{part}_norm": f"{name}.{part}_norm" for part in "qk"}


def _scan(name: str) -> dict[str, str]:
    parts = {"in": "in_proj", "conv1d": "conv1d", "dt.bias": "dt_bias", "a": "A_log", "d": "D", "norm": "norm"}
    return {f"ssm_{stored}": f"{name}.{part}" for stored, part in (parts | {"out": "out_proj"}).items()}


def _outer(embedding: str, norm: str, head: str = "lm_head") -> dict[str, str]:
    return {"token_embd": embedding, "output_norm": norm, "output": head}


_NUMBERED = ("w1", "w3", "w2")
_PLAIN = Layout(
    _outer("model.embed_tokens", "model.norm"),
    "model.layers.{}",
    {"attn_norm": "input_layernorm", **_attention("self_attn"), **_gated("mlp")},
)
_SEPARATE = _PLAIN.but({}, conversions.separate_qkv)
_EXPERTS = {"ffn_gate_inp": "mlp.gate", **_gated("mlp.experts.{}", "_exps")}
_DEEPSEEK_EXPERTS = _EXPERTS | _gated("mlp.shared_experts", "_shexp")
_DEEPSEEK_EXPERTS |= {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
_MIXTRAL_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    **_gated("block_sparse_moe.experts.{}", "_exps", _NUMBERED),
}
_GRANITE_EXPERTS = {"ffn_gate_inp": "block_sparse_moe.router.layer", **_gated("block_sparse_moe.experts.{}", "_exps")}
_AFTER_ATTENTION = {"post_attention_norm": "post_attention_layernorm"}
_AFTER_BOTH = _AFTER_ATTENTION | {"post_ffw_norm": "post_feedforward_layernorm"}


def _with_mtp(layout: Layout, prefix: str, *names: str) -> Layout:
    stored = (f"nextn.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head_norm"))
    return replace(layout, mtp=dict(zip(stored, names, strict=True)), mtp_prefix=prefix)


def _with_deepseek_mtp(layout: Layout) -> Layout:
    names = (f"model.layers.{{}}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return _with_mtp(layout, "model.layers.{}", *names)


QWEN = _SEPARATE.but({"ffn_norm": "post_attention_layernorm"} | _EXPERTS)
LLAMA = QWEN.but(_MIXTRAL_EXPERTS, conversions.unpermute_queries_and_keys)
MINIMAX = QWEN.but(_MIXTRAL_EXPERTS | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"})
OLMO = _SEPARATE.but(_AFTER_BOTH)
GLM = _with_deepseek_mtp(_SEPARATE.but(_AFTER_ATTENTION | _DEEPSEEK_EXPERTS))
GPT_OSS = QWEN.but(_AFTER_ATTENTION | {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"})
GRANITE = LLAMA.but(_GRANITE_EXPERTS)
GRANITE_HYBRID = GRANITE.but(
    _scan("mamba") | {"ffn_up_shexp": "shared_mlp.input_linear", "ffn_down_shexp": "shared_mlp.output_linear"},
    conversions.fuse_shared_mlp,
)
_LATENT = {"q_a": "q_a_proj", "q_a_norm": "q_a_layernorm", "q_b": "q_b_proj", "kv_a_mqa": "kv_a_proj_with_mqa"}
_LATENT |= {"kv_a_norm": "kv_a_layernorm", "kv_b": "kv_b_proj"}
DEEPSEEK = _with_deepseek_mtp(
    QWEN.but(
        _DEEPSEEK_EXPERTS | {f"attn_{stored}": f"self_attn.{name}" for stored, name in _LATENT.items()},
        conversions.fuse_latent_expansions,
    )
)

_SANDWICH = _SEPARATE.but(_AFTER_BOTH | {"ffn_norm": "pre_feedforward_layernorm"})
GEMMA = _SANDWICH.but({}, conversions.subtract_one_from_norms)
GEMMA4 = replace(
    _SANDWICH.but(
        {
            "layer_output_scale.weight": "layer_scalar",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            **_gated("experts.{}", "_exps"),
        }
    ),
    outer={
        **_PLAIN.outer,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
)

_DELTA = _with_mtp(
    _SEPARATE.but(
        _AFTER_ATTENTION
        | _EXPERTS
        | _gated("mlp.shared_expert", "_shexp")
        | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
        | _scan("linear_attn"),
        conversions.subtract_one_from_norms,
    ),
    "mtp.layers.0",
    *("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
)
QWEN3_NEXT = _DELTA.but(
    {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}, conversions.group_delta_inputs
)
_DELTA_INPUTS = {"attn_qkv": "qkv", "attn_gate": "z", "ssm_alpha": "a", "ssm_beta": "b"}
QWEN3_5 = _DELTA.but(
    {stored: f"linear_attn.in_proj_{part}" for stored, part in _DELTA_INPUTS.items()}, conversions.group_value_heads
)

NEMOTRON = Layout(
    _outer("backbone.embeddings", "backbone.norm_f"),
    "backbone.layers.{}",
    {
        "attn_norm": "norm",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        **_attention("mixer"),
        **_scan("mixer"),
        **_gated("mixer"),
        **_gated("mixer.experts.{}", "_exps"),
        **_gated("mixer.shared_experts", "_shexp"),
    },
    LLAMA.steps,
)
LFM2 = replace(
    _SEPARATE.but(
        {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm", "attn_output": "self_attn.out_proj"}
        | {f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"}
        | {f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}
        | _gated("feed_forward", "", _NUMBERED)
    ),
    outer={**_outer("model.embed_tokens", "model.embedding_norm"), "token_embd_norm": "model.embedding_norm"},
)
PHI2 = replace(
    _SEPARATE.but({"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}),
    outer=_outer("model.embed_tokens", "model.final_layernorm"),
)
PHI3 = _PLAIN.but(
    {"ffn_norm": "post_attention_layernorm", "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    conversions.fuse_qkv,
)

GPT2 = Layout(
    {**_outer("transformer.wte", "transformer.ln_f"), "position_embd": "transformer.wpe"},
    "transformer.h.{}",
    {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
    (conversions.transpose_layers,),
)


def _megatron(outer: Mapping[str, str], prefix: str, attention: str) -> Layout:
    names = {"attn_qkv": f"{attention}.query_key_value", "attn_output": f"{attention}.dense"}
    names |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    names |= {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
    return Layout(outer, prefix, names, (conversions.group_qkv,))


GPT_NEOX = _megatron(
    _outer("gpt_neox.embed_in", "gpt_neox.final_layer_norm", "embed_out"), "gpt_neox.layers.{}", "attention"
)
FALCON = _megatron(_outer("transformer.word_embeddings", "transformer.ln_f"), "transformer.h.{}", "self_attention")
FALCON_WITH_TWO_NORMS = FALCON.but({"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"})
BLOOM = replace(FALCON, outer={**FALCON.outer, "token_embd_norm": "transformer.word_embeddings_layernorm"})
