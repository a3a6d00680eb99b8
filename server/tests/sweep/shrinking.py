"""Makes the sizes in a config tiny, and keeps all that chooses between ways of computing.

Keys go by their names. Most widths become the same, so that those which must agree still do. Windows and the like are
longer than the prompts that a shard probes a model with, as in real models, and shorter than the sweep's prompt.
"""

import math
import re

VOCABULARY = 256
# Special tokens from here on are numbered anew.
FIRST_SPECIAL = 200
WIDTH, HEADS, HEAD_DIM = 64, 4, 16

_DEPTH = r"num_hidden_layers|n_layers?|num_layers|layers|depth|num_blocks"
_QUERY_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads")
# The first pattern that matches gives the largest value, or None to leave the key alone.
_LIMITS = {
    r".*(patch|image|img|crop|kernel|merge|pool)_size|.*(max|position).*_embeddings|.*theta|block_multiple_of": None,
    r"(?!additional).*vocab(_size)?(_base|_per_layer_input)?|codebook_size|num_embeddings": VOCABULARY,
    r".*sliding_window(_size)?|.*window_(size|len)|local_attention": 20,
    r"attention_chunk_size|floor_scale|log_scaling_n_floor|rel_extent|index_topk|indexer_budget": 24,
    r".*(index|sparse)_block_size|index_(compression|kpool|num_local_tokens|num_sink_tokens)|.*_topk_blocks": 4,
    r"(mamba_)?chunk_size|.*(d_state|state_size|dt_rank|time_step_rank)|heavily_compressed_attention": 16,
    # With few of these, many positions have the same score, and which of them are chosen is arbitrary.
    r"index(er)?_(n|num)_heads": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 2 * WIDTH // HEAD_DIM,
    r"mamba_d_ssm": 2 * WIDTH,
    r"qk_head_dim|global_head_dim": 2 * HEAD_DIM,
    r".*(head_?dim|head_size|d_head|dim_head)|d_kv|kv_channels|sparse_index_dim": HEAD_DIM,
    r"rotary_dim": HEAD_DIM // 2,
    r".*heads?|.*_attention_num_groups": HEADS,
    r"(num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|n_groups?|o_groups|num_expert_group)": 2,
    r"topk_group|first_k_dense_replace": 1,
    r".*experts|zero_expert_num|split_ngram_parts": 8,
    rf".*_({_DEPTH})|(?!max_window|num_kv_shared).*_layers|num_layers_per_stack": 2,
    r".*(intermediate_size\w*|ffn_dim|ffn_hidden_size|feed_forward_size|mlp_dim)|d_ff|dff|dim_ff|d_inner": 96,
    r".*(size|dim|dimension|width|rank|channels?|hidden_size_\w+)|d_model|n_embd": WIDTH,
}
_KV_HEADS = r".*(key_value_heads|kv_heads|kv_n_heads|query_groups|num_key_heads)"
_TOKEN = r".*(_ids?|token_index)"
# These list the numbers of some layers.
_NUMBERED = r".*_(layers|layer_ids|idxs|indexes|indices)"
_LEFT_OUT = ("quantization_config", "auto_map", "_attn_implementation", "id2label", "label2id")

