"""Drives an engine as the router does, for checks and timings that need no server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from text_gen.backends.base import Backend
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, Admit, Limits, Step, StepResult
from text_gen.sampling.types import Ids, SamplingParams

GREEDY = SamplingParams()


class Row(NamedTuple):
    slot: int
    start: int
    # Without the drafts.
    tokens: int = 1
    flags: int = SAMPLE
    drafts: Sequence[int] = ()


class Requests:
    """Each slot has blocks of its own, for `length` tokens."""

    def __init__(
        self,
        backend: Backend,
        slots: int,
        length: int,
        step_tokens: int,
        adapter_slots: int = 0,
        max_lora_rank: int = 0,
    ) -> None:
        self._layout = layout = backend.cache_layout
        self._blocks = -(-length // layout.block_size)
        # A small cache has fewer recurrent states than slots.
        blocks = next(own for own in count(slots * self._blocks) if layout.pool_blocks(own, slots)[-1] >= slots)
        longest = min(length, backend.info.context_length)
        limits = Limits(
            slots,
            backend.info.vocab_size,
            longest,
            blocks * layout.block_size,
            step_tokens,
            adapter_slots,
            max_lora_rank,
        )
        self._engine = Engine(backend, limits, [], is_driver=True)
        self._admissions: list[Admit] = []

    def admit(self, slot: int, prompt: Sequence[int], params: SamplingParams = GREEDY, adapter_slot: int = 0) -> None:
        """With the next step."""
        self._admissions.append(Admit(slot, np.array(prompt, np.uint32), len(prompt), params, adapter_slot))

    def launch(self, rows: Sequence[Row], *, may_wait: bool = False) -> Callable[[], StepResult]:
        """Returns what waits for the result. Raises if a step without drafts waits for the GPU before that."""
        admissions, self._admissions = self._admissions, []
        drafts = [token for row in rows for token in row.drafts]
        step = Step(
            admissions,
            _ids([edit for admission in admissions for edit in self._edits(admission.slot)]).reshape(-1, 4),
            _ids([row.slot for row in rows]),
            _ids([row.start for row in rows]),
            _ids([row.tokens + len(row.drafts) for row in rows]),
            bytes(row.flags for row in rows),
            _ids([len(row.drafts) for row in rows] if drafts else []),
            _ids(drafts),
        )
        with nullcontext() if drafts or may_wait else never_waiting():
            return self._engine.launch(step, list)

    def generate(
        self, prompts: Sequence[Sequence[int]], new_tokens: int, params: SamplingParams = GREEDY
    ) -> Iterator[StepResult]:
        """All prompts in one step, and then decodes, with two steps in flight."""
        for slot, prompt in enumerate(prompts):
            self.admit(slot, prompt, params)
        wait = self.launch([Row(slot, 0, len(prompt)) for slot, prompt in enumerate(prompts)])
        for done in range(new_tokens - 1):
            earlier, wait = wait, self.launch([Row(slot, len(prompt) + done) for slot, prompt in enumerate(prompts)])
            yield earlier()
        yield wait()

    def _edits(self, slot: int) -> Iterator[tuple[int, int, int, int]]:
        paged = sum(group.kind != "state" for group in self._layout.groups)
        for index, group in enumerate(self._layout.groups):
            first = (slot * paged + index) * self._blocks
            blocks = [slot] if group.kind == "state" else range(first, first + self._blocks)
            yield from ((slot, index, position, block) for position, block in enumerate(blocks))


@contextmanager
def never_waiting() -> Iterator[None]:
    """Makes torch raise at an operation that waits for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if torch.cuda.is_initialized() else lambda _: None  # type: ignore[no-untyped-call]
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def _ids(values: Sequence[object]) -> Ids:
    return np.array(values, np.uint32)
