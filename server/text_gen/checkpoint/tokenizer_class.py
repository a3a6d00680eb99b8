"""Which class AutoTokenizer would pick, since that decides which settings count and which tokens are implied.

Importing transformers takes seconds, so its choice for the native families is stated here, and a test compares the two.
"""

from collections.abc import Mapping
from typing import Any

# It takes `tokenizer.json` as it is, and of the settings only the tokens.
GENERIC = "TokenizersBackend"
# None where transformers leaves the choice to the model's files.
REGISTERED: dict[str, str | None] = {
    "bloom": None,
    "deepseek_v3": None,
    "deepseek_vl": None,
    "deepseek_vl_hybrid": None,
    "falcon": None,
    "fast_vlm": None,
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gemma3n": "GemmaTokenizer",
    "gemma4": None,
    "gemma4_text": None,
    "glm4_moe": GENERIC,
    "glm4_moe_lite": GENERIC,
    "got_ocr2": GENERIC,
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "gpt_oss": None,
    "granite": GENERIC,
    "granitemoe": GENERIC,
    "granitemoehybrid": GENERIC,
    "granitemoeshared": GENERIC,
    "idefics2": "LlamaTokenizer",
    "idefics3": None,
    "internvl": "Qwen2Tokenizer",
    "janus": None,
    "kimi_k2": None,
    "kimi_k25": GENERIC,
    "lfm2": None,
    "lfm2_vl": None,
    "lighton_ocr": "Qwen2Tokenizer",
    "llama": None,
    "llava": GENERIC,
    "llava_next": GENERIC,
    "llava_next_video": None,
    "llava_onevision": None,
    "llava_onevision1_5": "Qwen2Tokenizer",
    "minicpm_ocr": GENERIC,
    "minicpmv4_6": GENERIC,
    "minicpmv4_7": GENERIC,
    "minimax_m2": GENERIC,
    "ministral": GENERIC,
    "ministral3": GENERIC,
    "mistral": GENERIC,
    "mistral3": GENERIC,
    "mixtral": GENERIC,
    "nemotron_h": None,
    "olmo2": GENERIC,
    "olmo3": GENERIC,
    "opt": "GPT2Tokenizer",
    "ovis2": "Qwen2Tokenizer",
    "ovis2_5": None,
    "phi": "GPT2Tokenizer",
    "phi3": GENERIC,
    "qianfan_ocr": "Qwen2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen2_5_vl": "Qwen2Tokenizer",
    "qwen2_5_vl_text": None,
    "qwen2_vl": "Qwen2Tokenizer",
    "qwen2_vl_text": None,
    "qwen3": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3_5_moe": "Qwen3_5Tokenizer",
    "qwen3_5_moe_text": "Qwen3_5Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_next": "Qwen2Tokenizer",
    "qwen3_vl": "Qwen2Tokenizer",
    "qwen3_vl_moe": "Qwen2Tokenizer",
    "qwen3_vl_moe_text": None,
    "qwen3_vl_text": None,
    "smollm3": None,
    "smolvlm": GENERIC,
    "video_llama_3": None,
    "video_llava": None,
    "vipllava": GENERIC,
}
# The families above for which transformers disregards the class that the files name.
OVERRULED = (
    "llava",
    "llava_next",
    "minimax_m2",
    "phi3",
    "qwen2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "smolvlm",
    "vipllava",
)

_END = "<|endoftext|>"
_GPT2 = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_QWEN = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
# The special tokens that a class has unless a file says otherwise.
DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    "CodeGenTokenizer": _GPT2,
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": _GPT2,
    "GPTNeoXTokenizer": _GPT2 | {"pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
}
# Other names of the generic class, and those for which transformers falls back to it.
_ALIASES = ("PreTrainedTokenizer", "PythonBackend", "MistralCommonBackend", "BloomTokenizer")


def tokenizer_class(settings: Mapping[str, Any], config: Mapping[str, Any], *, is_byte_level: bool) -> str:
    """`settings` is `tokenizer_config.json`, and `config` is `config.json`."""
    registered, is_overruled = _registered(str(config.get("model_type") or ""))
    named = _plain(settings.get("tokenizer_class") or config.get("tokenizer_class"))
    if registered == GENERIC or (registered and is_overruled):
        return registered
    if named == "LlamaTokenizer" and is_byte_level:
        return GENERIC
    return named or registered or GENERIC


def _registered(model_type: str) -> tuple[str | None, bool]:
    if not model_type or model_type in REGISTERED:
        return REGISTERED.get(model_type), model_type in OVERRULED
    from transformers.models.auto import tokenization_auto as auto

    name = _plain(auto.TOKENIZER_MAPPING_NAMES.get(model_type))
    return name, model_type in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS


def _plain(name: object) -> str | None:
    if not isinstance(name, str):
        return None
    name = name.removesuffix("Fast")
    return GENERIC if name in _ALIASES else name
