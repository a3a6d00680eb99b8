"""What the files beside a `tokenizer.json` change about it. Fine-tunes often list their new tokens only there."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from text_gen.errors import Failure

_FLAGS = ("single_word", "lstrip", "rstrip", "special")


def with_settings(path: Path, contents: Mapping[Path, bytes]) -> bytes:
    """The tokenizer at `path`, unchanged unless the other `contents` add to it."""
    settings, listed = (
        json.loads(contents.get(path.with_name(name), b"{}")) for name in ("tokenizer_config.json", "added_tokens.json")
    )
    if not settings and not listed:
        return contents[path]
    tokenizer = json.loads(contents[path])
    try:
        declared = settings.get("added_tokens_decoder") or {id_: {"content": text} for text, id_ in listed.items()}
        present = {token["content"] for token in tokenizer.get("added_tokens") or ()}
        missing = {int(id_): token for id_, token in declared.items() if token["content"] not in present}
        splitter, prefix_space = tokenizer.get("pre_tokenizer") or {}, settings.get("add_prefix_space")
        respaced = splitter.get("type") == "ByteLevel" and prefix_space == (not splitter.get("add_prefix_space"))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"its added tokens are not laid out as transformers saves them ({type(error).__name__}: {error})"
        raise Failure(f"Cannot read the tokenizer in {path.parent}", why, "Save the tokenizer again") from None
    if respaced:
        splitter["add_prefix_space"] = prefix_space
    if missing:
        return _with_tokens(path, tokenizer, missing)
    return json.dumps(tokenizer).encode() if respaced else contents[path]


def _with_tokens(path: Path, fields: dict[str, Any], tokens: dict[int, dict[str, Any]]) -> bytes:
    from tokenizers import AddedToken, Tokenizer

    remedy = "Save the tokenizer again with transformers, or pass --tokenizer-id"
    try:
        tokenizer = Tokenizer.from_str(json.dumps(fields))
    except Exception as error:
        raise Failure(f"{path} is not a tokenizer", str(error), remedy) from None
    for id_, token in sorted(tokens.items()):
        flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
        normalized = bool(token.get("normalized", not flags["special"]))
        tokenizer.add_tokens([AddedToken(token["content"], normalized=normalized, **flags)])
        if (given := tokenizer.token_to_id(token["content"])) != id_:
            why = f"they list {token['content']!r} as id {id_}, but in {path.name} it would be {given}"
            raise Failure(f"The tokenizer's files in {path.parent} disagree", why, remedy)
    return str(tokenizer.to_str()).encode()
