"""`allowed_token_ids` and `bad_words` as a bitset, which joins a grammar's mask on the host."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from text_gen.sampling.types import SampleRequest, SamplingParams


class Bans:
    """One request's. It must be asked at each of its samples, since it follows the output."""

    def __init__(self, params: SamplingParams, size: int) -> None:
        is_allowed = np.full(size, not params.allowed_token_ids)
        is_allowed[[token for token in params.allowed_token_ids if token < size]] = True
        # By the tokens that must come before them.
        self._barred: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in params.bad_words:
            if word and word[-1] < size:
                self._barred[word[:-1]].append(word[-1])
        is_allowed[self._barred.pop((), [])] = False
        self._bitset = np.packbits(is_allowed, bitorder="little")
        self._lengths = set(map(len, self._barred))
        self._output: list[int] = []

    @property
    def follows_output(self) -> bool:
        return bool(self._barred)

    def allowed(self, request: SampleRequest, settled: int, seen: Callable[[int, int], int]) -> NDArray[np.uint8]:
        """The request's tokens from `settled` on are drafts. `seen` gives a slot's token that may be `UNSEEN`."""
        if not self.follows_output:
            return self._bitset
        new = request.tokens[request.prompt_length + len(self._output) : settled].tolist()
        self._output += [seen(request.slot, token) for token in new]
        output = self._output[-max(self._lengths) :] + request.tokens[settled:].tolist()
        endings = {tuple(output[-length:]) for length in self._lengths}
        bitset = self._bitset.copy()
        for token in (token for ending in endings for token in self._barred.get(ending, ())):
            bitset[token // 8] &= 0xFF ^ 1 << token % 8
        return bitset
