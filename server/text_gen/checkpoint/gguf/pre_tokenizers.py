"""How byte-level BPE splits text into words. A GGUF has only a name for that, in `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple

from text_gen.checkpoint import kimi_tokenizer

Step = dict[str, Any]


class Rules(NamedTuple):
    # As in a `tokenizer.json`.
    steps: tuple[Step, ...]
    # A word that is a token is taken whole, whatever the merges would make of it.
    ignore_merges: bool = False
    # These two hold unless the file says otherwise.
    adds_bos: bool = False
    nfc: bool = False


def byte_level(*, use_regex: bool = False) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _by(*patterns: str) -> tuple[Step, ...]:
    return (*map(_split, patterns), byte_level())


def _digits(*, each: bool) -> Step:
    return {"type": "Digits", "individual_digits": each}


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str) -> tuple[Step, ...]:
    return _by(rf"{_ENDINGS}|{_BEFORE}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}")


def _words_by_case(digits: str, ending: str = "") -> tuple[Step, ...]:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return _by(rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}")


_GPT2 = (byte_level(use_regex=True),)
_GPT4O = _words_by_case(_THREE_DIGITS, f"{_ENDINGS}?")
_QWEN3_5 = rf"{_ENDINGS}|{_BEFORE}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _ONE_DIGIT)
_PUNCTUATION = {"type": "Punctuation", "behavior": "Contiguous"}

_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": Rules(_GPT2),
    "mpt olmo": Rules(_GPT2, nfc=True),
    "starcoder refact smollm codeshell minerva-7b mellum2": Rules((_digits(each=True), *_GPT2)),
    "command-r": Rules((_digits(each=True), *_GPT2), nfc=True),
    "falcon": Rules((_PUNCTUATION, *_GPT2, _digits(each=False), _split("[0-9][0-9][0-9]"))),
    "bloom poro-chat gpt3-finnish": Rules(_by(" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+")),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": Rules(_words(_THREE_DIGITS), True, True),
    "glm4 glm5 smaug-bpe": Rules(_words(_THREE_DIGITS), True),
    "dbrx chatglm-bpe": Rules(_words(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen megrez": Rules(_words(_ONE_DIGIT), nfc=True),
    "stablelm2 kormo solar-open": Rules(_words(_ONE_DIGIT)),
    "qwen35": Rules(_by(_QWEN3_5), nfc=True),
    "tekken pixtral": Rules(_words_by_case(_ONE_DIGIT), True, True),
    "gpt-4o llama4 kanana2": Rules(_GPT4O, True),
    "minimax-m2": Rules(_GPT4O, nfc=True),
    "kimi-k2": Rules(_by(kimi_tokenizer.SPLIT), True),
    "deepseek-v3 joyai-llm": Rules(_by(*_DEEPSEEK_V3)),
    "deepseek-coder": Rules(_by(*_DEEPSEEK_CODER)),
}
RULES = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
