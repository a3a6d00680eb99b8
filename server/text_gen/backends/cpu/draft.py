"""A draft model or an MTP head on the CPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from text_gen import _native
from text_gen.backends.base import FAILED, Batch, DraftPass, Proposed
from text_gen.backends.cpu.cache import CpuCache
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.cpu.sampler import CpuSampler
from text_gen.backends.draft import UNLIKELY, DraftModel
from text_gen.layers.decoder import Decoder


class CpuDraftRunner:
    def __init__(
        self, source: Decoder, weights: Weights, group: _native.Group | None, sampler: CpuSampler, vocab_size: int
    ) -> None:
        """`source` is a draft model, or the model itself if its MTP head is to draft."""
        self._source, self._weights, self._group = source, weights, group
        self._sampler, self._vocab_size = sampler, vocab_size
        self.cache_specs = [] if source.mtp else source.cache_specs()
        self._head = Recorder(weights, group)
        source.logits(self._head, self._head.input(source.vocabulary.head.inputs))

    @staticmethod
    def load(
        model: Decoder, weights: Weights, draft: DraftModel | None, group: _native.Group | None, sampler: CpuSampler
    ) -> "CpuDraftRunner | None":
        """None if there is nothing to draft with. `weights` are the model's."""
        if draft:
            weights = Weights.pack(weights.cpu, draft.loader.matrices(), draft.loader.norms(), draft.loader.vectors())
        elif not model.mtp:
            return None
        return CpuDraftRunner(draft.decoder if draft else model, weights, group, sampler, model.vocabulary.size)

    def share_cache(self, model: Recorder, cache: CpuCache) -> None:
        self._model = model
        self._body = Recorder(self._weights, self._group, cache._replace(pool_blocks=[1] * len(cache.pool_blocks)))
        if self._source.mtp:
            self._source.hidden_after_next(self._body, self._body.input(self._source.vocabulary.head.inputs))
        else:
            self._source.hidden(self._body)

    def forward_model(self, batch: Batch, adapters: Sequence[_native.Adapter | None]) -> NDArray[np.float32]:
        """The model's own forward pass, of which an MTP head needs every token's hidden state."""
        if not self._source.mtp:
            return self._model.replay(batch, adapters=adapters)
        whole = replace(batch, logits_indices=np.arange(len(batch.tokens), dtype=np.uint32))
        self._hidden = self._model.replay(whole, adapters=adapters)
        return self._hidden[batch.logits_indices]

    def run(self, own: DraftPass) -> Proposed:
        inputs = [self._hidden[own.previous]] if self._source.mtp else []
        with self._body.borrowing_cache(self._model):
            self._hidden = self._body.replay(own.batch, *inputs)
        if not own.requests:
            return Proposed([], [])
        logits, shared = self._logits(), np.zeros((2, len(own.requests)), np.uint32)
        if own.is_driver:
            outputs = self._sampler.sample(logits, own.requests, own.tokenization)
            shared[0] = [FAILED if fault else token for token, _, _, fault in outputs]
            shared[1].view(np.float32)[:] = [logprob for _, logprob, _, _ in outputs]
        if self._group:
            self._group.broadcast(shared.reshape(-1))
        return Proposed(shared[0].tolist(), shared[1].view(np.float32).tolist())

    def _logits(self) -> NDArray[np.float32]:
        logits = self._head.replay(None, self._hidden)
        if (missing := self._vocab_size - logits.shape[1]) > 0:
            return np.pad(logits, ((0, 0), (0, missing)), constant_values=UNLIKELY)
        return np.ascontiguousarray(logits[:, : self._vocab_size])
