"""Mamba 2 and the gated delta rule, in float32: a token at a time for decodes, and in chunks for prompts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.torch.ops import TorchOps, compute
from text_gen.backends.torch.recurrent import compare_recurrent, run_recurrent
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.spans import Spans
from text_gen.layers.scan import Scan

_CHUNK = 64


class ScanWeights(NamedTuple):
    scan: Scan
    log_decay: Tensor
    step_bias: Tensor
    skip: Tensor | None


class _Tokens(NamedTuple):
    """All are `(tokens, heads, ...)`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor
    gains: Tensor

    @staticmethod
    def of(weights: ScanWeights, qkv: Tensor, steps: Tensor) -> "_Tokens":
        scan, groups = weights.scan, len(weights.scan.groups)
        sizes = [2 * groups * scan.key_dim, scan.num_heads * scan.value_dim]
        shared, values = qkv.float().split_with_sizes(sizes, dim=1)
        shared, steps = shared.view(len(qkv), 2, groups, -1), steps.float().view(len(qkv), -1, scan.num_heads, 1)
        step = functional.softplus(steps[:, 0] + weights.step_bias[:, None]).clamp(scan.least_step, scan.most_step)
        if scan.is_delta_rule:
            shared = shared * (shared.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        heads = torch.arange(scan.num_heads, device=qkv.device) + scan.first_head % scan.heads_per_group
        queries, keys = shared.index_select(2, heads // scan.heads_per_group).unbind(1)
        return _Tokens(
            queries * scan.key_dim**-0.5 if scan.is_delta_rule else queries,
            keys,
            values.view(len(qkv), scan.num_heads, -1),
            -step * weights.log_decay.exp()[:, None],
            steps[:, 1].sigmoid() if scan.is_delta_rule else step,
        )


@compute.register
def _scan(scan: Scan, ops: TorchOps, qkv: Tensor, steps: Tensor) -> Tensor:
    assert ops.context
    vectors = ops.weights.vectors
    weights = ScanWeights(
        scan, vectors[scan.log_decay], vectors[scan.step_bias], vectors[scan.skip] if scan.skip else None
    )
    for_tokens, for_chunks = (partial(ops.kernels[own], weights) for own in (scan_tokens, scan_chunks))
    return run_recurrent(ops.context, scan.cache, for_tokens, for_chunks, _like_output(scan, qkv), qkv, steps)


def _like_output(scan: Scan, qkv: Tensor) -> Tensor:
    """In float32, since nothing bounds it before its norm."""
    return qkv.new_empty(0, scan.num_heads * scan.value_dim, dtype=torch.float32)


def _test(tests: SelfTests, kernel: Callable[..., None], scan: Scan, counts: tuple[int, int]) -> None:
    log_decay, step_bias, skip = (tests.values(scan.num_heads, dtype=torch.float32) for _ in range(3))
    # Slow decays, so that an error in the state shows in later tokens.
    weights = ScanWeights(scan, log_decay - 2, step_bias, skip if scan.skip else None)
    qkv = tests.values(sum(counts), 2 * len(scan.groups) * scan.key_dim + scan.num_heads * scan.value_dim)
    steps = tests.values(sum(counts), scan.num_heads * (1 + scan.is_delta_rule), dtype=torch.float32)
    kernels = [partial(own, weights) for own in (kernel, scan_tokens)]
    compare_recurrent(tests, kernels, counts, _state_values(scan), _like_output(scan, qkv), qkv, steps)


def _cases(counts: tuple[int, int], shapes: Shapes) -> Cases:
    scans = [own for own in shapes.operations if isinstance(own, Scan) and own.num_heads]
    kinds = one_of_each(scans, lambda own: (own.num_heads, own.key_dim, own.value_dim, own.is_delta_rule))
    return [(own, counts) for own in kinds]


@has_triton_kernel("scan", _test, partial(_cases, (1, 3)))
def scan_tokens(weights: ScanWeights, spans: Spans, states: Tensor, out: Tensor, qkv: Tensor, steps: Tensor) -> None:
    """The recurrence as it is defined, on all spans at once."""
    state = _read(weights.scan, spans, states)
    for offset in range(spans.longest):
        is_live, rows = offset < spans.counts, (spans.starts + offset).clamp(max=len(qkv) - 1)
        own = _Tokens.of(weights, qkv.index_select(0, rows), steps.index_select(0, rows))
        new = state * own.log_decays.exp()[..., None]
        update = own.values - (own.keys[..., None] * new).sum(2) if weights.scan.is_delta_rule else own.values
        new.addcmul_(own.keys[..., None], (own.gains * update)[:, :, None])
        read = _with_skip(weights, (own.queries[..., None] * new).sum(2), own.values)
        out.index_copy_(0, rows.masked_fill(~is_live, len(qkv)), read)
        state.copy_(torch.where(is_live[:, None, None, None], new, state))
    spans.write(states, state)


# With three chunks, the kernel reuses a stage of its pipeline.
@has_triton_kernel("chunked_scan", _test, partial(_cases, (2 * _CHUNK + 6, 2)), takes_specs=True)
def scan_chunks(weights: ScanWeights, spans: Spans, states: Tensor, out: Tensor, qkv: Tensor, steps: Tensor) -> None:
    """The same by matrix products: tokens attend to each other inside a chunk, and the state moves once for each."""
    for span in spans.each():
        [state] = _read(weights.scan, span, states)
        first, end = int(span.starts_cpu[0]), int(span.starts_cpu[0]) + span.longest
        for rows in (slice(start, min(start + _CHUNK, end)) for start in range(first, end, _CHUNK)):
            own = _Tokens.of(weights, qkv[rows], steps[rows])
            queries, keys, values, log_decays, gains = (part.transpose(0, 1) for part in own)
            # The decay from token j to token i. A difference of two running sums would lose its small terms.
            between = log_decays.expand(-1, -1, len(own.keys)).tril(-1).cumsum(1).exp().tril()
            so_far = log_decays.cumsum(1).exp()
            if weights.scan.is_delta_rule:
                # Each update takes away what the earlier ones left under its key, which makes a triangular system.
                overlaps, wanted = gains * between * (keys @ keys.mT), gains * (values - so_far * (keys @ state))
                updates = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
            else:
                updates = gains * values
            read = so_far * (queries @ state) + (between * (queries @ keys.mT)) @ updates
            out[rows].copy_(_with_skip(weights, read.transpose(0, 1), own.values))
            state.copy_(so_far[:, -1:] * state + keys.mT @ (between[:, -1, :, None] * updates))
        span.write(states, state[None])


def _state_values(scan: Scan) -> int:
    """Only the CPU's kernel pads a state, so what follows these is unused."""
    return scan.num_heads * scan.key_dim * scan.value_dim


def _read(scan: Scan, spans: Spans, states: Tensor) -> Tensor:
    return spans.read(states[:, : _state_values(scan)]).view(len(spans), scan.num_heads, scan.key_dim, scan.value_dim)


def _with_skip(weights: ScanWeights, read: Tensor, values: Tensor) -> Tensor:
    return (read if weights.skip is None else read + weights.skip[:, None] * values).flatten(1)