# These types have sections of their own where the config names none.
_MROPE = r"(cosmos3|hunyuan_vl|ernie4_5_vl|glm4v|glm_ocr|hy_v4_vl|paddleocr|qwen2_(5_)?(vl|omni)|qwen3_omni).*text"
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_DIM, "indexer_budget": 24}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2}
_DORY = ["sliding_attention", "mlp", "full_attention", "mlp"] * 2
_ZAMBA = {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_DIM}
# What the rules above get wrong, and what a type's defaults lack, by the type of a config or of a part of one.
_CORRECTIONS = {
    "apertus1p5": {"image_token_offset": VOCABULARY, "audio_token_offset": 2 * VOCABULARY},
    "apertus1p5_text": {"vocab_size": 3 * VOCABULARY, "output_vocab_size": VOCABULARY},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 255, "IMGIMGBZ": 254}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"clip_qkv": 8.0, "kv_n_heads": 2, "rope_theta": 10_000.0}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": {"qk_rope_head_dim": HEAD_DIM // 4},
    "diffusion_gemma_text": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96},
    "dory": {"num_hidden_layers": 8, "n_recurrent_layers": 4, "layer_types": _DORY},
    "dots1": _EXPERTS | {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {str(index): {"head_dim": 2 * HEAD_DIM} for index in (2, 3)}},
    "emu3": {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254, "<|visual token 000000|>": 253}},
    "falcon_h1": {"mamba_d_head": HEAD_DIM},
    "falcon_mamba": {"intermediate_size": 2 * WIDTH},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "4/8",
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_hidden_layers": 16},
    "hunyuan_v1_dense": {"head_dim": HEAD_DIM},
    "hunyuan_v1_moe": {"head_dim": HEAD_DIM},
    "hunyuan_vl_text": {"head_dim": HEAD_DIM},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba": {"intermediate_size": 2 * WIDTH},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": WIDTH},
    "mimo_v2_flash": {"v_head_dim": 8},
    "ministral": {"head_dim": HEAD_DIM},
    "mistral4": {"head_dim": 2 * HEAD_DIM},
    **{name: {"vision_feature_layer": [1, 0]} for name in ("molmo2_adapter", "molmo3_adapter")},
    "nemotron": {"num_key_value_heads": 2},
    **{name: {"vision_start_token_id": 255} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [16, 48], "attn_layers": ["local"] * 2, "num_hidden_layers": 2},
    "sam_vision_model": {"global_attn_indexes": [1]},
    "step3p5": {"sliding_window": 20},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": _ZAMBA,
}


def shrink(config, tokens=None, *, is_tower=False):
    """`tokens` has the new id of each special token, which all parts of a config share."""
    tokens = {} if tokens is None else tokens
    depth = next((value for key, value in config.items() if re.fullmatch(_DEPTH, key) and type(value) is int), 0)
    kept = min(depth, 2) if is_tower else _layers_to_keep(config, depth)
    heads = next((config[key] for key in _QUERY_HEADS if config.get(key)), None)

    def change(key, value):
        if isinstance(value, dict):
            if key == "per_layer_config":
                return {index: shrink(own) for index, own in value.items() if int(index) < kept}
            return shrink(value, tokens, is_tower=is_tower or bool(re.search("vis|aud|vq|image|backbone", key)))
        if isinstance(value, list):
            if re.fullmatch(_NUMBERED, key) and len(value) != depth and all(type(index) is int for index in value):
                return [index for index in value if index < kept] if depth else value
            value = value[:kept] if len(value) == depth else value
            if re.fullmatch(_NUMBERED, key):
                return value
            return [change(key.removesuffix("_per_layer"), item) for item in value]
        if key == "hybrid_override_pattern":
            return value and value[:kept]
        if key == "partial_rotary_factor" and value:
            return max(round(value * 4), 1) / 4
        if type(value) is not int:
            # Some files spell infinity as the largest float64, which transformers cannot compare with a float32.
            return math.inf if isinstance(value, float) and value > 1e38 else value
        if re.fullmatch(_DEPTH, key):
            return kept
        if re.fullmatch(_TOKEN, key):
            return tokens.setdefault(value, FIRST_SPECIAL + len(tokens)) if value >= FIRST_SPECIAL else value
        if re.fullmatch(_KV_HEADS, key):
            return min(value, HEADS if value == heads else 2)
        limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)
        return value if limit is None else min(value, limit)

    small = {key: change(key, value) for key, value in config.items() if key not in _LEFT_OUT}
    model_type = config.get("model_type", "")
    for rope in (small.get("rope_parameters"), small.get("rope_scaling")):
        if isinstance(rope, dict) and ("mrope_section" in rope or re.fullmatch(_MROPE, model_type)):
            pairs = int(HEAD_DIM * (rope.get("partial_rotary_factor") or small.get("partial_rotary_factor") or 1)) // 2
            third = (pairs + 1) // 3
            rope["mrope_section"] = [third, third, pairs - 2 * third]
    return small | _CORRECTIONS.get(model_type, {})


def _layers_to_keep(config, depth):
    """The first few, and as many more as it takes to have one of each kind."""
    lists = [value for value in config.values() if isinstance(value, list | str) and len(value) == depth]
    kinds = [[str(item) for item in value] for value in lists if isinstance(value, list) or set(value) <= set("ME*-")]
    firsts = (kind.index(item) for kind in kinds if len(set(kind)) <= 4 for item in set(kind))
    return min(depth, max([4, *(first + 1 for first in firsts if first < 8)]))
