"""The memory that a model takes, the host's and each GPU's apart, by the same rules as the back ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from text_gen import gpus, host
from text_gen.backends.cpu.cache import BLOCK_SIZE, cpu_cache_layout, cpu_dtype
from text_gen.check.needs import Needs
from text_gen.checkpoint.config import LARGEST_COUNT
from text_gen.checkpoint.tensors import item_bytes
from text_gen.gpus import Gpu, Software
from text_gen.layers.cache import CacheFormat, CacheLayout, blocks_within
from text_gen.options import CheckOptions

# What a shard's process takes before it has any weights. These err on the low side, so as to refuse nothing that fits.
_RUNTIME = 50 << 20
_RUNTIME_WITH_TORCH = 300 << 20
_RUNTIME_ON_GPU = 300 << 20


@dataclass(frozen=True)
class Machine:
    memory: int
    # None if they cannot be asked.
    gpus: list[Gpu] | None = None
    software: Software | None = None
    shared_memory: int = 1 << 30

    @staticmethod
    def here(*, on_gpu: bool) -> "Machine":
        memory = host.available_memory()
        return Machine(memory, gpus.visible(), gpus.software(), host.shared_memory()) if on_gpu else Machine(memory)


@dataclass(frozen=True)
class Memory:
    """That of the host or of one GPU."""

    name: str
    available: int
    # Without the cache.
    needed: int
    # Of the ranks that keep their cache here.
    caches: Sequence[CacheLayout] = ()

    def room_in_blocks(self, slots: int, limit: int, part: int = 1) -> int:
        """The largest cache, up to `limit`, that fits one `part`th of what is left."""
        left = max(0, self.available - self.needed) // part
        return blocks_within(left, self.caches, slots, limit)


@dataclass(frozen=True)
class Footprint:
    dtype: str
    # These three are by rank.
    weight_bytes: list[int]
    adapter_bytes: list[int]
    caches: list[CacheLayout]
    slots: int
    # The size of the cache, as `CacheLayout` counts it.
    blocks: int
    memories: list[Memory]

    @property
    def cache_tokens(self) -> int:
        return self.blocks * BLOCK_SIZE

    def longest(self, limit: int) -> int:
        return self.caches[0].longest(self.blocks, limit)

    def cache_bytes_in(self, memory: Memory) -> int:
        return sum(cache.total_bytes(self.blocks, self.slots) for cache in memory.caches)

    def shortfall(self, memory: Memory) -> int:
        return memory.needed + self.cache_bytes_in(memory) - memory.available

    def overflowing(self) -> list[Memory]:
        return [memory for memory in self.memories if self.shortfall(memory) > 0]

    def most_cache_tokens(self) -> int:
        return (
            min(memory.room_in_blocks(self.slots, LARGEST_COUNT // BLOCK_SIZE) for memory in self.memories) * BLOCK_SIZE
        )


def footprint(needs: Needs, options: CheckOptions, machine: Machine) -> Footprint:
    dtype, weight_item = weight_types(needs, options, machine)
    shares, on_kernels = needs.shares(options.shards, options.quantize), needs.is_native and not options.on_gpu
    weights = [round(share.parameters * weight_item) + share.quantized_bytes for share in shares]
    if on_kernels:
        extra = (round(share.widened_parameters * (4 - weight_item)) for share in shares)
        weights = [own + more for own, more in zip(weights, extra, strict=True)]
        cache_dtype = options.kv_cache_dtype or cpu_dtype(options.dtype, needs_float32=shares[0].needs_float32)
        caches = [cpu_cache_layout(share.cache, cache_dtype) for share in shares]
        is_exact = options.dtype == "float32" or shares[0].needs_float32
        adapters = needs.adapter_bytes(options, 4 if is_exact else item_bytes(dtype))
    else:
        extra = (round(share.exact_parameters * (4 - weight_item)) for share in shares)
        weights = [own + more for own, more in zip(weights, extra, strict=True)]
        # A GPU's block size depends on the attention that its shard chooses, and changes only the rounding.
        form = CacheFormat.of_torch(BLOCK_SIZE, item_bytes(dtype), int8=options.int8_cache)
        caches = [CacheLayout.of(share.cache, form) for share in shares]
        adapters = needs.adapter_bytes(options, item_bytes(dtype))
    runtime = options.shards * (_RUNTIME if on_kernels else _RUNTIME_WITH_TORCH)
    staged = options.shards * round(needs.staged * weight_item)
    if options.on_gpu:
        held = [_RUNTIME_ON_GPU + own + more for own, more in zip(weights, adapters, strict=True)]
        held[0] += needs.tower.nbytes(dtype) if needs.tower and options.max_images else 0
        memories = [Memory("the host", machine.memory, runtime + staged)] + [
            Memory(f"GPU {rank}", _allowed(gpu, options), held[rank], [caches[rank]])
            for rank, gpu in enumerate((machine.gpus or [])[: options.shards])
        ]
    else:
        memories = [Memory("the host", machine.memory, runtime + sum(weights) + sum(adapters), caches)]
        if not needs.is_native and runtime + staged > machine.memory >= memories[0].needed:
            memories.append(
                Memory("the host while every shard loads the whole model", machine.memory, runtime + staged)
            )

    if options.cache_tokens:
        blocks = -(-options.cache_tokens // BLOCK_SIZE)
    else:
        # For a paged cache on a GPU this is a bound: the shard also leaves room for its largest step.
        part = (2 if needs.keeps_own_cache else 1) if options.on_gpu else 4
        useful = caches[0].useful_blocks(options.slots, options.max_total_tokens or needs.context_length)
        blocks = min(memory.room_in_blocks(options.slots, useful, part) for memory in memories)
    return Footprint(dtype, weights, adapters, caches, options.slots, blocks, memories)


def _allowed(gpu: Gpu, options: CheckOptions) -> int:
    return min(gpu.free_bytes, int(options.gpu.memory_fraction * gpu.total_bytes))


def has_bfloat16(options: CheckOptions, machine: Machine) -> bool:
    return all(gpu.has_bfloat16 for gpu in (machine.gpus or [])[: options.shards])


def weight_types(needs: Needs, options: CheckOptions, machine: Machine) -> tuple[str, float]:
    """The dtype, and the bytes of a weight on average."""
    if options.on_gpu:
        dtype = options.dtype or gpus.default_dtype(needs.stored_dtype, has_bfloat16=has_bfloat16(options, machine))
    elif needs.is_native:
        # The CPU kernels widen weights as they go, so float32 leaves them as stored. Where they pack bfloat16 in 12
        # bits this is an overestimate, since only the values tell whether a matrix compresses.
        dtype = options.dtype or needs.stored_dtype
        return dtype, item_bytes(needs.stored_dtype if dtype == "float32" else dtype)
    elif not (dtype := options.dtype or ""):
        return "float32", 4 - 2 * needs.narrow_share
    return dtype, item_bytes(dtype)
