"""The sampler on the Rust kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from text_gen import _native
from text_gen.sampling.types import Ids, SampleRequest, SamplerOutput, SamplingParams, Tokenization


class CpuSampler:
    def __init__(self, cpu: _native.Cpu) -> None:
        self._cpu = cpu
        self._params: dict[int, _native.NativeParams] = {}

    def admit(self, slot: int, params: SamplingParams) -> None:
        self._params[slot] = _native.NativeParams(params)

    def sample(
        self, logits: NDArray[np.float32], requests: Sequence[SampleRequest], tokenization: Tokenization
    ) -> list[SamplerOutput]:
        rows = [(self._params[one.slot], one.tokens, one.prompt_length, one.allowed, one.draft) for one in requests]
        return _native.sample(self._cpu, logits, rows, *tokenization)

    def score(self, logits: NDArray[np.float32], tokens: Ids, top_n: int) -> list[SamplerOutput]:
        return _native.score(self._cpu, logits, tokens, top_n)
