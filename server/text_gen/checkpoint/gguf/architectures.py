"""For each of GGUF's architectures, the config of the native family that computes it, and its tensors' layout."""

from collections.abc import Callable

from text_gen.checkpoint.gguf import tensor_names as layouts
from text_gen.checkpoint.gguf.settings import SIGMOID, Fields, Settings
from text_gen.checkpoint.gguf.tensor_names import Layout

# The model's type, the rest of its config, and the layout.
Description = tuple[str, Fields, Layout]


def _llama(file: Settings) -> Description:
    """Mistral, Mixtral and many others are converted to it too."""
    fields = file.llama()
    if weight := file.number("rope.scaling.yarn_log_multiplier", 0):
        fields["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": weight}
    if file.expert_count():
        fields |= file.experts("num_local_experts", "intermediate_size")
        return "mixtral", fields | {"sliding_window": file.window()}, layouts.LLAMA
    if window := file.window():
        return "mistral", fields | {"sliding_window": window}, layouts.LLAMA
    has_only_qkv_biases = (file.stores("attn_q.bias") or file.stores("attn_qkv.bias")) and not fields["attention_bias"]
    return "qwen2" if has_only_qkv_biases else "llama", fields, layouts.LLAMA


def _mistral3(file: Settings) -> Description:
    model_type, fields, layout = _llama(file)
    rope = fields["rope_parameters"]
    if model_type != "mixtral" and (beta := file.number("attention.temperature_scale", 0)):
        trained = file.count("rope.scaling.original_context_length", file.context)
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained}
        return "ministral3", fields | {"sliding_window": file.window()}, layout
    return model_type, fields, layout


def _smollm3(file: Settings) -> Description:
    rotates = [(index + 1) % 4 for index in range(file.depth)]
    rotates = file.by_layer(key, file.depth) if file.has(key := "attention.rope_pattern") else rotates
    return "smollm3", file.llama() | {"no_rope_layers": [int(bool(own)) for own in rotates]}, layouts.LLAMA


def _qwen2(file: Settings) -> Description:
    return "qwen2", file.llama(), layouts.QWEN


def _qwen3(file: Settings) -> Description:
    return "qwen3", file.llama(), layouts.QWEN


def _qwen_experts(file: Settings) -> Fields:
    file.require("expert_weights_norm", True)
    dense = [index for index in range(file.depth) if file.stores("ffn_down.weight", index)]
    return file.experts("num_experts", "moe_intermediate_size") | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_moe(file: Settings) -> Description:
    return "qwen3_moe", file.llama() | _qwen_experts(file), layouts.QWEN


