"""Proposes the next step's drafts with a draft model or an MTP head, once a step's tokens are known.

Every rank gets the driver's tokens and probabilities, so all of them make the same passes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from text_gen.backends.base import FAILED, Backend, Batch, DraftPass, no_ids
from text_gen.engine.catch_up import CatchUp
from text_gen.engine.messages import Limits, Lookahead, Proposal, Step
from text_gen.engine.slots import Slots, runs
from text_gen.sampling.types import Ids, SampleRequest, Tokenization

# A draft model catches up on at most this many positions in a step, so that no stream waits long for it.
_CATCH_UP_TOKENS = 512


@dataclass
class _Chain:
    """One row's proposal as it grows."""

    lookahead: Lookahead
    slot: int
    # The number of the sequence's own tokens.
    settled: int
    proposal: Proposal = field(default_factory=lambda: Proposal([], []))
    # That all of the proposal is right.
    chance: float = 1.0

    @property
    def length(self) -> int:
        return self.settled + len(self.proposal.tokens)

    def append(self, token: int, probability: float) -> bool:
        """Returns whether a further token is worth its pass."""
        _, most, at_zero, at_one, min_chance = self.lookahead
        self.proposal.tokens.append(token)
        self.proposal.probabilities.append(probability)
        self.chance *= at_zero + (at_one - at_zero) * probability
        return len(self.proposal.tokens) < most and self.chance >= min_chance


class Proposer:
    def __init__(
        self, backend: Backend, slots: Slots, blocks: int, limits: Limits, tokenization: Tokenization, is_driver: bool
    ) -> None:
        """`blocks` is the size of the pool that holds keys and values."""
        assert backend.draft_runner
        self._runner, self._slots, self._step_tokens = backend.draft_runner, slots, limits.step_tokens
        self._tokenization, self._is_driver = tokenization, is_driver
        self._catch_up = None
        if backend.info.draft_source == "DRAFT_MODEL":
            layout = backend.cache_layout
            groups = (layout.placements[spec].group for spec in self._runner.cache_specs)
            self._catch_up = CatchUp(slots.block_tables, groups, blocks, layout.block_size)
        # At each position, an MTP head is given the token after it.
        self._shift = 0 if self._catch_up else 1

    def propose(self, step: Step, batch: Batch, kept: Ids) -> dict[int, Proposal]:
        """Follows every step, of each of whose rows the first `kept` positions hold. The proposals are by row."""
        asked = [
            _Chain(own, int(step.slots[own.row]), int(step.starts[own.row] + kept[own.row]) + 1)
            for own in step.lookaheads
        ]
        chains = [
            own for own in asked if self._slots.tokens[own.slot, own.settled - 1] not in self._tokenization.end_ids
        ]
        if self._catch_up:
            self._catch_up.forget_new_blocks(batch)
            growing = self._start_draft_model(self._catch_up, chains, len(batch.tokens)) if chains else {}
        else:
            growing = self._start_head(step, kept, chains)
        while growing:
            chains = list(growing.values())
            starts = _ids([chain.length - 1 - self._shift for chain in chains])
            slots, counts = _ids([chain.slot for chain in chains]), np.ones_like(starts)
            batch = self._slots.batch(slots, starts, counts, range(len(chains)), shift=self._shift)
            growing = self._extend(chains, batch, _ids(list(growing)))
        return {chain.lookahead.row: chain.proposal for chain in asked if chain.proposal.tokens}

    def _start_draft_model(self, catch_up: CatchUp, chains: list[_Chain], step_tokens: int) -> dict[int, _Chain]:
        by_slot = {chain.slot: chain for chain in chains}
        budget = min(step_tokens + len(chains) + _CATCH_UP_TOKENS, self._step_tokens)
        slots, spans = zip(*catch_up.plan([(chain.slot, chain.settled) for chain in chains], budget), strict=True)
        counts = _ids([len(span) for span in spans])
        ready = [row for row, slot in enumerate(slots) if spans[row].stop == by_slot[slot].settled]
        lasts = counts.cumsum()[ready] - 1
        batch = self._slots.batch(_ids(slots), _ids([span.start for span in spans]), counts, lasts)
        return self._extend([by_slot[slots[row]] for row in ready], batch, no_ids())

    def _start_head(self, step: Step, kept: Ids, chains: list[_Chain]) -> dict[int, _Chain]:
        """It keeps up with every row, since the hidden states are gone after the step."""
        lasts = kept.cumsum()[[chain.lookahead.row for chain in chains]] - 1
        batch = self._slots.batch(step.slots, step.starts, kept, lasts, shift=self._shift)
        return self._extend(chains, batch, runs(step.counts.cumsum() - step.counts, kept))

    def _extend(self, chains: list[_Chain], batch: Batch, previous: Ids) -> dict[int, _Chain]:
        """Adds a token to each, and returns those that go on by their index."""
        table, prompt_lengths = self._slots.tokens, self._slots.prompt_lengths
        requests = [
            SampleRequest(own.slot, table[own.slot, : own.length], int(prompt_lengths[own.slot])) for own in chains
        ]
        settled, growing = [chain.settled for chain in chains], {}
        proposed = self._runner.run(DraftPass(batch, previous, requests, settled, self._tokenization, self._is_driver))
        for index, (chain, token, logprob) in enumerate(zip(chains, *proposed, strict=True)):
            if token != FAILED:
                table[chain.slot, chain.length] = token
                if chain.append(token, math.exp(min(logprob, 0.0))) and token not in self._tokenization.end_ids:
                    growing[index] = chain
        return growing


def _ids(values: Sequence[int]) -> Ids:
    return np.array(values, np.uint32)
