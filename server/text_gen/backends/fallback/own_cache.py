"""Any model that transformers can generate with, one request at a time, each on transformers' own cache.

Every request runs the model's own `generate` as a coroutine, which hands over the logits at each step and is told the
token. So whatever a model does between steps is done, with no knowledge of it here. Each chunk of a prompt starts
`generate` again, on the cache that the chunk before it left.
"""

import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
    def __init__(
        self, model: Any, tokens: torch.Tensor, earlier: "_Generation | None" = None, *, is_scored: bool = False
    ) -> None:
        """`tokens` are a prompt, or its next chunk after the `earlier` ones, whose cache this takes over."""
        self._length: int = len(tokens) + (earlier._length if earlier else 0)
        arguments: dict[str, Any] = {"cache": earlier._cache} if earlier else {}
        if earlier:
            earlier.close()
        if is_scored and "logits_to_keep" in inspect.signature(model.forward).parameters:
            arguments["logits_to_keep"] = 0
        self._cache: Any = None
        self._scores: list[torch.Tensor] = []

        def keep(_: torch.nn.Module, __: object, output: Any) -> None:
            self._cache = output.get("cache")
            self._scores = [output.logits[0].float()] if is_scored else []

        def hand_over(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # A forced token leaves the others at minus infinity, which is no fault.
            token = getcurrent().parent.switch(scores[0].clamp(min=torch.finfo(scores.dtype).min))  # type: ignore[union-attr]
            return torch.zeros_like(scores).index_fill(1, token[None], 1)

        self._coroutine = greenlet(model.generate)
        processors, mask = transformers.LogitsProcessorList([hand_over]), tokens.new_ones(1, self._length)
        with model.register_forward_hook(keep):
            self.logits: torch.Tensor = self._coroutine.switch(
                input_ids=tokens[None], attention_mask=mask, logits_processor=processors, **arguments
            )
        if self._coroutine.dead:
            raise RuntimeError("its `generate` takes no logits processor")

    def take_scores(self) -> torch.Tensor:
        """The logits after each of its tokens, if it `is_scored`."""
        return self._scores.pop()

    def advance(self, token: torch.Tensor) -> None:
        self.logits = self._coroutine.switch(token)

    def close(self) -> None:
        self._coroutine.throw()
        self.logits, self._cache = torch.empty(0), None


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
        if reason := self._why_not_cached():
            logger.warning("This model %s, so each step computes the whole sequence again", reason)
            model.generation_config.use_cache = False
            with explained("transformers cannot generate with the model"):
                self._shares_state()
        elif self._takes_chunks():
            self.info = replace(self.info, can_chunk=True)

    def prepare(self, limits: BatchLimits) -> None:
        traits.require_plain_text(limits)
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
            of_prompt = min(max(int(batch.prompt_lengths[first]) - start, 0), count)
            is_scored, own = (
                not logits_indices.isdisjoint(range(first, first + of_prompt - 1)),
                tokens[first : first + count],
            )
            for offset, logits in self._run(slot, start, own, of_prompt, is_scored=is_scored):
                rows += [logits] if first + offset in logits_indices else []
            # Each chunk has a new generation, which takes over the blocks of the earlier ones.
            blocks = batch.block_tables[
                slot, 0, 0 if of_prompt else start // BLOCK_SIZE : -(-(start + count) // BLOCK_SIZE)
            ]
            self._claim(slot, blocks.tolist())
            first += count
        return torch.stack(rows) if rows else torch.empty(0)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return traits.fit_logits(hidden, self.info.vocab_size)

    def _run(
        self, slot: int, start: int, tokens: torch.Tensor, of_prompt: int, *, is_scored: bool
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The logits after some of `tokens`, by offset. The first `of_prompt` of them are a chunk of the prompt."""
        if of_prompt:
            earlier, chunk = self._generations.get(slot), tokens[:of_prompt]
            if earlier and not start:
                earlier.close()
            self._forget_lengths()
            in_one_pass = is_scored and self.info.can_chunk
            generation = _Generation(self._model, chunk, earlier if start else None, is_scored=in_one_pass)
            self._generations[slot] = generation
            if in_one_pass:
                yield from enumerate(generation.take_scores()[:-1])
            elif is_scored and self.info.is_encoder_decoder:
                yield from enumerate([generation.logits] * (of_prompt - 1))
            elif is_scored:
                yield from enumerate(self._model(input_ids=chunk[None], use_cache=False).logits[0, :-1].float())
            yield of_prompt - 1, generation.logits
        for offset in range(of_prompt, len(tokens)):
            self._forget_lengths()
            self._generations[slot].advance(tokens[offset])
            yield offset, self._generations[slot].logits

    def _why_not_cached(self) -> str | None:
        try:
            return "keeps state outside its cache" if self._shares_state() else None
        except Exception as error:
            return f"fails with transformers' cache ({error!r})"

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

    @torch.no_grad()
    def _takes_chunks(self) -> bool:
        """Whether a prompt in two chunks, and a token after it, get the logits of one plain forward pass."""
        model, tokens = self._model, torch.arange(5, 17, device=self._device.where) % self.info.vocab_size
        # A forced first token would be forced again after a chunk of one token.
        is_forced = model.generation_config.forced_bos_token_id is not None
        if self.info.is_encoder_decoder or is_forced or traits.needs_whole_prompts(model):
            return False

        try:
            generation = _Generation(model, tokens[5:11], _Generation(model, tokens[:5]), is_scored=True)
            scores = generation.take_scores()
            generation.advance(tokens[11])
            logits, whole = torch.cat([scores, generation.logits[None]]), model(input_ids=tokens[None], use_cache=False)
            generation.close()
            return len(logits) == 7 and traits.agree(logits, whole.logits[0, 5:], model.dtype)
        except Exception as error:
            logger.info("This model takes a prompt only whole, since a chunk ended in %r", error)
            return False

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
