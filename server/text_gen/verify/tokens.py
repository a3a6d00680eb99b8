"""Compares what surrounds the model's own computation: token ids, the chat prompt and the stop tokens."""

from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from text_gen.backends.fallback.source import explained
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.tokenizer import copy_for_transformers
from text_gen.checkpoint.tokenizer_export import load_with_transformers
from text_gen.errors import Failure
from text_gen.verify.finding import Finding
from text_gen.verify.server import Call

# Where tokenizers most often go wrong: line ends, digits, capitals, and characters of several bytes.
_TEXT = "It's 2048 km to Zürich.\n\n\t你好, 世界! 🙂"
# Some tokenizers reserve thousands.
_MOST_ADDED_TOKENS = 2000
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_TURNS = [_QUESTION, {"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Spain?"}]
_CHATS = ([_QUESTION], _TURNS, [{"role": "system", "content": "Answer briefly."}, *_TURNS])
_IDS_REMEDY = (
    "For the token ids, check --tokenizer-id and `tokenizer_class` in tokenizer_config.json: text-gen splits text by "
    "the rules in tokenizer.json, which some classes of transformers replace with their own"
)


def reference(found: Found, *, trust_remote_code: bool) -> Any:
    with TemporaryDirectory(prefix="text-gen-") as scratch, explained("transformers cannot load the tokenizer"):
        copy = Path(scratch, "tokenizer")
        copy_for_transformers(found, copy, trust_remote_code=trust_remote_code)
        return load_with_transformers(copy, trust_remote_code=trust_remote_code)


def compare_ids(call: Call, tokenizer: Any, prompts: Sequence[str]) -> Finding:
    added = list(dict.fromkeys([*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()]))[:_MOST_ADDED_TOKENS]
    texts = [*prompts, _TEXT, *(f"one{token}two {token} three" for token in added)]
    for text in texts:
        ours = [token["id"] for token in call("/tokenize", {"inputs": text})]
        with explained("transformers cannot tokenize a text"):
            theirs = tokenizer.encode(text)
        if ours != theirs:
            return Finding("token ids", f"Token ids differ for {text[:60]!r}: {_contrast(ours, theirs)}", _IDS_REMEDY)
    return Finding("token ids", f"Token ids are the same for {len(texts)} texts")


def compare_chats(call: Call, tokenizer: Any) -> Finding:
    subject, compared = "chat prompt", 0
    remedy = "For the chat prompt, check --tokenizer-config-path; if it is not set, please report the difference"
    for messages in _CHATS:
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception:
            # The model has no template, or its template refuses this chat, as many do one with a system message.
            continue
        try:
            reply = call("/chat_tokenize", {"messages": messages})
        except Failure as failure:
            return Finding(subject, f"The chat prompt differs: text-gen refuses a chat with {failure.why}", remedy)
        if reply["templated_text"] != text:
            return Finding(subject, f"The chat prompt differs: {_contrast(reply['templated_text'], text)}", remedy)
        ours = [token["id"] for token in reply["tokenize_response"]]
        if ours != (theirs := tokenizer.encode(text, add_special_tokens=False)):
            remedy = "The chat prompt has the same text, so look for the cause in the tokenizer"
            return Finding(subject, f"The chat prompt's token ids differ: {_contrast(ours, theirs)}", remedy)
        compared += 1
    if not compared:
        return Finding(subject, "The chat prompt is not compared, since transformers has no template that works")
    return Finding(subject, f"The chat prompt is the same for {compared} chats")


def compare_stops(ours: Collection[int], tokenizer: Any, model: Any) -> Finding:
    """transformers stops only where its generation config says, so a config that is stale shows as a difference."""
    stated, size = model.generation_config.eos_token_id, len(model.get_input_embeddings().weight)
    theirs = {id_ for id_ in (stated if isinstance(stated, list) else [stated]) if id_ is not None and 0 <= id_ < size}

    def named(ids: Collection[int]) -> str:
        return ", ".join(f"{id_} ({tokenizer.convert_ids_to_tokens(id_)!r})" for id_ in sorted(ids)) or "none"

    served, end = {id_ for id_ in ours if id_ < size}, tokenizer.eos_token_id
    if theirs == served and end is not None and end < size and end not in served:
        text = f"Stop tokens differ: text-gen has {named(served)}, and transformers' tokenizer ends with {named([end])}"
        return Finding("stop tokens", text, "For the stop tokens, add that one to `eos_token_id` in the configs")
    if theirs == served:
        return Finding("stop tokens", f"Stop tokens are the same: {named(theirs)}")
    remedy = (
        "For the stop tokens, make `eos_token_id` in generation_config.json list the tokenizer's `eos_token` and all "
        "that config.json lists: text-gen stops at those of all three, and transformers only at the first"
    )
    text = f"Stop tokens differ: text-gen has {named(served)}, and transformers {named(theirs)}"
    return Finding("stop tokens", text, remedy)


def _contrast(ours: Sequence[Any], theirs: Sequence[Any]) -> str:
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(ours), len(theirs)))
    shown = slice(at, at + (40 if isinstance(ours, str) else 8))
    return f"from position {at}, text-gen has {ours[shown]!r}, and transformers {theirs[shown]!r}"
