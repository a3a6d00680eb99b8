"""A sampler's inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]
Fault = Literal["not_finite", "nothing_allowed"]
TopTokens = list[tuple[int, float]]
# The token, its logprob, the likeliest tokens, and the fault that voids them. A plain tuple, for speed.
SamplerOutput = tuple[int, float, TopTokens, Fault | None]


@dataclass(frozen=True)
class SamplingParams:
    """The protocol's `Sampling` message, which says what each field means. The defaults are greedy."""

    watermark: tuple[float, float] | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    top_n: int = 0
    stop_token_ids: tuple[int, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    raw_logprobs: bool = False


class Tokenization(NamedTuple):
    # Ids from here on are padding that the tokenizer does not know.
    known: int
    end_ids: Sequence[int]


class SampleRequest(NamedTuple):
    """A request for the token that follows `tokens`."""

    slot: int
    tokens: Ids
    prompt_length: int
    # A bitset of the ids that may be sampled.
    allowed: bytes | None = None
    # A guess at that token. The next request follows on from it, and its output is not read if the guess is wrong.
    draft: int | None = None


Logits = TypeVar("Logits", contravariant=True)


class Sampler(Protocol[Logits]):
    """Both `sample` and `score` may overwrite the logits."""

    def admit(self, slot: int, params: SamplingParams) -> None: ...

    def sample(
        self, logits: Logits, requests: Sequence[SampleRequest], tokenization: Tokenization
    ) -> list[SamplerOutput]: ...

    def score(self, logits: Logits, tokens: Ids, top_n: int) -> list[SamplerOutput]:
        """The model's own logprob of the given token in each row."""
