"""What goes into a request, and what comes out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, TypedDict

Message = Mapping[str, Any]


class Arguments(TypedDict, total=False):
    """The router gives them their meaning and their defaults."""

    max_length: int | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    do_sample: bool
    top_p: float | None
    top_k: int | None
    temperature: float | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    return_full_text: bool
    seed: int | None
    adapter_id: str | None
    # Or a class with `model_json_schema`, such as one of pydantic's.
    json_schema: Mapping[str, Any] | type | None
    chat_template_kwargs: Mapping[str, Any] | None


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    # For a piece of a stream that is not its last.
    NONE = "none"


@dataclass(repr=False)
class Response:
    generated_text: str
    prompt_length: int
    generated_length: int
    finish_reason: FinishReason

    @staticmethod
    def from_msg_dict(fields: Mapping[str, Any]) -> "Response":
        lengths = fields["prompt_length"], fields["generated_length"]
        return Response(fields["generated_text"], *lengths, FinishReason(fields["finish_reason"]))

    def to_msg_dict(self) -> dict[str, str | int]:
        return asdict(self) | {"finish_reason": self.finish_reason.value}

    def __repr__(self) -> str:
        return self.generated_text


class Responses(list[Response]):
    @property
    def response(self) -> list[str]:
        """The texts, as MII's first releases gave them."""
        return [one.generated_text for one in self]


def listed(prompts: str | Iterable[str]) -> list[str]:
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"A prompt must be a string, and prompt {index} is a {type(text).__name__}")
    return texts


def conversation(messages: str | Sequence[Message], parts: Sequence[Mapping[str, Any]]) -> list[Message]:
    """`parts` are put at the start of the last message from the user."""
    result: list[Message] = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    if not parts:
        return result
    if not (turns := [index for index, message in enumerate(result) if message.get("role") == "user"]):
        raise ValueError("images belong to a message from the user, and there is none")
    content = result[turns[-1]].get("content") or []
    own = [{"type": "text", "text": content}] if isinstance(content, str) else content
    result[turns[-1]] = {**result[turns[-1]], "content": [*parts, *own]}
    return result
