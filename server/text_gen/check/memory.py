"""Fits a model to the machine's memory, the host's and each GPU's apart, by the same rules as the back ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import get_args

from text_gen import gpus, host
from text_gen.backends.cpu.cache import BLOCK_SIZE, cpu_cache_layout, cpu_dtype
from text_gen.check.needs import Needs
from text_gen.checkpoint.config import LARGEST_COUNT
from text_gen.checkpoint.tensors import item_bytes
from text_gen.errors import Failure
from text_gen.gpus import Gpu, Software
from text_gen.layers.cache import CacheFormat, CacheLayout, blocks_within
from text_gen.options import CheckOptions, GpuOptions, Rounding, cannot_quantize, no_int8_cache
from text_gen.units import size

# What a shard's process takes before it has any weights. These err on the low side, so as to refuse nothing that fits.
_RUNTIME = 50 << 20
_RUNTIME_WITH_TORCH = 300 << 20
_RUNTIME_ON_GPU = 300 << 20
# For each shard.
_NCCL_SHARED_MEMORY = 96 << 20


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
    dtype, weight_item = _types(needs, options, machine)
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


def faults(needs: Needs, options: CheckOptions, machine: Machine) -> Iterator[Failure]:
    if options.quantize and not needs.is_native and not needs.is_dequantized:
        yield cannot_quantize(options.quantize)
    yield from _cache_dtype_faults(needs, options, machine)
    total = options.max_total_tokens
    if total and total > needs.context_length and not needs.can_exceed_context:
        why = f"it is {total}, but the model's context is {needs.context_length} tokens"
        yield Failure("--max-total-tokens is too high", why, f"Pass {needs.context_length} or less, or leave it out")
        options = replace(options, max_total_tokens=None)
    if options.on_gpu and machine.software and (fault := machine.software.fault()):
        yield fault
        return
    if options.on_gpu and options.dtype == "bfloat16" and not _has_bfloat16(options, machine):
        yield gpus.no_bfloat16()
    if options.on_gpu and machine.gpus is not None and options.shards > len(machine.gpus):
        why = f"each shard needs a GPU of its own, and {len(machine.gpus)} can be seen"
        remedy = f"Pass --num-shard {len(machine.gpus)}" if machine.gpus else "Check nvidia-smi, or pass --device cpu"
        yield Failure(f"Cannot run {options.shards} shard{'s' * (options.shards > 1)} on GPUs", why, remedy)
        return

    planned = footprint(needs, options, machine)
    longest = planned.longest(options.max_total_tokens or needs.context_length)
    if full := planned.overflowing():
        memory = full[0]
        cache = f", and {size(planned.cache_bytes_in(memory))} for the cache" * bool(options.cache_tokens)
        parts = "weights, adapters and runtime" if any(planned.adapter_bytes) else "weights and runtime"
        why = f"it needs {size(memory.needed)} for {parts}{cache}, and {size(memory.available)} is available"
        changes = ", or ".join(_changes(needs, options, machine))
        more = f"{size(planned.shortfall(memory))} more memory, or choose a smaller model"
        remedy = f"Pass {changes}; or find {more}" if changes else f"Find {more}"
        yield Failure(f"The model does not fit in the memory of {memory.name}", why, remedy)
    elif options.max_total_tokens and options.max_total_tokens > longest:
        why = f"it is {total}, but a cache of {planned.cache_tokens} tokens serves requests of at most {longest}"
        remedy = f"Pass --max-total-tokens {longest} or less"
        enough = planned.caches[0].least_blocks(options.max_total_tokens) * BLOCK_SIZE
        if planned.most_cache_tokens() >= enough:
            remedy += f", or --max-batch-total-tokens {enough}"
        yield Failure("--max-total-tokens is too high", why, remedy)
    elif (prompt := options.max_input_tokens) and prompt >= longest:
        why = f"it is {prompt}, but a prompt and its output must fit {longest} tokens"
        if not options.max_total_tokens and longest < needs.context_length:
            why += ", which is what the cache serves (--max-batch-total-tokens)"
        yield Failure("--max-input-tokens is too high", why, f"Pass {longest - 1} or less, or leave it out")


def _cache_dtype_faults(needs: Needs, options: CheckOptions, machine: Machine) -> Iterator[Failure]:
    wanted, (dtype, _) = options.kv_cache_dtype, _types(needs, options, machine)
    if options.int8_cache:
        if needs.keeps_own_cache:
            yield no_int8_cache()
    elif wanted and wanted != dtype and (options.on_gpu or not needs.is_native):
        where = "on a GPU" if options.on_gpu else "through transformers"
        why = f"{where}, a cache of floats has the type that the model computes in, which is {dtype}"
        yield Failure(f"--kv-cache-dtype {wanted} cannot be used", why, f"Pass --dtype {wanted} too, or leave it out")


def warnings(needs: Needs, options: CheckOptions, machine: Machine) -> Iterator[str]:
    # On a CPU the tower takes nothing until the first image comes, so it refuses no start.
    if needs.tower and not options.on_gpu:
        planned, tower = footprint(needs, options, machine), needs.tower.nbytes("float32")
        if tower > (left := -planned.shortfall(planned.memories[0])):
            yield (
                f"Images may take {size(tower)} more memory, and {size(left)} is left beside the model and a full "
                "cache. Lower --max-image-tokens or --max-batch-total-tokens, or pass --max-images 0"
            )
    # How much NCCL takes depends on its release and on how the GPUs are linked, so too little is no certain fault.
    if options.on_gpu and options.shards > 1 and machine.shared_memory < options.shards * _NCCL_SHARED_MEMORY:
        yield (
            f"/dev/shm has {size(machine.shared_memory)} free, which may be too little for NCCL. Give it 1 GiB: "
            "`docker run --shm-size 1g`, or in Kubernetes an emptyDir with `medium: Memory` mounted there"
        )


def _changes(needs: Needs, options: CheckOptions, machine: Machine) -> Iterator[str]:
    """Changes of flags, each of which has been tried."""

    def fits(changed: CheckOptions) -> bool:
        return not footprint(needs, changed, machine).overflowing()

    # With some to spare, since what is available keeps changing.
    tokens = footprint(needs, options, machine).most_cache_tokens() * 9 // 10
    if options.cache_tokens and tokens > 1 and fits(replace(options, cache_tokens=tokens)):
        yield f"--max-batch-total-tokens {tokens}"
    if options.cache_tokens and not needs.keeps_own_cache and fits(replace(options, kv_cache_dtype="int8")):
        yield "--kv-cache-dtype int8"
    if (slots := options.max_loras or 0) > 1:
        fewer = (count for count in (slots // 2, slots // 4, 1) if count and fits(replace(options, max_loras=count)))
        yield from (f"--max-loras {count}" for count in islice(fewer, 1))
    if needs.tower and fits(replace(options, max_images=0)):
        yield "--max-images 0"
    half = "float16" if options.on_gpu or needs.stored_dtype == "float16" else "bfloat16"
    if fits(replace(options, dtype=half)):
        yield f"--dtype {half}"
    if options.on_gpu and fits(replace(options, gpu=GpuOptions())):
        yield "--cuda-memory-fraction 1"
    counts = range(1, len(machine.gpus or []) + 1) if options.on_gpu else [1]
    if count := next((count for count in counts if fits(replace(options, shards=count))), None):
        yield f"--num-shard {count}"
    formats = get_args(Rounding) if needs.can_quantize else ()
    if quantize := next((quantize for quantize in formats if fits(replace(options, quantize=quantize))), None):
        yield f"--quantize {quantize}"
    if options.on_gpu and fits(replace(options, on_gpu=False, shards=1)):
        yield "--device cpu --num-shard 1"


def _allowed(gpu: Gpu, options: CheckOptions) -> int:
    return min(gpu.free_bytes, int(options.gpu.memory_fraction * gpu.total_bytes))


def _has_bfloat16(options: CheckOptions, machine: Machine) -> bool:
    return all(gpu.has_bfloat16 for gpu in (machine.gpus or [])[: options.shards])


def _types(needs: Needs, options: CheckOptions, machine: Machine) -> tuple[str, float]:
    """The dtype, and the bytes of a weight on average."""
    if options.on_gpu:
        dtype = options.dtype or gpus.default_dtype(needs.stored_dtype, has_bfloat16=_has_bfloat16(options, machine))
    elif needs.is_native:
        # The CPU kernels widen weights as they go, so float32 leaves them as stored. Where they pack bfloat16 in 12
        # bits this is an overestimate, since only the values tell whether a matrix compresses.
        dtype = options.dtype or needs.stored_dtype
        return dtype, item_bytes(needs.stored_dtype if dtype == "float32" else dtype)
    elif not (dtype := options.dtype or ""):
        return "float32", 4 - 2 * needs.narrow_share
    return dtype, item_bytes(dtype)
