"""One step: forward pass, prompt scores, and sampling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from text_gen.backends.base import Backend
from text_gen.engine.cache_size import count_blocks
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits, RowDetails, Step, StepResult
from text_gen.engine.slots import Slots
from text_gen.sampling.types import Draw, Fault, Tokenization

# Logits take rows times vocabulary, so they are made this many rows at a time.
_LOGIT_ROWS = 96

_FAULTS: dict[Fault, str] = {
    "not_finite": "the model produced non-finite values (NaN or infinity), which is what an overflow of float16 does; "
    "restart with another --dtype, such as float32",
    "nothing_allowed": "the request's constraints allow no next token",
}


class _Output(NamedTuple):
    """Positions of one row whose logits are needed."""

    row: int
    slot: int
    positions: range
    # Where the first of them is among the hidden states.
    first: int


class Engine:
    def __init__(self, backend: Backend, limits: Limits, end_ids: Sequence[int], *, leads: bool) -> None:
        """Only the rank that `leads` samples, and only its results hold anything."""
        max_length = limits.max_total_tokens or backend.facts.context_length
        self.blocks = count_blocks(backend, limits, max_length)
        backend.allocate(self.blocks)
        self._backend, self._leads = backend, leads
        block_size = backend.facts.block_size
        self._slots = Slots(limits.slots, min(max_length, self.blocks * block_size), block_size)
        self._tokenization = Tokenization(limits.tokenizer_size, end_ids)

    def step(self, step: Step, receive_masks: Callable[[], Sequence[bytes]]) -> StepResult:
        for admit in step.admissions:
            self._slots.admit(admit)
            self._backend.sampler.admit(admit.slot, admit.settings)
        self._slots.edit_block_tables(step.block_edits)

        wanted, scored, sampled = self._plan(step)
        hidden = self._backend.forward(self._slots.batch(step, wanted))
        result = StepResult()
        for output in scored:
            self._score(hidden, output, result)
        masked = [row for row, flags in enumerate(step.flags) if flags & MASKED]
        masks = dict(zip(masked, receive_masks(), strict=True)) if masked and self._leads else {}
        for start in range(0, len(sampled), _LOGIT_ROWS):
            self._sample(hidden, sampled[start : start + _LOGIT_ROWS], masks, result)
        return result

    def _plan(self, step: Step) -> tuple[list[int], list[_Output], list[_Output]]:
        """The batch's tokens whose hidden states are needed, and what for."""
        wanted: list[int] = []
        scored, sampled, offset = [], [], 0
        rows = zip(step.slots.tolist(), step.starts.tolist(), step.counts.tolist(), step.flags, strict=True)
        for row, (slot, start, count, flags) in enumerate(rows):
            end = start + count
            if flags & SCORE and (positions := range(start, min(end, int(self._slots.prompt_lengths[slot]) - 1))):
                scored.append(_Output(row, slot, positions, len(wanted)))
                wanted.extend(range(offset, offset + len(positions)))
            offset += count
            if flags & SAMPLE:
                sampled.append(_Output(row, slot, range(end - 1, end), len(wanted)))
                wanted.append(offset - 1)
        return wanted, scored, sampled

    def _score(self, hidden: Any, output: _Output, result: StepResult) -> None:
        details, top_n = result.details.setdefault(output.row, RowDetails()), self._slots.top_n[output.slot]
        if self._backend.facts.is_encoder_decoder:
            # Their input is given, not predicted.
            details.prompt_logprobs = [math.nan] * len(output.positions)
            details.prompt_top = [[] for _ in output.positions if top_n]
            return
        for offset in range(0, len(output.positions), _LOGIT_ROWS):
            positions, first = output.positions[offset : offset + _LOGIT_ROWS], output.first + offset
            logits = self._backend.logits(hidden[first : first + len(positions)])
            if not self._leads:
                continue
            following = self._slots.tokens[output.slot, positions.start + 1 : positions.stop + 1]
            for _, logprob, top, fault in self._backend.sampler.score(logits, following, top_n):
                details.prompt_logprobs.append(logprob)
                if top_n:
                    details.prompt_top.append(top)
                if fault:
                    result.errors[output.row] = _FAULTS[fault]

    def _sample(self, hidden: Any, outputs: list[_Output], masks: dict[int, bytes], result: StepResult) -> None:
        table, prompt_lengths = self._slots.tokens, self._slots.prompt_lengths
        logits = self._backend.logits(hidden[[output.first for output in outputs]])
        tokens = np.zeros(len(outputs), np.uint32)
        if self._leads:
            draws = [
                Draw(slot, table[slot, : positions.stop], int(prompt_lengths[slot]), masks.get(row))
                for row, slot, positions, _ in outputs
            ]
            if self._backend.facts.is_encoder_decoder:
                # Penalties look at the decoder's sequence, which the prompt is no part of.
                draws = [draw._replace(tokens=draw.tokens[draw.prompt_length :], prompt_length=0) for draw in draws]
            outcomes = self._backend.sampler.sample(logits, draws, self._tokenization)
            for output, (token, logprob, top, fault) in zip(outputs, outcomes, strict=True):
                result.tokens.append(token)
                result.logprobs.append(logprob)
                if top:
                    result.details.setdefault(output.row, RowDetails()).top = top
                if fault:
                    result.errors[output.row] = _FAULTS[fault]
            tokens[:] = result.tokens[-len(outputs) :]
        self._backend.broadcast(tokens)
        for output, token in zip(outputs, tokens.tolist(), strict=True):
            table[output.slot, output.positions.stop] = token
