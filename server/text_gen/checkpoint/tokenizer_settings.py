"""What the files beside a `tokenizer.json` change about it, so that it gives the ids that AutoTokenizer gives.

Its own rules for splitting text are kept, although some classes of transformers replace them with fixed ones.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from text_gen.checkpoint import added_tokens, files
from text_gen.checkpoint.added_tokens import Token
from text_gen.checkpoint.tokenizer_class import DEFAULT_TOKENS, GENERIC, tokenizer_class
from text_gen.errors import Failure

SETTINGS = "tokenizer_config.json"
_SOURCES = (SETTINGS, "special_tokens_map.json", "added_tokens.json")
# SentencePiece's sign for a space.
_SPACE = "▁"
_REMEDY = "Save the tokenizer again with transformers, or pass --tokenizer-id"


def with_settings(folder: Path, contents: Mapping[str, bytes], config: Mapping[str, Any]) -> dict[str, bytes]:
    """Those of the tokenizer's files, by name, that must change. `config` is the model's."""
    settings, token_map, listed = (json.loads(contents.get(name, b"{}")) for name in _SOURCES)
    tokenizer, changed = json.loads(contents[files.TOKENIZER]), {}
    rules = _rules(tokenizer)
    class_name = tokenizer_class(settings, config, is_byte_level='"ByteLevel"' in rules)
    lists_flags = "added_tokens_decoder" in settings
    stated = settings.keys() | (() if lists_flags else token_map.keys())
    implied = {name: text for name, text in DEFAULT_TOKENS.get(class_name, {}).items() if name not in stated}
    try:
        stored = tokenizer.get("added_tokens") or []
        present = {token["content"] for token in stored}
        # A `tokenizer.json` that stands alone gets no new tokens from a class that was only guessed.
        if not settings and not token_map and not listed:
            implied = {name: text for name, text in implied.items() if text in present}
        # Written out, since the chat template and the stop tokens need them too.
        if implied:
            settings |= implied
            changed[SETTINGS] = json.dumps(settings).encode()
        declared = added_tokens.declared(settings, token_map, listed)
        tokens = added_tokens.changes(stored, declared, class_name, lists_flags=lists_flags)
        _apply_rules(tokenizer, settings, class_name)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"its files are not laid out as transformers saves them ({type(error).__name__}: {error})"
        raise Failure(f"Cannot read the tokenizer in {folder}", why, _REMEDY) from None
    if tokens:
        ids = {token.content: id_ for id_, token in declared.numbered.items() if token.content not in present}
        changed[files.TOKENIZER] = _with_tokens(folder, tokenizer, tokens, ids)
    elif _rules(tokenizer) != rules:
        changed[files.TOKENIZER] = json.dumps(tokenizer).encode()
    return changed


def _rules(tokenizer: Mapping[str, Any]) -> str:
    return json.dumps([tokenizer.get(stage) for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder")])


def _apply_rules(tokenizer: dict[str, Any], settings: Mapping[str, Any], class_name: str) -> None:
    """`add_bos_token` and `add_eos_token` are not among them: transformers goes by the stored post-processor."""
    prefix_space, legacy = settings.get("add_prefix_space"), settings.get("legacy")
    if class_name == "LlamaTokenizer" and (prefix_space is not None or "legacy" in settings):
        _respace_sentencepiece(tokenizer, prefix_space, "always" if legacy else "first")
    elif class_name == "CodeLlamaTokenizer" and (prefix_space is not None or "legacy" in settings):
        _respace_sentencepiece(tokenizer, prefix_space, "first")
    elif class_name != GENERIC and prefix_space is not None:
        for step in _steps(tokenizer.get("pre_tokenizer")):
            if step["type"] == "ByteLevel":
                step["add_prefix_space"] = bool(prefix_space)
    # This class adds no token around a text, whatever is stored.
    adds_tokens = any(step["type"] != "ByteLevel" for step in _steps(tokenizer.get("post_processor")))
    if class_name == "GPTNeoXTokenizer" and adds_tokens:
        tokenizer["post_processor"] = None


def _respace_sentencepiece(tokenizer: dict[str, Any], prefix_space: object, scheme: str) -> None:
    """Sets where a space is put in front: of the "first" part of a text, or "always" of each between added tokens.

    Older files do it with normalizers, which know only the second way. Newer ones have a Metaspace pre-tokenizer.
    """
    normalizers, splitters = list(_steps(tokenizer.get("normalizer"))), list(_steps(tokenizer.get("pre_tokenizer")))
    prepend = {"type": "Prepend", "prepend": _SPACE}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    metaspace = next((step for step in splitters if step["type"] == "Metaspace"), None)
    if metaspace:
        had_space = metaspace.get("prepend_scheme") != "never" and metaspace.get("add_prefix_space", True)
        metaspace.pop("add_prefix_space", None)
    elif replace in normalizers and not splitters:
        had_space = prepend in normalizers
        kept = [step for step in normalizers if step not in (prepend, replace)]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": kept} if kept else None
        tokenizer["pre_tokenizer"] = metaspace = {"type": "Metaspace", "replacement": _SPACE, "split": False}
    else:
        return
    has_space = had_space if prefix_space is None else bool(prefix_space)
    metaspace["prepend_scheme"] = scheme if has_space else "never"
    if has_space != had_space and (decoders := (tokenizer.get("decoder") or {}).get("decoders")):
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        decoders[:] = [step for step in decoders if step != strip] + [strip] * has_space


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of one stage of the pipeline, with each Sequence opened."""
    if stage and stage["type"] == "Sequence":
        for step in next(value for value in stage.values() if isinstance(value, list)):
            yield from _steps(step)
    elif stage:
        yield stage


def _with_tokens(folder: Path, fields: dict[str, Any], tokens: list[Token], ids: Mapping[str, int]) -> bytes:
    from tokenizers import AddedToken, Tokenizer

    try:
        tokenizer = Tokenizer.from_str(json.dumps(fields))
    except Exception as error:
        raise Failure(f"{folder / files.TOKENIZER} is not a tokenizer", str(error), _REMEDY) from None
    tokenizer.add_tokens([AddedToken(**asdict(token)) for token in tokens])
    for text, id_ in ids.items():
        if (given := tokenizer.token_to_id(text)) != id_:
            why = f"they list {text!r} as id {id_}, but in {files.TOKENIZER} it would be {given}"
            raise Failure(f"The tokenizer's files in {folder} disagree", why, _REMEDY)
    return str(tokenizer.to_str()).encode()
