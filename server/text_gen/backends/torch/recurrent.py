"""What recurrent operations share: the order in which a step's tokens go through a kernel, and its self-test.

A state cannot be cut back. So drafts are run without writing it, and the accepted ones are run again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from text_gen.backends.torch.forward import ForwardContext
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.spans import Spans
from text_gen.layers.cache import StateSpec

# Takes spans, the states by block, the output and the operands. It writes the spans' rows of the output, and may write
# anything to one more row at its end.
Kernel = Callable[..., None]


def run_recurrent(
    context: ForwardContext, spec: StateSpec, for_tokens: Kernel, for_chunks: Kernel, like: Tensor, *operands: Tensor
) -> Tensor:
    """`for_tokens` gets decodes and drafts. The output has the width and the type of `like`."""
    assert context.inputs.state
    decodes, chunks, drafts, draft_tokens, draft_rows = context.inputs.state
    states, out = context.cache.view(spec), like.new_empty(len(operands[0]) + 1, like.shape[-1])
    if not like.shape[-1]:
        return out[:-1]
    for kernel, spans in ((for_tokens, decodes), (for_chunks, chunks)):
        if spans:
            kernel(spans, states, out, *operands)
    context.bytes_per_draft += sum(operand.nbytes // len(operand) for operand in operands)
    if drafts:
        held = [operand.index_select(0, draft_tokens) for operand in operands]
        # Every layer's `accept` lives until the step is verified, so it keeps no output.
        new_output = partial(torch.empty, len(draft_tokens) + 1, out.shape[1], dtype=out.dtype, device=out.device)
        for_tokens(replace(drafts, advances=False), states, own := new_output(), *held)
        out.index_copy_(0, draft_tokens, own[:-1])

        def accept(counts: Tensor) -> None:
            for_tokens(replace(drafts, counts=counts.index_select(0, draft_rows)), states, new_output(), *held)

        context.on_accept.append(accept)
    return out[:-1]


def compare_recurrent(
    tests: SelfTests,
    kernels: Sequence[Kernel],
    counts: Sequence[int],
    state_values: int,
    like: Tensor,
    *operands: Tensor,
) -> None:
    """A kernel and its reference on two spans: one that goes on, and a new one in a block that holds NaN."""
    starts = np.array([counts[1], 0])
    blocks, is_new, *places = (torch.tensor(own, device=tests.device.where) for own in ([2, 0], [0, 1], starts, counts))
    spans = Spans(blocks, is_new, places[0], places[1], starts, np.array(counts))
    # Another layer's part follows in each block.
    before = tests.values(3, state_values + 16, dtype=torch.float32)
    before[0, :state_values] = torch.nan
    for advances in (True, False):
        results = [(before.clone(), like.new_zeros(sum(counts) + 1, like.shape[-1])) for _ in kernels]
        for kernel, (pool, out) in zip(kernels, results, strict=True):
            kernel(replace(spans, advances=advances), pool[:, :state_values], out, *operands)
        require_close(results[0][1][:-1], results[1][1][:-1])
        require_close(results[0][0], results[1][0])
