"""Finds the text model in the config of a model that also takes images or sound."""

from dataclasses import replace
from typing import NamedTuple

from text_gen.checkpoint.config import Config


class Wrapper(NamedTuple):
    """A type that leaves text to its text model. A test holds these against transformers' config classes."""

    text_type: str
    # Whether it ties the output head, which is its own, unless its config says otherwise.
    tied: bool = False
    # Whether the text config may name another type.
    takes_any_type: bool = True
    # Whether the text config can tie the head too.
    inherits_tying: bool = False
    # Those of `_HEAD_KEYS` that it applies.
    head_keys: tuple[str, ...] = ()
    # Whether the text model's fields may stand beside its own, with no section.
    may_be_flat: bool = False


WRAPPERS = {
    "deepseek_vl": Wrapper("llama", tied=True),
    "deepseek_vl_hybrid": Wrapper("llama", tied=True),
    "fast_vlm": Wrapper("qwen2", inherits_tying=True),
    "gemma3": Wrapper("gemma3_text", tied=True, takes_any_type=False),
    "gemma3n": Wrapper("gemma3n_text", tied=True, takes_any_type=False, head_keys=("final_logit_softcapping",)),
    "gemma4": Wrapper("gemma4_text", tied=True, takes_any_type=False, head_keys=("final_logit_softcapping",)),
    "got_ocr2": Wrapper("qwen2", tied=True),
    "idefics2": Wrapper("mistral"),
    "idefics3": Wrapper("llama"),
    "internvl": Wrapper("qwen2", tied=True),
    "janus": Wrapper("llama", tied=True),
    "kimi_k25": Wrapper("deepseek_v3", tied=True),
    "lfm2_vl": Wrapper("lfm2", tied=True),
    "lighton_ocr": Wrapper("qwen3", tied=True),
    "llava": Wrapper("llama", inherits_tying=True),
    "llava_next": Wrapper("llama", head_keys=("logits_scaling",)),
    "llava_next_video": Wrapper("llama", inherits_tying=True),
    "llava_onevision": Wrapper("qwen2", inherits_tying=True),
    "llava_onevision1_5": Wrapper("qwen3"),
    "minicpm_ocr": Wrapper("qwen3_5_text", tied=True),
    "minicpmv4_6": Wrapper("qwen3_5_text"),
    "minicpmv4_7": Wrapper("qwen3_5_text"),
    "mistral3": Wrapper("mistral", tied=True),
    "ovis2": Wrapper("qwen2", tied=True),
    "ovis2_5": Wrapper("qwen3"),
    "qianfan_ocr": Wrapper("qwen3"),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", takes_any_type=False, inherits_tying=True, may_be_flat=True),
    "qwen2_vl": Wrapper("qwen2_vl_text", takes_any_type=False, inherits_tying=True, may_be_flat=True),
    "qwen3_5": Wrapper("qwen3_5_text", takes_any_type=False),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", takes_any_type=False),
    "qwen3_vl": Wrapper("qwen3_vl_text", takes_any_type=False),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", takes_any_type=False),
    "smolvlm": Wrapper("llama"),
    "video_llama_3": Wrapper("qwen2", inherits_tying=True),
    "video_llava": Wrapper("llama"),
    "vipllava": Wrapper("llama"),
}
# The later ones are those of models that come with their own code.
SECTIONS = ("text_config", "llm_config", "language_config")
# These act on the logits, which a wrapper computes itself.
_HEAD_KEYS = ("final_logit_softcapping", "logits_scaling")
# These describe the files, so either level may have them.
_FILE_KEYS = ("quantization_config", "quantization", "dtype", "torch_dtype")
_SIZES_OF_7B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32_000}
# transformers 4 saved a nested config without the values that are its class's defaults.
OMITTED_SIZES = {
    "llama": _SIZES_OF_7B | {"intermediate_size": 11_008},
    "mistral": _SIZES_OF_7B | {"intermediate_size": 14_336},
    "qwen2": _SIZES_OF_7B | {"intermediate_size": 22_016, "vocab_size": 151_936},
}


def text_section(config: Config) -> str | None:
    return next((name for name in SECTIONS if isinstance(config.fields.get(name), dict)), None)


def text_config(config: Config) -> Config:
    """The config of the text model as it would be on its own, or the same config if it is no plain wrapper."""
    section, model_type = text_section(config), config.text("model_type", "")
    wrapper = WRAPPERS.get(model_type)
    if section is None and not (wrapper and wrapper.may_be_flat):
        return config
    text = config.within(section) if section else config
    fields = text.fields | {name: config.fields[name] for name in _FILE_KEYS if config.has(name)}
    if wrapper:
        tied = config.with_aliases(tie_word_embeddings="tie_embedding").flag("tie_word_embeddings", wrapper.tied)
        tied |= wrapper.inherits_tying and text.flag("tie_word_embeddings", False)
        text_type = text.text("model_type", wrapper.text_type) if wrapper.takes_any_type else wrapper.text_type
        fields |= {"model_type": text_type, "tie_word_embeddings": tied, "tie_embedding": tied}
        fields |= {name: None for name in _HEAD_KEYS if name in fields and name not in wrapper.head_keys}
    elif not text.has("model_type") or _is_known_to_transformers(model_type):
        # It may change how text is computed, as PaliGemma does, so its own class has to run it.
        return config
    return replace(text, fields=OMITTED_SIZES.get(str(fields["model_type"]), {}) | fields)


def _is_known_to_transformers(model_type: str) -> bool:
    from transformers import CONFIG_MAPPING

    return model_type in CONFIG_MAPPING
