"""The shapes of some published models, but for their numbers of layers."""

from typing import Any

_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_GEMMA_3 = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "sliding_window": 1024,
    "layer_types": ["sliding_attention", "full_attention"],
}
PUBLISHED: dict[str, dict[str, Any]] = {
    "llama-3-8b": _WIDE | {"model_type": "llama", "vocab_size": 128256},
    "mixtral": _WIDE | {"model_type": "mixtral", "vocab_size": 32000},
    "gemma-2-9b": {
        "model_type": "gemma2",
        "vocab_size": 256000,
        "hidden_size": 3584,
        "intermediate_size": 14336,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
    },
    "gemma-3-12b": _GEMMA_3
    | {
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
    },
    "gemma-3-27b": _GEMMA_3
    | {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
    },
    "qwen3-vl-8b": _WIDE | {"model_type": "qwen3_vl_text", "vocab_size": 151936, "intermediate_size": 12288},
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_local_experts": 32,
    },
    # With DeepSeek-V3's groups, which the published model does not use.
    "glm-4.5": {
        "model_type": "glm4_moe",
        "vocab_size": 151552,
        "hidden_size": 5120,
        "intermediate_size": 12288,
        "moe_intermediate_size": 1536,
        "num_attention_heads": 96,
        "head_dim": 128,
        "n_routed_experts": 160,
        "n_group": 8,
        "topk_group": 4,
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "layer_types": ["conv", "full_attention"],
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
    },
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "nemotron-h-56b": {
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 8192,
        "intermediate_size": 32768,
        "num_attention_heads": 64,
        "mamba_num_heads": 256,
        "ssm_state_size": 256,
        "hybrid_override_pattern": "M*-",
    },
    "bloom-3b": {"model_type": "bloom", "vocab_size": 250880, "hidden_size": 2560, "num_attention_heads": 32},
}
