"""Rebuilds the `tokenizer.json` that a GGUF was converted from, and the files that go with it."""

import json
from typing import Any

from text_gen.checkpoint import files
from text_gen.checkpoint.gguf.metadata import Metadata
from text_gen.checkpoint.gguf.pre_tokenizers import RULES, byte_level
from text_gen.checkpoint.gguf.vocabulary import UNUSED, USER_DEFINED, Vocabulary
from text_gen.errors import Failure

Json = dict[str, Any]

_SPACE = "\u2581"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATES = {"": "chat_template.jinja", ".tool_use": "additional_chat_templates/tool_use.jinja"}
# No published token is as long, and the work of finding a token's merges grows with the square of its length.
_LONGEST_MERGED = 256


def tokenizer_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """By name. Refuses a tokenizer whose rules are not known, rather than split text as the model never saw it."""
    for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        if vocabulary.flag(key, False):
            raise _refusal(vocabulary, f"`tokenizer.ggml.{key}` is true, which text-gen does not rebuild")
    if vocabulary.kind not in ("gpt2", "llama", "gemma4") or not vocabulary.tokens:
        why = f"it is of the kind {vocabulary.kind[:40]!r}, and text-gen reads gpt2, llama and gemma4"
        raise _refusal(vocabulary, why if vocabulary.tokens else "the file has no tokens")
    is_byte_level = vocabulary.kind == "gpt2" and vocabulary.text("pre", "") != "gemma4"
    tokenizer = _byte_level(vocabulary) if is_byte_level else _sentencepiece(vocabulary)
    roles = {name: id_ for name, role in _ROLES.items() if (id_ := vocabulary.id_of(role)) is not None}
    settings = {name: vocabulary.tokens[id_] for name, id_ in roles.items()}
    contents = {
        files.TOKENIZER: json.dumps({"version": "1.0", **tokenizer}, ensure_ascii=False),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "TokenizersBackend", **settings}),
    }
    templates = Metadata(vocabulary.header, "tokenizer.chat_template")
    contents |= {name: templates.text(key) for key, name in _TEMPLATES.items() if templates.has(key)}
    return {name: text.encode() for name, text in contents.items()}


def _byte_level(vocabulary: Vocabulary) -> Json:
    if (name := vocabulary.text("pre", "default")) == "default":
        raise _refusal(vocabulary, "the file names no pre-tokenizer, as those from before May 2024 do not")
    if (rules := RULES.get(name)) is None:
        raise _refusal(vocabulary, f"its pre-tokenizer is {name[:40]!r}, whose rules text-gen does not know")
    ids = _ids(vocabulary, vocabulary.tokens)
    # Early files of Kimi have none, since tiktoken goes by the ids.
    lacks_merges = name == "kimi-k2" and not vocabulary.get("merges")
    merges = _merges({token: -id_ for token, id_ in ids.items()}) if lacks_merges else vocabulary.strings("merges")
    return {
        "added_tokens": _added_tokens(vocabulary, vocabulary.tokens),
        "normalizer": {"type": "NFC"} if vocabulary.flag("normalizer.nfc", rules.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules.steps},
        "post_processor": _affixes(vocabulary, adds_bos=rules.adds_bos),
        "decoder": byte_level(),
        "model": {"type": "BPE", "ignore_merges": rules.ignore_merges, "vocab": ids, "merges": merges},
    }


