"""The dense families that differ from Llama in a few points."""

import json

from checkpoints import LLAMA, edit_json

from cases import EXPERTS, TOWER, WINDOW, YARN, Wrapper

MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.4,
}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SCALED_QUERIES = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5, "rope_theta": 1e4}
M_ROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 72}
QWEN_TOWER = {"vision_config": QWEN_VISION | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}}

FAMILIES = {
    "granite": LLAMA | MULTIPLIERS,
    "ministral": LLAMA | ALTERNATING | {"head_dim": 12},
    "ministral3": LLAMA | {"head_dim": 16, "rope_parameters": SCALED_QUERIES},
    "olmo2": LLAMA,
    "olmo3": LLAMA | ALTERNATING | {"rope_scaling": YARN},
    "qwen2_5_vl_text": LLAMA | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}},
    "qwen3_vl_text": LLAMA | M_ROPE | {"head_dim": 16},
    "qwen3_vl_moe_text": LLAMA | EXPERTS | M_ROPE | {"head_dim": 16, "num_experts": 6, "moe_intermediate_size": 28},
    "smollm3": LLAMA | {"no_rope_layer_interval": 2},
}

VARIANTS = {
    "granite biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "ministral3 window": WINDOW | {"rope_parameters": None},
    "olmo2 biased": {"attention_bias": True, "num_key_value_heads": 1},
    "olmo3 by rule": {"layer_types": None, "num_hidden_layers": 4, "rope_theta": 500.0},
    "qwen2_5_vl_text window": WINDOW
    | {"use_sliding_window": True, "max_window_layers": 1, "rope_scaling": None}
    | {"rope_parameters": YARN | {"mrope_section": [2, 2, 2]}},
    "qwen3_vl_text stretched": {"rope_scaling": None, "rope_parameters": YARN | {"mrope_section": [4, 2, 2]}},
    "qwen3_vl_moe_text dense first": {"mlp_only_layers": [0], "rope_scaling": None, "norm_topk_prob": False},
    "smollm3 window": WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 1], "tie_word_embeddings": False},
}

WRAPPERS = {
    "llava": Wrapper("llama", TOWER),
    "mistral3": Wrapper("mistral", TOWER | {"tie_word_embeddings": False}),
    "mistral3 of ministral3": Wrapper("ministral3", TOWER),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", {"vision_config": QWEN_VISION}),
    "qwen2_vl": Wrapper("qwen2_5_vl_text", {"vision_config": QWEN_VISION | {"embed_dim": 16}}),
    "qwen3_vl": Wrapper("qwen3_vl_text", QWEN_TOWER | {"tie_word_embeddings": True}),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", QWEN_TOWER),
}


def _flatten(folder):
    """Qwen2-VL is published with the text model's fields at the top, and its rope under an older name."""
    text = json.loads((folder / "config.json").read_text())["text_config"] | FAMILIES["qwen2_5_vl_text"]
    edit_json(folder / "config.json", **text | {"model_type": "qwen2_vl", "text_config": ..., "rope_parameters": ...})


ADJUST = {"qwen2_vl": _flatten}
