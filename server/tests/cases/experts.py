"""Families with experts, and the forms in which those are stored."""

from checkpoints import LLAMA, load_reference

from cases import EXPERTS, WINDOW, YARN

GLM = {"n_routed_experts": 8, "moe_intermediate_size": 36, "head_dim": 16, "num_experts_per_tok": 3}

FAMILIES = {
    "glm4_moe": LLAMA | GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    # The published models' `down_proj` is square too, and the limit is low enough to be reached.
    "gpt_oss": LLAMA
    | WINDOW
    | EXPERTS
    | {"intermediate_size": 72, "num_local_experts": 4, "head_dim": 16, "swiglu_limit": 1.5},
    "granitemoe": LLAMA
    | EXPERTS
    | {"num_local_experts": 5, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "minimax_m2": LLAMA | {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 16, "rotary_dim": 8},
}

VARIANTS = {
    "glm4_moe grouped": {
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
        "first_k_dense_replace": 0,
        "use_qk_norm": False,
    },
    "gpt_oss unbiased": {
        "attention_bias": False,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": YARN,
        "swiglu_alpha": 1.2,
    },
    "granitemoe as in memory": {"tie_word_embeddings": True, "embedding_multiplier": 3.0},
    "minimax_m2 as in memory": {"partial_rotary_factor": 0.25},
    "mixtral as in memory": {},
    "qwen3_moe as in memory": {},
}


def save_as_in_memory(folder):
    """Stacked, and under the names that transformers' modules have."""
    load_reference(folder).save_pretrained(folder, save_original_format=False)


ADJUST = {case: save_as_in_memory for case in VARIANTS if case.endswith("as in memory")}

UNREAD = {
    "glm4_moe": {"only for drafting": r"num_(mtp|nextn_predict)_layers"},
    "gpt_oss": {"transformers' experts ignore it": r"hidden_act"},
}
