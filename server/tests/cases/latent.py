"""The families with latent attention."""

import json

from checkpoints import LLAMA, edit_json
from safetensors.torch import load_file, save_file

from cases import YARN, Wrapper

# No two of a head's sizes are alike, and the heads do not split evenly in two.
LATENT = LLAMA | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 40,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "moe_intermediate_size": 36,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}

FAMILIES = {
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    "glm4_moe_lite": LATENT,
}

VARIANTS = {
    "deepseek_v3 yarn": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}, "rms_norm_eps": 0.01},
    "deepseek_v3 plain queries": {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "glm4_moe_lite by layer": {"mlp_layer_types": ["sparse", "dense"], "attention_bias": True},
}

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_KIMI = {"vision_config": _TOWER, "projection_hidden_size": 16, "tie_word_embeddings": False}
WRAPPERS = {"kimi_k25": Wrapper("deepseek_v3 yarn", _KIMI), "kimi_k25 as saved": Wrapper("deepseek_v3", _KIMI)}


def _as_kimi_is_published(folder):
    config, weights = folder / "config.json", folder / "model.safetensors"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | {"model_type": "kimi_k2"})
    tensors = {
        name.replace(".model.blocks.", ".model.layers."): one.clone() for name, one in load_file(weights).items()
    }
    save_file(tensors, weights, {"format": "pt"})


ADJUST = {"kimi_k25": _as_kimi_is_published}

_DRAFTS = {"only for multi-token prediction": "num_mtp_layers|num_nextn_predict_layers"}
UNREAD = {"deepseek_v3": _DRAFTS}
