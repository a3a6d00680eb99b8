"""What the runner needs from a model, and the paged cache that it lends one for a forward pass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from text_gen.backends.base import BatchLimits, ModelInfo
from text_gen.backends.torch.adapter_rows import AdapterRows
from text_gen.backends.torch.adapter_slots import AdapterSlots
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.attention.reference import kinds_of_heads
from text_gen.backends.torch.cache import LayerCache, PagedCache, block_items
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.inputs import Inputs
from text_gen.backends.torch.registry import Cases, Kernels, Shapes, has_triton_kernel
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.layers.cache import CacheSpec
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope

# Takes a `ForwardContext` and operands with a row for each token. Returns such rows, in one part or several.
BySequence = Callable[..., list[Tensor]]


@dataclass
class ForwardContext:
    kernels: Kernels
    attention: Attention
    cache: PagedCache
    inputs: Inputs
    # Set in the forward pass of a piecewise graph.
    graph_break: Callable[[Hashable, BySequence, Sequence[Tensor]], Tensor] | None = None
    # Each advances a layer's recurrent state over the accepted drafts, given how many those are in each row.
    on_accept: list[Callable[[Tensor], None]] = field(default_factory=list, init=False)
    # What those keep of each draft until then.
    bytes_per_draft: int = field(default=0, init=False)
    _rotations: dict[Rope, Tensor] = field(default_factory=dict, init=False)

    def attend(
        self, heads: Heads, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """Rotates, caches the keys and values, and attends. All tensors are `(tokens, heads, head_dim)`."""
        cache, table = self.cache.layers[heads], self.rotation(heads.rope) if heads.rope else None
        cache = cache if sinks is None else replace(cache, sinks=sinks)
        group = self.cache.layout.placements[heads.cache].group
        if heads.kv_source:
            queries = _turn(queries, table, cache).to(queries.dtype).contiguous()
        else:
            queries = self.kernels[rotate_and_cache](
                queries, keys, values, table, self.inputs.attention[group][0], cache
            )
        return self.by_sequence(heads, partial(_attend, cache, group), queries)

    def by_sequence(self, layer: Hashable, compute: BySequence, *operands: Tensor) -> Tensor:
        """For work that depends on the sequence that each token belongs to, which a piecewise graph cannot hold."""
        if self.graph_break:
            return self.graph_break(layer, compute, operands)
        parts = compute(self, *operands)
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def rotation(self, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            angles = self.inputs.angles[rope]
            self._rotations[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
        return self._rotations[rope]


def _attend(cache: LayerCache, group: int, context: ForwardContext, queries: Tensor) -> list[Tensor]:
    _, decodes, chunks, images = context.inputs.attention[group]
    first, last = len(decodes.seq_lens) if decodes else 0, len(queries)
    if images:
        images = replace(images, is_causal=not cache.heads.bidirectional_images)
        last -= int(images.query_lens_cpu.sum())
    parts = [context.attention.decode(queries[:first], cache, decodes)] if decodes else []
    parts += [context.attention.prefill(queries[first:last], cache, chunks)] if chunks else []
    return parts + ([context.attention.prefill(queries[last:], cache, images)] if images else [])


class Model(Protocol):
    """One rank's part of a model, with its weights on the device."""

    info: ModelInfo
    dtype: torch.dtype
    shapes: Shapes
    cache_specs: list[CacheSpec]
    # Whether its forward pass can be replayed in a graph.
    can_capture: bool

    def prepare(self, limits: BatchLimits, device: Device) -> AdapterSlots | None:
        """Makes room for the adapters that `limits` asks for. It refuses adapters or images that it cannot take."""

    def hidden(self, context: ForwardContext, logits_indices: Tensor | None) -> Tensor:
        """A row for each of those tokens, or for every token."""

    def logits(self, kernels: Kernels, hidden: Tensor, adapters: AdapterRows | None = None) -> Tensor:
        """For some rows of what `hidden` returned."""


def _test_rotation(tests: SelfTests, kernel: Callable[..., Tensor], heads: Heads, int8: bool = False) -> None:
    counts = [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads]
    queries, keys, values = tests.values(3, sum(counts), heads.head_dim).split_with_sizes(counts, dim=1)
    table = tests.values(3, heads.rope.width, dtype=torch.float32) if heads.rope else None
    arguments = queries, keys, values, table, torch.tensor([9, 2, 15], device=tests.device.where)
    # Two blocks of 8 tokens, each with another layer's part after it.
    memory = tests.values(2, 2, block_items(heads.cache, 8, tests.dtype, int8))
    if int8:
        memory[:, 0].zero_()
    before = memory.clone()
    actual, expected = (LayerCache.over(heads, own[:, 0], int8) for own in (memory, before))
    require_close(kernel(*arguments, actual), rotate_and_cache(*arguments, expected))
    require_close(actual.keys.whole(), expected.keys.whole())
    require_close(actual.values.whole(), expected.values.whole())
    require_close(memory[:, 1], before[:, 1])


def _rotation_cases(shapes: Shapes) -> Cases:
    return [(heads, shapes.int8_cache) for heads in kinds_of_heads(shapes.layers)]


@has_triton_kernel("rotary", _test_rotation, _rotation_cases)
def rotate_and_cache(
    queries: Tensor, keys: Tensor, values: Tensor, table: Tensor | None, slot_mapping: Tensor, cache: LayerCache
) -> Tensor:
    """Returns the queries, rotated and contiguous. `table` has each token's cosines and then its sines."""
    block_size = cache.keys.numbers.shape[1]
    blocks, offsets = slot_mapping // block_size, slot_mapping % block_size
    cache.keys.write(blocks, offsets, _turn(keys, table, cache))
    cache.values.write(blocks, offsets, values)
    return _turn(queries, table, cache).to(queries.dtype).contiguous()


def _turn(x: Tensor, table: Tensor | None, cache: LayerCache) -> Tensor:
    """Queries or keys as attention multiplies them, perhaps in float32."""
    x = x if table is None else _rotate(x, table)
    if cache.hadamard is None:
        return x
    return (x.float().reshape(-1, len(cache.hadamard)) @ cache.hadamard).view(x.shape)


def _rotate(x: Tensor, table: Tensor) -> Tensor:
    cosines, sines = table[:, None].chunk(2, dim=-1)
    half = cosines.shape[-1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cosines - b * sines, b * cosines + a * sines, rest], dim=-1)
