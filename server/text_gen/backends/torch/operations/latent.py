"""Multi-head latent attention. A position's latent and rope key are the key of every head, and its latent the value."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from text_gen.backends.torch.attention.reference import SELF_TEST_BATCHES
from text_gen.backends.torch.cache import LatentCache, block_items
from text_gen.backends.torch.inputs import AttentionMetadata, live_blocks
from text_gen.backends.torch.ops import Rows, TorchOps, compute
from text_gen.backends.torch.registry import Cases, Shapes, has_triton_kernel, one_of_each
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.latent import HeadLinear, LatentHeads

# The most scores, sums or gathered values that the reference holds at once, unless one block of each row is more.
MOST_VALUES = 1 << 23


@compute.register
def _multiply_heads(linear: HeadLinear, ops: TorchOps, x: Tensor) -> Tensor:
    if not linear.matrices:
        return x
    stack = ops.weights.head_stacks[linear]
    out = x.new_empty(len(x), *stack.shape[:2])
    torch.bmm(x.view(len(x), len(stack), -1).transpose(0, 1), stack.transpose(1, 2), out=out.transpose(0, 1))
    return ops.adapt(out.flatten(1), x, linear)


@compute.register
def _attend(
    heads: LatentHeads, ops: TorchOps, queries: Tensor, rope_queries: Tensor, keys: Tensor, rotation: Tensor
) -> Tensor:
    assert ops.context
    if not heads.num_heads:
        return queries
    layout, cache = ops.context.cache.layout, ops.context.cache.latents[heads.cache]
    slot_mapping, decodes, chunks, _ = ops.context.inputs.attention[layout.placements[heads.cache].group]
    shape = len(keys), heads.num_heads, -1
    latents, rope_keys = keys[:, None].split_with_sizes([heads.latent_dim, heads.rope_dim], dim=2)
    parts = queries.view(shape), rope_queries.view(shape), ops.norm(Rows(latents), heads.norm).values, rope_keys
    queries = ops.kernels[rotate_and_cache_latents](*parts, rotation, slot_mapping, cache, heads)
    count = len(decodes.seq_lens) if decodes else 0
    runs = (queries[:count], decodes), (queries[count:], chunks)
    outs = [ops.kernels[attend_latents](own, cache, metadata, heads) for own, metadata in runs if metadata]
    return (torch.cat(outs) if len(outs) > 1 else outs[0]).flatten(1)


def _kinds(shapes: Shapes) -> Iterable[LatentHeads]:
    layers = [own for own in shapes.operations if isinstance(own, LatentHeads) and own.num_heads]
    return one_of_each(layers, lambda own: (own.num_heads, own.latent_dim, own.rope_dim, own.interleaved))


def _test_rotation(tests: SelfTests, kernel: Callable[..., Tensor], heads: LatentHeads, int8: bool = False) -> None:
    latent, rope, count = heads.latent_dim, heads.rope_dim, heads.num_heads
    queries = tests.values(3, count, latent), tests.values(3, count, rope)
    keys = tests.values(3, 1, latent), tests.values(3, 1, latent + rope)[..., latent:]
    parts = (
        *queries,
        *keys,
        tests.values(3, rope, dtype=torch.float32),
        torch.tensor([9, 2, 15], device=tests.device.where),
    )
    # Two blocks of 8 tokens, each with another layer's part after it.
    memory = tests.values(2, 2, block_items(heads.cache, 8, tests.dtype, int8))
    if int8:
        memory[:, 0].zero_()
    before = memory.clone()
    actual, expected = (LatentCache.over(heads.cache, own[:, 0], int8) for own in (memory, before))
    require_close(kernel(*parts, actual, heads), rotate_and_cache_latents(*parts, expected, heads))
    for written, wanted in zip(actual, expected, strict=True):
        require_close(written.whole(), wanted.whole())
    require_close(memory[:, 1], before[:, 1])


@has_triton_kernel("latent", _test_rotation, lambda shapes: [(heads, shapes.int8_cache) for heads in _kinds(shapes)])
def rotate_and_cache_latents(
    queries: Tensor,
    rope_queries: Tensor,
    latents: Tensor,
    rope_keys: Tensor,
    rotation: Tensor,
    slot_mapping: Tensor,
    cache: LatentCache,
    heads: LatentHeads,
) -> Tensor:
    """Returns each query with its rotated part after it.

    The first four are `(tokens, heads or 1, width)`, and all but `rope_keys` are contiguous.
    """
    block_size = cache.latents.numbers.shape[1]
    blocks, offsets = slot_mapping // block_size, slot_mapping % block_size
    cache.latents.write(blocks, offsets, latents)
    cache.rope_keys.write(blocks, offsets, _rotate(heads, rope_keys, rotation))
    return torch.cat([queries, _rotate(heads, rope_queries, rotation)], 2)


def _rotate(heads: LatentHeads, x: Tensor, rotation: Tensor) -> Tensor:
    """The halves of the result are the first and the second of each pair, for queries and keys alike."""
    cosines, sines = rotation[:, None].chunk(2, dim=-1)
    a, b = (x[..., ::2], x[..., 1::2]) if heads.interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * cosines - b * sines, b * cosines + a * sines], dim=-1).to(x.dtype)


def _test_attention(
    tests: SelfTests,
    kernel: Callable[..., Tensor],
    heads: LatentHeads,
    counts: Sequence[int],
    lengths: Sequence[int],
    int8: bool = False,
) -> None:
    """Of the last `counts` positions of sequences in scattered pages. The rest of the cache is NaN."""
    page, where, width, expected = 32, tests.device.where, heads.cache.width, []
    tables = tests.random.permutation(len(lengths) * -(-max(lengths) // page)).reshape(len(lengths), -1)
    shape = tables.size, 2, block_items(heads.cache, page, tests.dtype, int8)
    cache = LatentCache.over(heads.cache, torch.full(shape, torch.nan, dtype=tests.dtype, device=where)[:, 1], int8)
    # Scores are then near 1 at any scale. Large ones would magnify harmless roundings.
    queries = tests.values(sum(counts), heads.num_heads, width) / (heads.scale * width**0.5)
    for table, own, length in zip(tables, queries.split_with_sizes(list(counts)), lengths, strict=True):
        positions = torch.arange(length, device=where)
        slots = torch.from_numpy(table).to(where)[positions // page], positions % page
        for part in cache:
            part.write(*slots, tests.values(length, *part.numbers.shape[2:]))
        keys = _read(cache, *slots)
        scores = own.float() @ keys.T * heads.scale
        weights = scores.masked_fill(positions > positions[-len(own) :, None, None], -torch.inf).softmax(-1)
        expected.append(weights @ keys[:, : heads.latent_dim])
    staging, query_lens = StagingBuffer(), np.array(counts)
    live = live_blocks(tables, np.arange(len(tables)), query_lens, np.array(lengths), None, page)
    metadata = AttentionMetadata.stage(staging, query_lens, *live)
    staging.send(tests.device)
    require_close(kernel(queries, cache, metadata(), heads), torch.cat(expected).to(tests.dtype))


def _attention_cases(shapes: Shapes) -> Cases:
    return [(heads, *batch, shapes.int8_cache) for heads in _kinds(shapes) for batch in SELF_TEST_BATCHES]


@has_triton_kernel("latent", _test_attention, _attention_cases, takes_specs=True)
def attend_latents(queries: Tensor, cache: LatentCache, metadata: AttentionMetadata, heads: LatentHeads) -> Tensor:
    """`queries` are contiguous `(tokens, heads, latent_dim + rope_dim)`, for positions that are already cached."""
    tables, block_size = metadata.block_tables, cache.latents.numbers.shape[1]
    if metadata.max_query_len == 1:
        # Over the whole width of the tables, since a graph cannot follow the lengths.
        return _attend_in_stretches(queries[:, None], metadata.seq_lens[:, None] - 1, cache, tables, heads)[:, 0]
    parts, most = [], max(MOST_VALUES // (heads.num_heads * heads.cache.width), 1)
    for row, own in enumerate(queries.split_with_sizes(metadata.query_lens_cpu.tolist())):
        end = int(metadata.seq_lens_cpu[row]) - len(own)
        for some in torch.split(own, most):
            end += len(some)
            positions = torch.arange(end - len(some), end, device=queries.device)
            table = tables[row : row + 1, : -(-end // block_size)]
            parts.append(_attend_in_stretches(some[None], positions[None], cache, table, heads)[0])
    return torch.cat(parts)


def _read(cache: LatentCache, blocks: Tensor, offsets: Tensor) -> Tensor:
    """Each latent with its rope key after it, in float32."""
    return torch.cat([part.read(blocks, offsets) for part in cache], -1).squeeze(-2).float()


def _attend_in_stretches(
    queries: Tensor, positions: Tensor, cache: LatentCache, tables: Tensor, heads: LatentHeads
) -> Tensor:
    """With an online softmax. `queries` are `(rows, count, heads, width)`, at `positions` of `(rows, count)`."""
    (rows, count, _, width), block_size = queries.shape, cache.latents.numbers.shape[1]
    pairs, last = queries.flatten(1, 2).float() * heads.scale, positions[:, -1:]
    positions = positions[:, :, None].expand(-1, -1, heads.num_heads).flatten(1)[:, :, None]
    # Finite, so that a stretch in which a query sees no key gives zeros and not NaN.
    peak = pairs.new_full((rows, count * heads.num_heads, 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(peak), pairs.new_zeros(rows, count * heads.num_heads, heads.latent_dim)
    end, stretch = tables.shape[1] * block_size, max(MOST_VALUES // (rows * max(width, pairs.shape[1])), block_size)
    for start in range(0, end, stretch):
        seen = torch.arange(start, min(start + stretch, end), device=queries.device)
        # A short row is padded with its own last key, and never with what another request left in a page.
        own = torch.minimum(seen, last)
        keys = _read(cache, tables.gather(1, own // block_size), own % block_size)
        scores = (pairs @ keys.transpose(1, 2)).masked_fill_(seen > positions, -torch.inf)
        earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, fade = scores.sub_(peak).exp_(), (earlier - peak).exp_()
        total = total * fade + weights.sum(-1, keepdim=True)
        mixed = torch.baddbmm(mixed * fade, weights, keys[..., : heads.latent_dim])
    return (mixed / total).to(queries.dtype).view(rows, count, heads.num_heads, -1)
