"""Any model that transformers can generate with, one request at a time, each on transformers' own cache.

Every request runs the model's own `generate` as a coroutine, which hands over the logits at each step and is told the
token. So whatever a model does between steps is done, with no knowledge of it here.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from greenlet import getcurrent, greenlet

from text_gen.backends.base import Batch, BatchLimits, Launched, StepInput
from text_gen.backends.fallback import traits
from text_gen.backends.fallback.source import explained
from text_gen.backends.synchronous import Synchronous
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import Device, GpuDevice
from text_gen.backends.torch.gpu import explaining_memory
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.sampler import SynchronousSampler
from text_gen.layers.cache import CacheFormat, CacheLayout
from text_gen.sampling.types import Ids

logger = logging.getLogger(__name__)

BLOCK_SIZE = 32


class _Generation:
    def __init__(self, model: Any, prompt: torch.Tensor) -> None:
        def hand_over(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # A forced token leaves the others at minus infinity, which is no fault.
            token = getcurrent().parent.switch(scores[0].clamp(min=torch.finfo(scores.dtype).min))  # type: ignore[union-attr]
            return torch.zeros_like(scores).index_fill(1, token[None], 1)

        self._coroutine = greenlet(model.generate)
        processors = transformers.LogitsProcessorList([hand_over])
        self.logits: torch.Tensor = self._coroutine.switch(
            prompt[None], attention_mask=torch.ones_like(prompt)[None], logits_processor=processors
        )

    def advance(self, token: torch.Tensor) -> None:
        self.logits = self._coroutine.switch(token)

    def close(self) -> None:
        self._coroutine.throw()
        self.logits = torch.empty(0)


class OwnCacheBackend(Synchronous):
    """Blocks hold nothing here. They only count tokens, which bounds the memory of the caches."""

    def __init__(self, model: Any, device: Device, collectives: Collectives, gpu_fraction: float) -> None:
        self._model, self._device, self._collectives, self._gpu_fraction = model, device, collectives, gpu_fraction
        self.info = traits.model_info(model, paged=False)
        form = CacheFormat(BLOCK_SIZE, model.dtype.itemsize)
        self.cache_layout = CacheLayout.of(traits.kv_specs(model, paged=False), form)
        self._dynamic_ropes = [module for module in model.modules() if getattr(module, "rope_type", None) == "dynamic"]
        self._generations: dict[int, _Generation] = {}
        self._owners: dict[int, _Generation] = {}
        traits.drop_sampling_defaults(model)
        model.generation_config.max_new_tokens = 3
        with explained("transformers cannot generate with the model"):
            is_shared = self._shares_state()
        if is_shared:
            logger.warning("This model keeps state outside its cache, so each step computes the whole sequence again")
            model.generation_config.use_cache = False

    def prepare(self, limits: BatchLimits) -> None:
        self._device.bind()
        self.sampler = SynchronousSampler(self._device, Kernels(), limits.max_num_seqs, self.info.vocab_size)

    def free_bytes(self) -> int:
        return self._device.free_bytes(self._gpu_fraction)

    def default_cache_bytes(self) -> int:
        # On a GPU the other half is for activations, which no dummy run has measured.
        return self.free_bytes() // (2 if isinstance(self._device, GpuDevice) else 4)

    def launch(self, step: StepInput) -> Launched:
        self._device.bind()
        remedy = "Lower --max-batch-prefill-tokens, --max-total-tokens or --max-batch-total-tokens"
        with explaining_memory(self._device.where, f"in a step of {len(step.batch.tokens)} tokens", remedy):
            return super().launch(step)

    def broadcast(self, tokens: Ids) -> None:
        shared = torch.tensor(tokens.tolist(), device=self._device.where)
        self._collectives.broadcast(shared)
        tokens[:] = shared.tolist()

    def allocate(self, pool_blocks: Sequence[int]) -> None:
        # With no end-of-sequence id and more room than the cache has, only the router ends a request.
        self._model.generation_config.max_new_tokens = pool_blocks[0] * BLOCK_SIZE + 1

    def accept_drafts(self, counts: Ids) -> None:
        raise NotImplementedError("transformers' cache cannot be rolled back, so `can_verify_drafts` is false")

    def copy_states(self, copies: Ids) -> None:
        raise NotImplementedError("transformers keeps the states, so the layout has no group for them")

    @torch.no_grad()
    def forward(self, batch: Batch) -> torch.Tensor:
        tokens = torch.tensor(batch.tokens.tolist(), device=self._device.where)
        logits_indices, rows, first = set(batch.logits_indices.tolist()), [], 0
        for slot, start, count in zip(batch.slots.tolist(), batch.starts.tolist(), batch.counts.tolist(), strict=True):
            prompt_length = int(batch.prompt_lengths[first]) if start == 0 else 0
            is_scored = not logits_indices.isdisjoint(range(first, first + prompt_length - 1))
            for offset, logits in self._run(slot, tokens[first : first + count], prompt_length, is_scored=is_scored):
                rows += [logits] if first + offset in logits_indices else []
            blocks = batch.block_tables[slot, 0, start // BLOCK_SIZE : -(-(start + count) // BLOCK_SIZE)]
            self._claim(slot, blocks.tolist())
            first += count
        return torch.stack(rows) if rows else torch.empty(0)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return traits.fit_logits(hidden, self.info.vocab_size)

    def _run(
        self, slot: int, tokens: torch.Tensor, prompt_length: int, *, is_scored: bool
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The logits after some of `tokens`, by offset. They start with the whole prompt, or hold none of it."""
        if prompt_length:
            if slot in self._generations:
                self._generations[slot].close()
            self._forget_lengths()
            generation = self._generations[slot] = _Generation(self._model, tokens[:prompt_length])
            if is_scored and self.info.is_encoder_decoder:
                yield from enumerate([generation.logits] * (prompt_length - 1))
            elif is_scored:
                yield from enumerate(self._model(tokens[None, :prompt_length], use_cache=False).logits[0, :-1].float())
            yield prompt_length - 1, generation.logits
        for offset in range(prompt_length, len(tokens)):
            self._forget_lengths()
            self._generations[slot].advance(tokens[offset])
            yield offset, self._generations[slot].logits

    @torch.no_grad()
    def _shares_state(self) -> bool:
        """Whether a request's next logits change when another has run in between."""
        tokens = torch.arange(5, 13, device=self._device.where) % self.info.vocab_size
        alone = _Generation(self._model, tokens[:4])
        alone.advance(tokens[4])
        interrupted, other = _Generation(self._model, tokens[:4]), _Generation(self._model, tokens[4:])
        interrupted.advance(tokens[4])
        is_same = torch.allclose(alone.logits, interrupted.logits, atol=1e-3, equal_nan=True)
        for generation in (alone, interrupted, other):
            generation.close()
        return not is_same

    def _claim(self, slot: int, blocks: list[int]) -> None:
        """No message releases a slot. But when its block goes to another request, its own has ended."""
        generation = self._generations[slot]
        for block in blocks:
            if (previous := self._owners.get(block, generation)) is not generation:
                previous.close()
            self._owners[block] = generation

    def _forget_lengths(self) -> None:
        """A dynamic rope keeps the scale of the longest sequence it has seen, which may be another request's."""
        for rope in self._dynamic_ropes:
            rope.max_seq_len_cached, rope.inv_freq = rope.original_max_seq_len, rope.original_inv_freq