def _sentencepiece(vocabulary: Vocabulary) -> Json:
    architecture, tokens = Metadata(vocabulary.header, "general.").text("architecture", ""), list(vocabulary.tokens)
    is_gemma = vocabulary.kind != "llama" or architecture.startswith("gemma")
    # The converter writes Gemma's runs of spaces as real ones.
    for id_ in vocabulary.of_type(USER_DEFINED):
        tokens[id_] = tokens[id_] if tokens[id_].strip(" ") else _SPACE * len(tokens[id_])
    ids, unknown = _ids(vocabulary, tokens), vocabulary.id_of("unknown")
    has_merges = vocabulary.kind != "llama"
    merges = vocabulary.strings("merges") if has_merges else _merges(_scores(vocabulary, ids, by_id=is_gemma))
    model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "vocab": ids, "merges": merges}

    normalizers: list[Json] = [{"type": "NFC"}] * vocabulary.flag("normalizer.nfc", False)
    replace, metaspace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}, None
    # Few files say where a space goes in front. With Mistral's control tokens, it is only at the very start.
    scheme = vocabulary.text("metaspace.prepend_scheme", "first" if "[INST]" in ids else "")
    if not vocabulary.flag("add_space_prefix", not is_gemma) or scheme == "never":
        normalizers.append(replace)
        scheme = "never"
    elif scheme in ("first", "always"):
        metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    else:
        normalizers += [{"type": "Prepend", "prepend": _SPACE}, replace]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * (scheme != "never")

    added = _added_tokens(vocabulary, tokens)
    if architecture == "phi3":
        for token in added:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": metaspace,
        "post_processor": _affixes(vocabulary, adds_bos=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model | {"unk_token": None if unknown is None else tokens[unknown]},
    }


def _ids(vocabulary: Vocabulary, tokens: list[str]) -> dict[str, int]:
    """Without the fillers that the converter makes up for an embedding with spare rows."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    for id_ in vocabulary.of_type(UNUSED):
        ids.pop(f"[PAD{id_}]", None)
    return ids


def _scores(vocabulary: Vocabulary, ids: dict[str, int], *, by_id: bool) -> dict[str, float]:
    scores = vocabulary.array("scores", len(vocabulary.tokens)).tolist() if vocabulary.has("scores") else [0]
    if by_id:
        return {token: -id_ for token, id_ in ids.items()}
    if len(set(scores)) > 1:
        return {token: scores[id_] for token, id_ in ids.items()}
    # A file that was made from a `tokenizer.json` has one score for all. Llama merges runs of spaces last.
    return {token: -id_ if token.strip(_SPACE) else -1e9 for token, id_ in ids.items()}


def _merges(scores: dict[str, float]) -> list[str]:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(scores, key=scores.__getitem__, reverse=True)
        if len(token) <= _LONGEST_MERGED and " " not in token
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in scores and token[cut:] in scores
    ]
    if len(set(scores.values())) == len(scores):
        return merges
    # Among equal scores the longest left part goes first, so that a run of spaces grows from its start.
    return sorted(merges, key=lambda merge: (scores[merge.replace(" ", "")], merge.index(" ")), reverse=True)


def _added_tokens(vocabulary: Vocabulary, tokens: list[str]) -> list[Json]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = vocabulary.added().items()
    return [{"id": id_, "content": tokens[id_], **flags, "special": special} for id_, special in added]


def _affixes(vocabulary: Vocabulary, *, adds_bos: bool) -> Json | None:
    wanted = {"bos": vocabulary.flag("add_bos_token", adds_bos), "eos": vocabulary.flag("add_eos_token", False)}
    ids = {role: id_ for role in wanted if wanted[role] and (id_ := vocabulary.id_of(role)) is not None}
    if not ids:
        return None
    texts = {role: vocabulary.tokens[id_] for role, id_ in ids.items()}

    def around(sequence: str) -> list[Json]:
        affixes = {role: [{"SpecialToken": {"id": text, "type_id": 0}}] for role, text in texts.items()}
        return [*affixes.get("bos", []), {"Sequence": {"id": sequence, "type_id": 0}}, *affixes.get("eos", [])]

    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": {text: {"id": text, "ids": [ids[role]], "tokens": [text]} for role, text in texts.items()},
    }


def _refusal(vocabulary: Vocabulary, why: str) -> Failure:
    remedy = "Pass --tokenizer-id with the model that the file was converted from"
    return Failure(f"Cannot use the tokenizer in {vocabulary.header.path}", why, remedy)
