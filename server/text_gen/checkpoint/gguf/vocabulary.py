"""A GGUF's tokens, and which of them have a role: the start of a text, the end of a turn."""

from functools import cached_property

import numpy as np

from text_gen.checkpoint.gguf.container import Header
from text_gen.checkpoint.gguf.metadata import Metadata

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
# A file has room for few end tokens, so llama.cpp knows these by their text.
_END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "[EOT]", "[EOS]", "[e~[", "</s>", "<eos>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
# The converter marks these control tokens of Gemma 4 as ordinary ones, so that llama.cpp prints them.
_PRINTED = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class Vocabulary(Metadata):
    def __init__(self, header: Header) -> None:
        super().__init__(header, "tokenizer.ggml.")
        self.kind = self.text("model", "none")
        self.tokens = self.strings("tokens") if self.has("tokens") else []
        has_types = self.has("token_type")
        self.types = self.array("token_type", len(self.tokens)) if has_types else np.full(len(self.tokens), NORMAL)

    def of_type(self, *types: int) -> list[int]:
        return list(np.flatnonzero(np.isin(self.types, types)).tolist())

    def id_of(self, role: str) -> int | None:
        """An id beyond the vocabulary stands for none."""
        id_ = self.get(f"{role}_token_id", _SENTENCEPIECE_IDS.get(role) if self.kind == "llama" else None)
        return id_ if type(id_) is int and 0 <= id_ < len(self.tokens) else None

    @cached_property
    def end_ids(self) -> list[int]:
        # To Qwen, `</s>` is ordinary text, and to Gemma it is a tag of HTML.
        added = {self.tokens[id_]: id_ for id_ in self.of_type(USER_DEFINED) if self.tokens[id_] != "</s>"}
        added |= {self.tokens[id_]: id_ for id_ in self.of_type(CONTROL)}
        # Where a turn has several messages, as with gpt-oss, this ends only one of them.
        message_end = added.pop("<|end|>", None) if "<|return|>" in added or "<|flush|>" in added else None
        stated = [id_ for id_ in map(self.id_of, ("eos", "eot", "eom")) if id_ is not None and id_ != message_end]
        return list(dict.fromkeys(stated + sorted(id_ for text, id_ in added.items() if text in _END_TEXTS)))

    def added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is split, and whether each is special."""
        added = {id_: self.tokens[id_] in _PRINTED for id_ in self.of_type(USER_DEFINED)}
        # Early converters left some of these unmarked.
        bos = [id_ for id_ in [self.id_of("bos")] if id_ is not None and self.tokens[id_].startswith(("<", "["))]
        ends = [id_ for id_ in self.end_ids if self.tokens[id_].startswith(("<", "["))]
        added |= dict.fromkeys(self.of_type(CONTROL, UNKNOWN) + bos + ends, True)
        return {id_: added[id_] for id_ in sorted(added) if self.tokens[id_]}
