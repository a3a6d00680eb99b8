"""The families with a gated delta net or Mamba 2. Their heads and groups divide evenly among no count of ranks."""

from checkpoints import LLAMA
from safetensors.torch import load_file, save_file

from cases import EXPERTS, Wrapper
from cases.experts import save_as_in_memory

_DELTA = LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
_QWEN_EXPERTS = EXPERTS | {"num_experts": 5, "moe_intermediate_size": 36, "shared_expert_intermediate_size": 20}
_NEMOTRON = {name: value for name, value in LLAMA.items() if name != "num_hidden_layers"} | {
    "hybrid_override_pattern": "ME*-M",
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "n_groups": 3,
    "ssm_state_size": 12,
    "n_routed_experts": 6,
    "moe_intermediate_size": 36,
    "moe_shared_expert_intermediate_size": 20,
    "routed_scaling_factor": 2.5,
}
_GRANITE = LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 6,
    "mamba_d_state": 12,
    "num_local_experts": 5,
    "shared_intermediate_size": 20,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}

FAMILIES = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS,
    "qwen3_next": _DELTA | _QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "nemotron_h": _NEMOTRON,
    "granitemoehybrid": _GRANITE,
}
VARIANTS = {
    "qwen3_5_text by interval": {
        "layer_types": None,
        "full_attention_interval": 3,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "linear_conv_kernel_dim": 2,
        "linear_num_key_heads": 6,
    },
    "qwen3_5_moe_text by interval": {"layer_types": None, "full_attention_interval": 2},
    "qwen3_next every other": {
        "layer_types": None,
        "full_attention_interval": 2,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [],
        "norm_topk_prob": False,
    },
    "nemotron_h latent": {
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "moe_latent_size": 40,
        "mlp_bias": True,
        "use_bias": True,
        "use_conv_bias": False,
        "n_group": 3,
        "topk_group": 2,
        "time_step_limit": [0.002, 0.05],
    },
    # transformers cannot make its own cache for this one.
    "granitemoehybrid no attention": {"layer_types": None, "use_cache": False},
    "nemotron_h as in memory": {},
    "granitemoehybrid dense": {
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
}
WRAPPERS = {
    "qwen3_5": Wrapper("qwen3_5_text", {"vision_config": _VISION}),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", {"vision_config": _VISION}),
    # As it is published.
    "qwen3_5_moe as in memory": Wrapper("qwen3_5_moe_text", {"vision_config": _VISION}),
}


def _remember_longer(folder):
    """At transformers' first values, most heads forget within a token, which would hide a wrong state."""
    path = folder / "model.safetensors"
    tensors = {name: values - 4 if name.endswith("A_log") else values for name, values in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


ADJUST = dict.fromkeys([*FAMILIES, *VARIANTS, *WRAPPERS], _remember_longer)
ADJUST |= {case: save_as_in_memory for case in ADJUST if case.endswith("as in memory")}
UNREAD = {
    "nemotron_h": {
        "only for training": r"time_step_(min|max|floor)|mamba_dt_(min|max|init_floor)|rescale_prenorm_residual",
        "chooses between ways to the same result": r"(mamba_)?chunk_size|use_mamba_kernels|moe_shared_expert_overlap"
        r"|mamba_ssm_cache_dtype|residual_in_fp32|num_logits_to_keep",
        "only for multi-token prediction": r"mtp_\w+|num_nextn_predict_layers",
        "its model in transformers ignores them": r"(mamba_)?expand|attention_bias|mamba_proj_bias|n_shared_experts"
        r"|tie_word_embeddings",
    },
    "granitemoehybrid": {"chooses between ways to the same result": "mamba_chunk_size"},
}
