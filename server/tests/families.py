"""A tiny config for each native family, and for each variant that takes another branch of its file.

`make test` runs all tests on those that are written here, and one on each family in `cases/`. `make test-families` runs
all on all.
"""

import copy
import importlib
import pkgutil
from typing import NamedTuple

import cases
import pytest
from cases import EXPERTS, LINEAR, LLAMA3, SMALL, WINDOW, YARN
from checkpoints import LLAMA, save_tiny
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA | WINDOW,
    "mixtral": LLAMA | EXPERTS | WINDOW | {"num_local_experts": 5},
    "qwen2": LLAMA | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": LLAMA | {"head_dim": 16, "attention_bias": True},
    "qwen3_moe": LLAMA | EXPERTS | {"num_experts": 6, "moe_intermediate_size": 36, "mlp_only_layers": [0]},
    "gemma2": LLAMA
    | WINDOW
    | {"head_dim": 16, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "lfm2": LLAMA | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "phi": LLAMA,
    "phi3": LLAMA | WINDOW,
    "bloom": SMALL,
    "gpt2": SMALL,
    "gpt_neox": SMALL | {"intermediate_size": 100, "num_attention_heads": 3},
    "falcon": SMALL,
    "opt": SMALL | {"ffn_dim": 100},
}

VARIANTS = {
    "llama linear": {"rope_parameters": LINEAR},
    "llama llama3": {"rope_parameters": LLAMA3 | {"rope_type": "llama3"}},
    "llama yarn": {"rope_parameters": YARN},
    "llama yarn tuned": {
        "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "beta_fast": 8, "truncate": False}
    },
    "mistral no window": {"sliding_window": None, "head_dim": 20},
    "mistral alternating": {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 12},
    "qwen2 window unused": {"use_sliding_window": False, "tie_word_embeddings": True},
    "qwen3 window": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "qwen3_moe renormalized": {"norm_topk_prob": True, "mlp_only_layers": [], "use_sliding_window": True, **WINDOW},
    "qwen3_moe every other": {"decoder_sparse_step": 2, "mlp_only_layers": []},
    "gemma2 uncapped": {"attn_logit_softcapping": None, "final_logit_softcapping": None, "tie_word_embeddings": False},
    "lfm2 biased": {"conv_bias": True, "conv_L_cache": 5, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.5},
    "lfm2 by indices": {"layer_types": None, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
    # transformers cannot make its own cache for this one.
    "lfm2 no attention": {"layer_types": ["conv"] * 3, "tie_word_embeddings": False, "use_cache": False},
    "phi head norms": {"qk_layernorm": True},
    "phi3 part rotated": {"partial_rotary_factor": 0.5, "tie_word_embeddings": True},
    "bloom untied": {"num_attention_heads": 4, "tie_word_embeddings": False},
    "gpt2 rescaled": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "gelu"},
    "gpt2 unscaled": {"scale_attn_weights": False},
    "gpt_neox sequential": {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0},
    "falcon 40B": {"new_decoder_architecture": True, "num_kv_heads": 3},
    "falcon 11B": {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon sequential": {"multi_query": False, "parallel_attn": False, "bias": True},
    "opt 350M": {"do_layer_norm_before": False, "word_embed_proj_dim": 40},
    "opt no bias": {"enable_bias": False, "_remove_final_layer_norm": True, "activation_function": "gelu"},
}
QUICK = {*FAMILIES, *VARIANTS}
WRAPPERS, ADJUST, UNREAD = {}, {}, {}

for _file in pkgutil.iter_modules(cases.__path__, "cases."):
    for _name in ("FAMILIES", "VARIANTS", "WRAPPERS", "ADJUST", "UNREAD"):
        globals()[_name].update(getattr(importlib.import_module(_file.name), _name, {}))


def marked(names, quick=QUICK):
    """As parameters of a test, of which `make test` runs only the `quick` ones."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.thorough) for name in names]


class Foreign(NamedTuple):
    """A model that goes to transformers, and how it is then served on two shards."""

    route: str
    fields: dict


FOREIGN = {
    "arcee": Foreign("split", LLAMA),
    "starcoder2": Foreign("split", LLAMA | WINDOW),
    "cohere2": Foreign(
        "split", LLAMA | WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
    ),
    "cohere": Foreign("split", LLAMA | {"use_qk_norm": True}),
    "olmo2": Foreign("split", LLAMA),
    "llama mish": Foreign("split", LLAMA | {"hidden_act": "mish"}),
    "olmoe": Foreign("paged", LLAMA | EXPERTS | {"num_experts": 4}),
    "gpt_bigcode": Foreign("paged", SMALL),
    "gptj": Foreign("split", SMALL | {"rotary_dim": 8}),
    "gpt_oss": Foreign("own cache", LLAMA | WINDOW | EXPERTS | {"num_local_experts": 4, "head_dim": 16}),
    "mpt": Foreign("own cache", SMALL),
    "mamba": Foreign("own cache", {"hidden_size": 72, "num_hidden_layers": 2}),
    "mamba2": Foreign("own cache", SMALL | {"num_heads": 9, "head_dim": 16, "n_groups": 1, "chunk_size": 16}),
    "recurrent_gemma": Foreign("own cache", LLAMA | {"num_hidden_layers": 3, "lru_width": 72}),
    "bloom post-norm": Foreign("own cache", SMALL | {"apply_residual_connection_post_layernorm": True}),
    "falcon alibi": Foreign("own cache", SMALL | {"alibi": True, "multi_query": False}),
}


def fields_of(case):
    """The config of a native case."""
    model_type = case.split()[0]
    if case in WRAPPERS:
        fields = {"text_config": fields_of(WRAPPERS[case].text)} | WRAPPERS[case].fields
    else:
        fields = FAMILIES[model_type] | VARIANTS.get(case, {})
    # transformers changes the parts of a config in place.
    return copy.deepcopy({"model_type": model_type} | fields)


def save_case(folder, case, **options):
    """A tiny checkpoint of a family, a variant, a wrapper or a foreign model."""
    model_type = case.split()[0]
    if case in FOREIGN and case not in FAMILIES:
        return save_tiny(folder, model_type, **copy.deepcopy(FOREIGN[case].fields) | options)
    fields = fields_of(case)
    if case not in WRAPPERS and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        # transformers has this text model only inside its wrapper.
        wrapper = next(name for name, wrapper in WRAPPERS.items() if wrapper.text == model_type)
        fields = fields_of(wrapper) | {"text_config": fields}
    save_tiny(folder, **fields | options)
    if case in ADJUST:
        ADJUST[case](folder)
    return folder
