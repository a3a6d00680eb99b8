"""Gemma 3 and Gemma 4."""

import json

import torch
from checkpoints import LLAMA, VOCABULARY, edit_json
from safetensors.torch import load_file, save_file

from cases import TOWER, VISION, WINDOW, Wrapper

GEMMA = LLAMA | WINDOW | {"head_dim": 16}
# As in the models for phones: per-layer inputs, and the last two layers on the keys and values of the first two.
SHARING = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 4.0,
}
LARGE = {
    "num_hidden_layers": 2,
    "layer_types": None,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
}

FAMILIES = {
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 9},
    "gemma4_text": GEMMA | SHARING,
}

VARIANTS = {
    "gemma3_text capped": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "attention_bias": True},
    "gemma3_text stretched": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    "gemma4_text large": LARGE | {"attention_bias": True, "tie_word_embeddings": False},
    "gemma4_text moe": LARGE
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 28},
}

GEMMA4_TOWER = {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}}
WRAPPERS = {
    "gemma3": Wrapper("gemma3_text capped", TOWER | {"mm_tokens_per_image": 4}),
    "gemma4": Wrapper("gemma4_text", GEMMA4_TOWER),
}


def _scale_keys(folder):
    """Gemma 4 leaves the scale of the scores to the norms' weights. With those near 1, attention magnifies rounding."""
    tensors = load_file(path := folder / "model.safetensors")
    scaled = {name: weight / len(weight) ** 0.5 for name, weight in tensors.items() if name.endswith(".k_norm.weight")}
    save_file(tensors | scaled, path, {"format": "pt"})


def _as_published(folder):
    """With the sizes of the full layers in fields of their own, and unused keys in the layers that share."""
    _scale_keys(folder)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    edit_json(folder / "config.json", text_config=text | {"global_head_dim": 32})
    unused = {"model.language_model.layers.2.self_attn.k_proj.weight": torch.ones(48, 72)}
    save_file(load_file(path := folder / "model.safetensors") | unused, path, {"format": "pt"})


ADJUST = {case: _scale_keys for case in (*FAMILIES, *VARIANTS) if "gemma4" in case} | {"gemma4": _as_published}
