"""The tokens that the files beside a `tokenizer.json` add to it. Fine-tunes often list their new tokens only there."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

# In the order in which transformers gives them ids.
_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class Token:
    content: str
    special: bool
    normalized: bool
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    @staticmethod
    def read(saved: Any, *, special: bool | None = None) -> "Token":
        """From a text, or an object with `content` and flags."""
        saved = {"content": saved} if isinstance(saved, str) else saved
        if not isinstance(saved["content"], str):
            raise TypeError(f"a token's content is {saved['content']!r}")
        special = bool(saved.get("special")) if special is None else special
        flags = {field.name: bool(saved[field.name]) for field in fields(Token)[2:] if field.name in saved}
        return Token(saved["content"], special, **{"normalized": not special} | flags)


@dataclass(frozen=True)
class Declared:
    # By the id that the files give them.
    numbered: dict[int, Token]
    # `eos_token` and its like.
    named: list[Token]
    extra: list[Token]


def declared(settings: Mapping[str, Any], token_map: Mapping[str, Any], listed: Mapping[str, Any]) -> Declared:
    """From `tokenizer_config.json`, `special_tokens_map.json` and `added_tokens.json`, ranked as in transformers."""
    if "added_tokens_decoder" in settings:
        token_map, listed = {}, {}
    merged = {**settings, **token_map}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    lists = [found for found in (extra, token_map.get("extra_special_tokens")) if isinstance(found, list)]
    has_list = bool(lists) or isinstance(settings.get("extra_special_tokens"), list)
    extras = [item for found in lists for item in found] if has_list else merged.get("additional_special_tokens") or []

    named = [Token.read(token, special=True) for token in _named(merged, (settings, token_map)) if token]
    unnamed = [Token.read(token, special=True) for token in extras]
    numbered = {int(id_): Token.read(token) for id_, token in (settings.get("added_tokens_decoder") or {}).items()}
    special = {token.content for token in named + (unnamed if has_list else [])}
    numbered |= {int(id_): Token.read(text, special=text in special) for text, id_ in listed.items()}
    return Declared(numbered, named, unnamed)


def _named(merged: Mapping[str, Any], sources: tuple[Mapping[str, Any], ...]) -> Iterator[Any]:
    yield from (merged.get(name) for name in _NAMES)
    own = [value for name, value in merged.items() if name.endswith("_token") and name not in _NAMES]
    yield from (value for value in own if isinstance(value, dict) and "content" in value)
    yield from (value for value in own if isinstance(value, str))
    for source in sources:
        if isinstance(extra := source.get("extra_special_tokens"), dict):
            yield from extra.values()


def changes(stored: list[Any], tokens: Declared, class_name: str, *, lists_flags: bool) -> list[Token]:
    """What must be added, in order, to the `stored` tokens of a `tokenizer.json`, or added again with other flags.

    `lists_flags` says that the numbered tokens come with flags, which then outrank the stored ones.
    """
    before = {token.content: token for token in map(Token.read, stored)}
    after = dict(before)
    for _, token in sorted(tokens.numbered.items()):
        if lists_flags or token.content not in before:
            after[token.content] = token
    for token in tokens.named:
        after[token.content] = replace(after.get(token.content, token), special=True)
    for token in tokens.extra:
        after.setdefault(token.content, token)
    # These classes add their special tokens once more, with plain flags.
    if class_name.startswith("Qwen"):
        after |= {token.content: Token.read(token.content, special=True) for token in tokens.named + tokens.extra}
    return [token for content, token in after.items() if token != before.get(content) and content]
