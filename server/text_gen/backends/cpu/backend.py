"""A native model on the CPU."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from text_gen import _native, host
from text_gen.backends.base import Batch, BatchLimits, ModelInfo, no_ids
from text_gen.backends.cpu.cache import CpuCache, cpu_cache_layout, cpu_dtype
from text_gen.backends.cpu.draft import CpuDraftRunner
from text_gen.backends.cpu.instruction_set import (
    choose_bf16_dots,
    choose_instruction_set,
    choose_integer_dots,
    int16_dots_work,
)
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.cpu.sampler import CpuSampler
from text_gen.backends.draft import DraftModel, joint_layout
from text_gen.backends.loading import Loader
from text_gen.backends.lora import AdapterWeights
from text_gen.backends.synchronous import Synchronous
from text_gen.errors import Failure
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import Floats, Fp8
from text_gen.layers.groupwise import Groupwise
from text_gen.layers.split import Rank
from text_gen.layers.weights import count_matrices
from text_gen.options import KvCacheDtype
from text_gen.sampling.types import Ids

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hidden:
    """Hidden states with their adapters' slots, since an adapter may change the output head too."""

    values: NDArray[np.float32]
    # Empty if no row has one.
    adapter_slots: Ids

    def __getitem__(self, rows: slice | list[int]) -> "Hidden":
        return Hidden(self.values[rows], self.adapter_slots[rows] if len(self.adapter_slots) else self.adapter_slots)


class CpuBackend(Synchronous):
    """Sums are float32. `dtype` says how unquantized weights and the cache are kept.

    Widening is exact, so float32 leaves the weights as stored, and multiplies in float32. Otherwise bfloat16 weights
    are multiplied as 16-bit integers, or by inputs that are split into two bfloat16 values, if the processor can.
    """

    draft_runner: CpuDraftRunner | None

    def __init__(
        self,
        model: Decoder,
        loader: Loader,
        dtype: str | None,
        rank: Rank,
        group: _native.Group | None,
        draft: DraftModel | None = None,
        kv_cache_dtype: KvCacheDtype | None = None,
    ):
        matrices = count_matrices((model, draft.decoder) if draft else model)
        forms = {part.form for matrix in matrices for part in matrix.parts}
        stored = [form for form in forms if isinstance(form, Groupwise | Fp8)]
        instruction_set, threads = choose_instruction_set(stored), rank.threads(host.available_cpus())
        logger.info("Computing with %s kernels on %d thread%s", instruction_set, threads, "s" * (threads > 1))
        arithmetic = cpu_dtype(dtype, needs_float32=model.needs_float32)
        # Rounding inputs to one bfloat16 value moves about one logprob in a few thousand by more than 0.1.
        exact, split_inputs = arithmetic == "float32", os.environ.get("TEXT_GEN_ROUND_INPUTS") != "1"
        bf16_dots = None if exact else choose_bf16_dots(instruction_set)
        # AMX outruns the vector units even with split inputs.
        prefers_bf16 = bf16_dots is not None and (bf16_dots == "amx_bf16" or not split_inputs)
        int16_dots = not exact and not prefers_bf16 and int16_dots_work(instruction_set)
        if (dtype or loader.stored_dtype) == "bfloat16" and not model.quantization:
            if int16_dots:
                logger.info("Linear layers take each input as a 16-bit integer")
            elif bf16_dots:
                how = "two bfloat16 values" if split_inputs else "one bfloat16 value"
                logger.info("Linear layers use %s, with each input as %s", bf16_dots, how)
        is_quantized = any(not isinstance(form, Floats) for form in forms)
        integer_dots = choose_integer_dots(instruction_set, stored) if is_quantized else None
        if integer_dots:
            logger.info("Quantized layers use the %s dot products", integer_dots)
        cpu = _native.Cpu(instruction_set, threads, exact, bf16_dots, integer_dots, split_inputs, int16_dots)
        self._model, self._group, self._is_exact = model, group, exact
        self._adapters: dict[int, _native.Adapter] = {}
        self._image_parts = 0
        self._weights = Weights.pack(cpu, loader.matrices(None if exact else dtype), loader.norms(), loader.vectors())
        self._cache_dtype = kv_cache_dtype or arithmetic
        self._head = Recorder(self._weights, group)
        model.logits(self._head, self._head.input(model.vocabulary.head.inputs))
        self.sampler = CpuSampler(cpu)
        self.draft_runner = CpuDraftRunner.load(model, self._weights, draft, group, self.sampler)
        self.cache_layout = joint_layout(
            lambda specs: cpu_cache_layout(specs, self._cache_dtype),
            model.cache_specs(),
            draft.decoder.cache_specs() if draft else [],
        )
        self.info = ModelInfo.of(
            model,
            "cpu",
            model.quantization or dtype or loader.stored_dtype,
            can_verify_drafts=True,
            has_draft_model=bool(draft),
        )

    def prepare(self, limits: BatchLimits) -> None:
        self._image_parts = limits.image_row_width // self._model.vocabulary.embedding.inputs

    def free_bytes(self) -> int:
        """In proportion to what blocks take on this rank, since every rank holds the same number of them."""
        own = sum(self.cache_layout.block_bytes)
        total = np.array([own], np.float32)
        if self._group:
            self._group.all_reduce(total.copy(), total)
        return int(host.available_memory() * (own / max(float(total[0]), 1)))

    def default_cache_bytes(self) -> int:
        return self.free_bytes() // 4

    def allocate(self, pool_blocks: Sequence[int]) -> None:
        cache = CpuCache(self._cache_dtype, self.cache_layout, pool_blocks)
        self._body = Recorder(self._weights, self._group, cache, self._image_parts)
        self._model.hidden(self._body)
        if self.draft_runner:
            self.draft_runner.share_cache(self._body, cache)

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        self._adapters.pop(slot, None)
        try:
            self._adapters[slot] = self._weights.pack_adapter(weights, exact=self._is_exact)
        except (MemoryError, OSError) as error:
            raise Failure("There is no memory for the adapter", str(error), "Lower --max-loras") from None

    def accept_drafts(self, counts: Ids) -> None:
        self._body.accept_drafts(counts)

    def copy_states(self, copies: Ids) -> None:
        for group, source, destination in copies.tolist():
            self._body.copy_block(self.cache_layout.groups[group].pool, source, destination)

    def forward(self, batch: Batch) -> Hidden:
        slots = batch.adapter_slots.repeat(batch.counts) if len(batch.adapter_slots) else no_ids()
        adapters, runner = self._in_slots(slots), self.draft_runner
        values = runner.forward_model(batch, adapters) if runner else self._body.replay(batch, adapters=adapters)
        return Hidden(values, slots[batch.logits_indices] if adapters else slots)

    def logits(self, hidden: Hidden) -> NDArray[np.float32]:
        return self._head.replay(None, hidden.values, adapters=self._in_slots(hidden.adapter_slots))

    def broadcast(self, tokens: Ids) -> None:
        if self._group:
            self._group.broadcast(tokens)

    def _in_slots(self, slots: Ids) -> list[_native.Adapter | None]:
        return [self._adapters[slot] if slot else None for slot in slots.tolist()]
