"""Turns a step into a back end's input, and the back end's output into the step's result."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from text_gen.backends.base import FAILED, Backend, Batch, BatchLimits, ScoreRequest, StepInput, StepOutput
from text_gen.engine.cache_size import count_blocks
from text_gen.engine.drafts import count_yielded
from text_gen.engine.messages import MASKED, SAMPLE, SCORE, Limits, RowDetails, Step, StepResult
from text_gen.engine.proposer import Proposer
from text_gen.engine.slots import Slots
from text_gen.sampling.types import Fault, Ids, SampleRequest, Tokenization

_FAULTS: dict[Fault, str] = {
    "not_finite": "the model produced non-finite values (NaN or infinity), which is what an overflow of float16 does; "
    "restart with another --dtype, such as float32. If that does not help, the weights are damaged; download them "
    "again",
    "nothing_allowed": "the request's constraints allow no next token, since its grammar, `allowed_token_ids`, "
    "`bad_words` and minimum length together bar every one; loosen whichever of them it has",
}

# The router has had the results of all earlier steps, so their tokens can be read with no wait.
_STEPS_IN_FLIGHT = 2


class _Plan(NamedTuple):
    # The batch's tokens whose logits are needed.
    logits_indices: list[int]
    # By row.
    score_requests: dict[int, ScoreRequest]
    sample_requests: list[SampleRequest]
    sample_indices: list[int]
    # For each row that samples, its indices in `sample_requests`.
    sampled_rows: dict[int, range]


class Engine:
    def __init__(self, backend: Backend, limits: Limits, end_ids: Sequence[int], *, is_driver: bool) -> None:
        """Only the driver, which is rank 0, samples, and only its results hold anything."""
        max_length = limits.max_total_tokens or backend.info.context_length
        adapters, row_width = (
            (limits.adapter_slots, limits.max_lora_rank),
            limits.images.row_width if limits.images else 0,
        )
        backend.prepare(BatchLimits(limits.slots, limits.step_tokens, max_length, *adapters, row_width))
        layout, blocks = backend.cache_layout, backend.agree_on(count_blocks(backend, limits, max_length))
        self.cache_layout, self.pool_blocks = layout, layout.pool_blocks(blocks, limits.slots)
        backend.allocate(self.pool_blocks)
        self._backend, self._is_driver, self._image_inputs = backend, is_driver, limits.images
        self._slots = Slots(limits.slots, layout.longest(blocks, max_length), layout)
        self._tokenization = Tokenization(limits.tokenizer_size, end_ids)
        self._proposer = None
        if backend.draft_runner:
            self._proposer = Proposer(backend, self._slots, self.pool_blocks[0], limits, self._tokenization, is_driver)

    def launch(self, step: Step, receive_masks: Callable[[], Sequence[bytes]]) -> Callable[[], StepResult]:
        """Returns what waits for the result. That reads no slot, so later steps may be launched before it is called."""
        for admit in step.admissions:
            self._slots.admit(admit)
            self._backend.admit(admit.slot, admit.params)
        self._slots.edit_block_tables(step.block_edits)
        if len(step.draft_counts):
            self._slots.write_drafts(step)
        if len(step.restores):
            self._backend.copy_states(step.restores)

        plan = self._plan(step)
        score_requests, sample_requests = list(plan.score_requests.values()), plan.sample_requests
        if self._backend.info.is_encoder_decoder:
            # Their input is given, not predicted, and no part of the sequence that penalties look at.
            score_requests = []
            sample_requests = [
                request._replace(tokens=request.tokens[request.prompt_length :], prompt_length=0)
                for request in sample_requests
            ]
        batch = self._slots.batch(step.slots, step.starts, step.counts, plan.logits_indices, step.draft_counts)
        if step.image_embeddings is not None and step.image_embeddings.size:
            assert self._image_inputs
            batch = self._slots.images.attach(batch, step.image_embeddings, self._image_inputs)
        masks = self._masks(step, plan, receive_masks)
        step_input = StepInput(
            batch, score_requests, sample_requests, plan.sample_indices, self._tokenization, masks, self._is_driver
        )
        tokens, wait, read_tokens = self._backend.launch(step_input)
        counts, kept = self._keep_tokens(plan, tokens), step.counts
        if len(step.draft_counts):
            accepted = np.zeros_like(step.draft_counts)
            accepted[list(plan.sampled_rows)] = [count - 1 for count in counts]
            self._backend.accept_drafts(accepted)
            kept = step.counts - step.draft_counts + accepted
        if len(step.snapshots):
            self._backend.copy_states(step.snapshots)
        if read_tokens:
            self._slots.expect([(request.slot, len(request.tokens)) for request in sample_requests], read_tokens)
        ahead = self._look_ahead(self._proposer, step, batch, kept) if self._proposer else StepResult()
        return lambda: self._result(ahead, plan, counts, wait())

    def _look_ahead(self, proposer: Proposer, step: Step, batch: Batch, kept: Ids) -> StepResult:
        self._slots.fill_in(but_last=0 if step.lookaheads else _STEPS_IN_FLIGHT)
        began = time.perf_counter_ns()
        proposals = proposer.propose(step, batch, kept)
        took = time.perf_counter_ns() - began if step.lookaheads else 0
        return StepResult(proposals=proposals, lookahead_nanoseconds=took)

    def _plan(self, step: Step) -> _Plan:
        plan, offset, table = _Plan([], {}, [], [], {}), 0, self._slots.tokens
        rows = zip(step.slots.tolist(), step.starts.tolist(), step.counts.tolist(), step.flags, strict=True)
        draft_counts = step.draft_counts.tolist()
        for row, (slot, start, count, flags) in enumerate(rows):
            end, prompt_length = start + count, int(self._slots.prompt_lengths[slot])
            if flags & SCORE and len(following := table[slot, start + 1 : min(end + 1, prompt_length)]):
                plan.score_requests[row] = ScoreRequest(len(plan.logits_indices), following, self._slots.top_n[slot])
                plan.logits_indices.extend(range(offset, offset + len(following)))
            offset += count
            if flags & SAMPLE:
                drafts, first = draft_counts[row] if draft_counts else 0, len(plan.sample_requests)
                plan.sampled_rows[row] = range(first, first + drafts + 1)
                # Each position is sampled as if the drafts before it were output already.
                for length in range(end - drafts, end + 1):
                    draft = int(table[slot, length]) if length < end else None
                    plan.sample_requests.append(SampleRequest(slot, table[slot, :length], prompt_length, None, draft))
                    plan.sample_indices.append(len(plan.logits_indices))
                    plan.logits_indices.append(offset - 1 - (end - length))
        return plan

    @staticmethod
    def _masks(step: Step, plan: _Plan, receive: Callable[[], Sequence[bytes]]) -> Callable[[], Mapping[int, bytes]]:
        masked = [index for row, own in plan.sampled_rows.items() if step.flags[row] & MASKED for index in own]
        return cache(lambda: dict(zip(masked, receive(), strict=True))) if masked else dict

    def _keep_tokens(self, plan: _Plan, tokens: Sequence[int]) -> list[int]:
        """Appends what each sampled row yields to its slot, and returns how many tokens that is."""
        counts = []
        for own in plan.sampled_rows.values():
            counts.append(count := count_yielded(plan.sample_requests, tokens, own) if len(own) > 1 else 1)
            last, token = plan.sample_requests[own[count - 1]], tokens[own[count - 1]]
            # A step that is already on its way may run a failed row again, so its token must have an embedding.
            self._slots.tokens[last.slot, len(last.tokens)] = 0 if token == FAILED else token
        return counts

    def _result(self, ahead: StepResult, plan: _Plan, counts: list[int], output: StepOutput) -> StepResult:
        took = output.device_nanoseconds and output.device_nanoseconds + ahead.lookahead_nanoseconds
        result = StepResult(
            proposals=ahead.proposals, lookahead_nanoseconds=ahead.lookahead_nanoseconds, device_nanoseconds=took
        )
        scores = iter(output.scores)
        if not self._is_driver:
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
        for (row, own), count in zip(plan.sampled_rows.items(), counts, strict=True):
            # A failed row has one entry.
            count = 1 if row in result.errors else count
            for token, logprob, top, fault in output.samples[own.start : own.start + count]:
                result.tokens.append(token)
                result.logprobs.append(logprob)
                if top:
                    result.details.setdefault(row, RowDetails()).top.append(top)
                if fault:
                    _fail_row(result, row, fault)
            if len(plan.sample_requests) > len(counts):
                result.token_counts.append(count)
        return result


def _fail_row(result: StepResult, row: int, fault: Fault) -> None:
    result.errors[row] = _FAULTS[fault]
    if fault == "not_finite":
        result.spoiled.add(row)
