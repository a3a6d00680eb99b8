"""Turns a step into a back end's input, and the back end's output into the step's result."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from text_gen.backends.base import Backend, BatchLimits, ScoreRequest, StepInput, StepOutput
from text_gen.engine.cache_size import count_blocks
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits, RowDetails, Step, StepResult
from text_gen.engine.slots import Slots
from text_gen.sampling.types import Fault, SampleRequest, Tokenization

_FAULTS: dict[Fault, str] = {
    "not_finite": "the model produced non-finite values (NaN or infinity), which is what an overflow of float16 does; "
    "restart with another --dtype, such as float32",
    "nothing_allowed": "the request's constraints allow no next token, since its grammar, `allowed_token_ids`, "
    "`bad_words` and minimum length together bar every one; loosen whichever of them it has",
}


class _Plan(NamedTuple):
    # The batch's tokens whose logits are needed.
    logits_indices: list[int]
    # Both by row.
    score_requests: dict[int, ScoreRequest]
    sample_requests: dict[int, SampleRequest]
    sample_indices: list[int]


class Engine:
    def __init__(self, backend: Backend, limits: Limits, end_ids: Sequence[int], *, is_driver: bool) -> None:
        """Only the driver, which is rank 0, samples, and only its results hold anything."""
        max_length = limits.max_total_tokens or backend.info.context_length
        backend.prepare(BatchLimits(limits.slots, limits.step_tokens, max_length))
        self.blocks = backend.agree_on(count_blocks(backend, limits, max_length))
        backend.allocate(self.blocks)
        self._backend, self._leads = backend, is_driver
        block_size = backend.info.block_size
        self._slots = Slots(limits.slots, min(max_length, self.blocks * block_size), block_size)
        self._tokenization = Tokenization(limits.tokenizer_size, end_ids)

    def launch(self, step: Step, receive_masks: Callable[[], Sequence[bytes]]) -> Callable[[], StepResult]:
        """Returns what waits for the result. That reads no slot, so later steps may be launched before it is called."""
        for admit in step.admissions:
            self._slots.admit(admit)
            self._backend.admit(admit.slot, admit.params)
        self._slots.edit_block_tables(step.block_edits)

        plan = self._plan(step)
        score_requests, sample_requests = list(plan.score_requests.values()), list(plan.sample_requests.values())
        if self._backend.info.is_encoder_decoder:
            # Their input is given, not predicted, and no part of the sequence that penalties look at.
            score_requests = []
            sample_requests = [
                request._replace(tokens=request.tokens[request.prompt_length :], prompt_length=0)
                for request in sample_requests
            ]
        batch, masks = self._slots.batch(step, plan.logits_indices), self._masks(step, receive_masks)
        step_input = StepInput(
            batch, score_requests, sample_requests, plan.sample_indices, self._tokenization, masks, self._leads
        )
        tokens, wait = self._backend.launch(step_input)
        for request, token in zip(plan.sample_requests.values(), tokens, strict=True):
            self._slots.tokens[request.slot, len(request.tokens)] = token
        return lambda: self._result(plan, wait())

    def _plan(self, step: Step) -> _Plan:
        plan, offset, table = _Plan([], {}, {}, []), 0, self._slots.tokens
        rows = zip(step.slots.tolist(), step.starts.tolist(), step.counts.tolist(), step.flags, strict=True)
        for row, (slot, start, count, flags) in enumerate(rows):
            end, prompt_length = start + count, int(self._slots.prompt_lengths[slot])
            if flags & SCORE and len(following := table[slot, start + 1 : min(end + 1, prompt_length)]):
                plan.score_requests[row] = ScoreRequest(len(plan.logits_indices), following, self._slots.top_n[slot])
                plan.logits_indices.extend(range(offset, offset + len(following)))
            offset += count
            if flags & SAMPLE:
                plan.sample_requests[row] = SampleRequest(slot, table[slot, :end], prompt_length)
                plan.sample_indices.append(len(plan.logits_indices))
                plan.logits_indices.append(offset - 1)
        return plan

    @staticmethod
    def _masks(step: Step, receive: Callable[[], Sequence[bytes]]) -> Callable[[], Mapping[int, bytes]]:
        slots = [int(step.slots[row]) for row, flags in enumerate(step.flags) if flags & MASKED]
        return cache(lambda: dict(zip(slots, receive(), strict=True))) if slots else dict

    def _result(self, plan: _Plan, output: StepOutput) -> StepResult:
        result, scores = StepResult(device_nanoseconds=output.device_nanoseconds), iter(output.scores)
        if not self._leads:
            return result
        for row, (_, following, top_n) in plan.score_requests.items():
            scored = list(islice(scores, len(following)))
            if self._backend.info.is_encoder_decoder:
                scored = [(token, math.nan, [], None) for token in following.tolist()]
            details = result.details[row] = RowDetails()
            for _, logprob, top, fault in scored:
                details.prompt_logprobs.append(logprob)
                if top_n:
                    details.prompt_top.append(top)
                if fault:
                    _fail_row(result, row, fault)
        for row, (token, logprob, top, fault) in zip(plan.sample_requests, output.samples, strict=True):
            result.tokens.append(token)
            result.logprobs.append(logprob)
            if top:
                result.details.setdefault(row, RowDetails()).top = top
            if fault:
                _fail_row(result, row, fault)
        return result


def _fail_row(result: StepResult, row: int, fault: Fault) -> None:
    result.errors[row] = _FAULTS[fault]
    if fault == "not_finite":
        result.spoiled.add(row)