def _delta_net(file: Settings) -> Description:
    """Qwen3.5 and Qwen3-Next."""
    heads, value_dim, groups, key_dim, taps = file.scan()
    fields = file.llama(rotates_part=True) | {
        "layer_types": file.layer_types("ssm_a", "linear_attention", "full_attention"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": value_dim,
        "linear_num_key_heads": groups,
        "linear_key_head_dim": key_dim,
        "linear_conv_kernel_dim": taps,
    }
    if file.architecture == "qwen35":
        return "qwen3_5_text", fields, layouts.QWEN3_5
    fields |= _qwen_experts(file) | {"shared_expert_intermediate_size": file.inputs_of("ffn_down_shexp")}
    if file.architecture == "qwen35moe":
        return "qwen3_5_moe_text", fields, layouts.QWEN3_5
    return "qwen3_next", fields, layouts.QWEN3_NEXT


def _gemma(file: Settings, period: int, depth_of_27b: int, theta: float) -> Fields:
    """No key has the scale of the scores. llama.cpp too tells the one size that differs by its depth."""
    fields = file.llama(theta=theta) | file.sliding_layers(period)
    scalar = file.width // file.heads if file.depth == depth_of_27b else fields["head_dim"]
    cap = file.number("final_logit_softcapping", 0) or None
    return fields | {"query_pre_attn_scalar": scalar, "final_logit_softcapping": cap}


def _gemma2(file: Settings) -> Description:
    # The first files have neither key.
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    fields = _gemma(file, 2, 46, 1e4) | {key: file.number(key, cap) or None for key, cap in caps.items()}
    return "gemma2", fields, layouts.GEMMA


def _gemma3(file: Settings) -> Description:
    return "gemma3_text", file.with_sliding_rope(_gemma(file, 6, 62, 1e6), 1e4), layouts.GEMMA


def _gemma4(file: Settings) -> Description:
    size, full_size, layers = file.head_dim("_swa"), file.head_dim(), file.sliding_layers(6)
    file.require("rope.dimension_count_swa", size)
    full = [index for index, kind in enumerate(layers["layer_types"]) if kind == "full_attention"]
    kv_heads = file.by_layer("attention.head_count_kv", file.depth)
    if len({count for index, count in enumerate(kv_heads) if index not in full}) > 1 or file.depth - 1 not in full:
        raise file.unsupported("attention.sliding_window_pattern")
    # The pairs that do not turn have a huge divisor.
    divisors = file.vector("rope_freqs.weight", full_size // 2) or [1.0] * (full_size // 2)
    if any(divisor < 1e20 for divisor in divisors[divisors.count(1) :]):
        raise file.refusal("`rope_freqs.weight` is not that of Gemma 4")
    if (rope := file.rope(full_size, theta=1e6))["rope_type"] != "default":
        raise file.unsupported("rope.scaling.factor")
    rope |= {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / (full_size / 2)}
    fields = file.sizes() | layers
    fields |= {
        "num_key_value_heads": kv_heads[0],
        "head_dim": size,
        "per_layer_config": {
            str(index): {"head_dim": full_size, "num_key_value_heads": kv_heads[index]} for index in full
        },
        "attention_k_eq_v": file.stores("attn_k.weight", full[0]) and not file.stores("attn_v.weight", full[0]),
        "attention_bias": file.stores("attn_output.bias"),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0, least=0),
        "intermediate_size": file.inputs_of("ffn_down"),
        "use_double_wide_mlp": file.inputs_of("ffn_down", file.depth - 1) > file.inputs_of("ffn_down"),
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "rms_norm_eps": file.rms_epsilon(),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
        "rope_parameters": rope,
    }
    if file.expert_count():
        fields |= file.experts("num_experts", "moe_intermediate_size") | {"enable_moe_block": True}
        fields["top_k_experts"] = fields.pop("num_experts_per_tok")
    return "gemma4_text", file.with_sliding_rope(fields, 1e4), layouts.GEMMA4


def _deepseek(file: Settings) -> Description:
    """Kimi K2 and GLM-4.7-Flash too."""
    if not file.stores("exp_probs_b.bias"):
        raise file.refusal("it routes as DeepSeek-V2 does, and the native family is that of DeepSeek-V3")
    # Newer files have the sizes of the latent in the plain keys.
    ending, rope_dim = "_mla" * file.has("attention.key_length_mla"), file.count("rope.dimension_count")
    for key in ("key_length", "value_length", "head_count_kv"):
        file.get(f"attention.{key}")
    rope = file.rope(rope_dim)
    if weight := 10 * file.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": weight, "mscale_all_dim": weight}
    fields = file.sizes() | file.deepseek_experts()
    fields |= {
        "num_key_value_heads": file.heads,
        "q_lora_rank": file.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": file.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": file.count(f"attention.key_length{ending}", least=rope_dim + 1) - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": file.count(f"attention.value_length{ending}"),
        "first_k_dense_replace": file.count("leading_dense_block_count", 0, least=0),
        "intermediate_size": file.inputs_of("ffn_down"),
        "attention_bias": file.stores("attn_output.bias"),
        "rms_norm_eps": file.rms_epsilon(),
        "rope_parameters": rope,
    }
    return "deepseek_v3", fields, layouts.DEEPSEEK


def _glm(file: Settings) -> Description:
    fields = file.llama(rotates_part=True) | file.deepseek_experts()
    fields |= {"attention_bias": file.stores("attn_q.bias") or file.stores("attn_qkv.bias")}
    fields |= {"use_qk_norm": file.stores("attn_q_norm.weight")}
    fields |= {"first_k_dense_replace": file.count("leading_dense_block_count", 0, least=0)}
    return "glm4_moe", fields, layouts.GLM


def _minimax(file: Settings) -> Description:
    fields = file.llama(rotates_part=True) | file.experts("num_local_experts", "intermediate_size", SIGMOID)
    return "minimax_m2", fields, layouts.MINIMAX


def _gpt_oss(file: Settings) -> Description:
    fields = file.llama() | file.sliding_layers(2) | file.experts("num_local_experts", "intermediate_size")
    return "gpt_oss", fields, layouts.GPT_OSS


def _olmo(file: Settings) -> Description:
    fields, layers = file.llama(), file.sliding_layers(4)
    # The converter of OLMo 3's first files wrote transformers' `attention_factor` under this key.
    if fields["rope_parameters"]["rope_type"] == "yarn" and (amplitude := file.number("rope.scaling.attn_factor", 0)):
        fields["rope_parameters"].setdefault("attention_factor", amplitude)
    if not file.window():
        return "olmo2", fields, layouts.OLMO
    return "olmo3", file.with_sliding_rope(fields | layers, fields["rope_parameters"]["rope_theta"]), layouts.OLMO


def _granite(file: Settings) -> Description:
    """A Granite 4 without Mamba layers is converted to the older architectures."""
    fields = file.llama() | {"num_local_experts": 0}
    fields |= {
        "attention_multiplier": file.number("attention.scale", 0) or fields["head_dim"] ** -0.5,
        "embedding_multiplier": file.number("embedding_scale", 0) or 1,
        "residual_multiplier": file.number("residual_scale", 0) or 1,
        "logits_scaling": file.number("logit_scale", 0) or 1,
    }
    if has_experts := file.expert_count():
        fields |= file.experts("num_local_experts", "intermediate_size")
    # llama.cpp has made this key the switch for rotary positions.
    rotates = file.flag("rope.scaling.finetuned", True)
    if rotates and not file.stores("ssm_a") and not file.stores("ffn_down_shexp.weight"):
        return "granitemoe" if has_experts else "granite", fields, layouts.GRANITE
    fields |= {
        "layer_types": file.layer_types("ssm_a", "linear_attention", "full_attention"),
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": file.inputs_of("ffn_down_shexp" if has_experts else "ffn_down"),
    }
    if file.stores("ssm_a"):
        heads, size, groups, state, taps = file.scan()
        fields |= {"mamba_n_heads": heads, "mamba_d_head": size, "mamba_expand": heads * size // file.width}
        fields |= {"mamba_n_groups": groups, "mamba_d_state": state, "mamba_d_conv": taps}
        fields |= {"mamba_proj_bias": file.stores("ssm_in.bias"), "mamba_conv_bias": file.stores("ssm_conv1d.bias")}
    return "granitemoehybrid", fields, layouts.GRANITE_HYBRID


def _nemotron(file: Settings) -> Description:
    # It has no rotary positions, whatever the converter has copied.
    for key in ("rope.freq_base", "rope.dimension_count"):
        file.get(key)
    marks = {"ssm_a": "linear_attention", "attn_output.weight": "full_attention", "ffn_gate_inp.weight": "moe"}
    kinds = [next((kind for name, kind in marks.items() if file.stores(name, i)), "mlp") for i in range(file.depth)]
    heads, size, groups, state, taps = file.scan()
    has_rms_epsilon = file.has("attention.layer_norm_rms_epsilon")
    fields = file.sizes() | {
        "layers_block_type": kinds,
        "num_key_value_heads": file.kv_heads(),
        "head_dim": file.head_dim(),
        "intermediate_size": file.inputs_of("ffn_down"),
        "layer_norm_epsilon": file.rms_epsilon() if has_rms_epsilon else _epsilon(file),
        "mlp_bias": file.stores("ffn_down.bias") or file.stores("ffn_down_shexp.bias"),
        "use_bias": file.stores("ssm_in.bias"),
        "use_conv_bias": file.stores("ssm_conv1d.bias"),
    }
    fields |= {"mamba_num_heads": heads, "mamba_head_dim": size, "n_groups": groups}
    fields |= {"ssm_state_size": state, "conv_kernel": taps}
    if file.expert_count():
        fields |= file.deepseek_experts() | {"moe_latent_size": file.count("moe_latent_size", 0, least=0) or None}
        fields["moe_shared_expert_intermediate_size"] = file.inputs_of("ffn_down_shexp")
    return "nemotron_h", fields, layouts.NEMOTRON


def _lfm2(file: Settings) -> Description:
    fields = file.llama() | {
        "layer_types": file.layer_types("shortconv.conv.weight", "conv", "full_attention"),
        "conv_L_cache": file.count("shortconv.l_cache"),
        "conv_bias": file.stores("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": file.rms_epsilon(),
    }
    return "lfm2", fields, layouts.LFM2


def _phi3(file: Settings) -> Description:
    fields = file.llama(rotates_part=True) | {"sliding_window": file.window()}
    trained = file.count("rope.scaling.original_context_length", file.context)
    return "phi3", fields | {"original_max_position_embeddings": trained}, layouts.PHI3


def _epsilon(file: Settings) -> float:
    return file.number("attention.layer_norm_epsilon")


def _with_layer_norms(file: Settings) -> Fields:
    """What Phi-2 and GPT-NeoX share."""
    fields = file.sizes() | {"intermediate_size": file.inputs_of("ffn_down"), "layer_norm_eps": _epsilon(file)}
    return fields | {"rope_parameters": file.rope(file.head_dim(), rotates_part=True)}


def _phi2(file: Settings) -> Description:
    return "phi", _with_layer_norms(file) | {"num_key_value_heads": file.kv_heads()}, layouts.PHI2


def _gpt_neox(file: Settings) -> Description:
    fields = {"use_parallel_residual": file.flag("use_parallel_residual", True)}
    fields["attention_bias"] = file.stores("attn_output.bias")
    return "gpt_neox", _with_layer_norms(file) | fields, layouts.GPT_NEOX


def _gpt2(file: Settings) -> Description:
    fields = {"n_inner": file.inputs_of("ffn_down"), "layer_norm_epsilon": _epsilon(file)}
    return "gpt2", file.sizes() | fields, layouts.GPT2


def _bloom(file: Settings) -> Description:
    file.require("attention.max_alibi_bias", 8)
    return "bloom", file.sizes() | {"layer_norm_epsilon": _epsilon(file), "seq_length": file.context}, layouts.BLOOM


def _falcon(file: Settings) -> Description:
    has_two_norms = file.stores("attn_norm_2.weight")
    fields = file.sizes() | {
        "new_decoder_architecture": True,
        "num_ln_in_parallel_attn": 1 + has_two_norms,
        "num_kv_heads": file.kv_heads(),
        "ffn_hidden_size": file.inputs_of("ffn_down"),
        "layer_norm_epsilon": _epsilon(file),
        "rope_parameters": file.rope(file.head_dim()),
    }
    return "falcon", fields, layouts.FALCON_WITH_TWO_NORMS if has_two_norms else layouts.FALCON


# By `general.architecture`. For text, the Qwen models that also take images are the same as those that do not.
ARCHITECTURES: dict[str, Callable[[Settings], Description]] = {
    "bloom": _bloom,
    "deepseek2": _deepseek,
    "falcon": _falcon,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "minimax-m2": _minimax,
    "mistral3": _mistral3,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "olmo2": _olmo,
    "phi2": _phi2,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2vl": _qwen2,
    "qwen3": _qwen3,
    "qwen35": _delta_net,
    "qwen35moe": _delta_net,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _delta_net,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
    "smollm3": _smollm3,
}
