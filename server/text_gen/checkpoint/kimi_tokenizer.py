"""Makes a `tokenizer.json` from Kimi's `tiktoken.model`, without running the code that comes with it."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from text_gen.checkpoint import files
from text_gen.checkpoint.text import damaged, read_text
from text_gen.errors import Failure

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = rf"\p{{Han}}+|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
SPLIT = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_RESERVED_TOKENS = 256
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTERS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def convert(path: Path, settings: Mapping[str, Any]) -> bytes:
    """`settings` is `tokenizer_config.json`, which names the special tokens."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

    if "tokenization_kimi." not in json.dumps(settings.get("auto_map")):
        why = "the file does not say how text is split into words, and text-gen knows that only for Kimi's tokenizer"
        raise Failure(f"Cannot read {path}", why, f"Pass --tokenizer-id with a model that has a {files.TOKENIZER}")
    ranks = _read_ranks(path)
    # tiktoken joins whichever two neighbours make the token of the lowest rank.
    cuts = (
        (token[:cut], token[cut:]) for token in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(token))
    )
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    named = settings.get("added_tokens_decoder") or {}
    for id_ in range(len(ranks), len(ranks) + _RESERVED_TOKENS):
        token = named.get(str(id_)) or {}
        text = token.get("content", f"<|reserved_token_{id_}|>")
        tokenizer.add_tokens([AddedToken(text, special=token.get("special", True), normalized=False)])
    return str(tokenizer.to_str()).encode()


def _read_ranks(path: Path) -> dict[str, int]:
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line.strip())
        decoded = ((base64.b64decode(token, validate=True), int(rank)) for token, rank in lines)
        ranks = {token.decode("latin-1").translate(_CHARACTERS): rank for token, rank in decoded}
    except ValueError as error:
        raise damaged(path, f"its lines are not each a token in base64 and its rank ({error})") from None
    if len(ranks) < 256 or set(ranks.values()) != set(range(len(ranks))):
        raise damaged(path, "some of its tokens are missing")
    return ranks
