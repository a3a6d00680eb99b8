"""The sampler on the Rust kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from text_gen import _native
from text_gen.sampling.types import Draw, Ids, Outcome, Settings, Tokenization


class CpuSampler:
    def __init__(self, cpu: _native.Cpu) -> None:
        self._cpu = cpu
        self._settings: dict[int, _native.SamplingSettings] = {}

    def admit(self, slot: int, settings: Settings) -> None:
        self._settings[slot] = _native.SamplingSettings(settings)

    def sample(self, logits: NDArray[np.float32], draws: Sequence[Draw], tokenization: Tokenization) -> list[Outcome]:
        rows = [
            (self._settings[slot], tokens, prompt_length, allowed) for slot, tokens, prompt_length, allowed in draws
        ]
        return _native.sample(self._cpu, logits, rows, *tokenization)

    def score(self, logits: NDArray[np.float32], tokens: Ids, top_n: int) -> list[Outcome]:
        return _native.score(self._cpu, logits, tokens, top_n)
