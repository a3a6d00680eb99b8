"""Fits a model to the machine's memory, the host's and each GPU's apart, by the same rules as the back ends."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import get_args

from text_gen import gpus, host
from text_gen.backends.cpu.cache import cpu_cache_dtype
from text_gen.check.needs import Needs
from text_gen.checkpoint.tensors import item_bytes
from text_gen.errors import Failure
from text_gen.gpus import Gpu, Software
from text_gen.options import CheckOptions, GpuOptions, Quantize, cannot_quantize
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
class Pool:
    """Memory that some shards draw on."""

    name: str
    available: int
    # Without the cache.
    needed: int
    bytes_per_token: int = 0

    def room_in_tokens(self) -> int:
        return max(0, self.available - self.needed) // self.bytes_per_token


@dataclass(frozen=True)
class Footprint:
    dtype: str
    # These two are by rank.
    weight_bytes: list[int]
    bytes_per_token: list[int]
    cache_tokens: int
    max_total_tokens: int
    pools: list[Pool]

    def bytes_in(self, pool: Pool) -> int:
        return pool.needed + self.cache_tokens * pool.bytes_per_token

    def overflowing(self) -> list[Pool]:
        return [pool for pool in self.pools if self.bytes_in(pool) > pool.available]

    def most_cache_tokens(self) -> int:
        return min((pool.room_in_tokens() for pool in self.pools if pool.bytes_per_token), default=self.cache_tokens)


def footprint(needs: Needs, options: CheckOptions, machine: Machine) -> Footprint:
    dtype, weight_item, cache_item = _types(needs, options, machine)
    shares = needs.shares(options.shards, options.quantize)
    weights = [share.parameters * weight_item + share.quantized_bytes for share in shares]
    per_token = [
        (share.cache_per_token + (0 if options.on_gpu else share.cache_padding)) * cache_item for share in shares
    ]
    runtime = options.shards * (_RUNTIME if needs.is_native and not options.on_gpu else _RUNTIME_WITH_TORCH)
    staged = options.shards * needs.staged * weight_item
    if options.on_gpu:
        pools = [Pool("the host", machine.memory, runtime + staged)] + [
            Pool(f"GPU {rank}", _allowed(gpu, options), _RUNTIME_ON_GPU + weights[rank], per_token[rank])
            for rank, gpu in enumerate((machine.gpus or [])[: options.shards])
        ]
    else:
        pools = [Pool("the host", machine.memory, runtime + sum(weights), sum(per_token))]
        if not needs.is_native and runtime + staged > machine.memory >= pools[0].needed:
            pools.append(Pool("the host while every shard loads the whole model", machine.memory, runtime + staged))

    # For a native model on a GPU this is a bound: the shard also leaves room for the largest step, which it measures.
    part = (1 if needs.is_native else 2) if options.on_gpu else 4
    longest = options.max_total_tokens or needs.context_length
    rooms = [pool.room_in_tokens() // part for pool in pools if pool.bytes_per_token]
    cache = options.cache_tokens or min([options.slots * longest, *rooms])
    return Footprint(dtype, weights, per_token, cache, options.max_total_tokens or min(longest, cache), pools)


def faults(needs: Needs, options: CheckOptions, machine: Machine) -> Iterator[Failure]:
    if options.quantize and not needs.is_native:
        yield cannot_quantize(options.quantize)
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
    if full := planned.overflowing():
        pool = full[0]
        cache = f", and {size(planned.cache_tokens * pool.bytes_per_token)} for the cache" * bool(options.cache_tokens)
        why = f"it needs {size(pool.needed)} for weights and runtime{cache}, and {size(pool.available)} is available"
        changes = ", or ".join(_changes(needs, options, machine))
        more = f"{size(planned.bytes_in(pool) - pool.available)} more memory, or choose a smaller model"
        remedy = f"Pass {changes}; or find {more}" if changes else f"Find {more}"
        yield Failure(f"The model does not fit in the memory of {pool.name}", why, remedy)
    elif planned.max_total_tokens > planned.cache_tokens:
        why = f"it is {total}, but the cache would hold {planned.cache_tokens} tokens"
        remedy = f"Pass --max-total-tokens {planned.cache_tokens} or less"
        if planned.most_cache_tokens() >= planned.max_total_tokens:
            remedy += f", or --max-batch-total-tokens {total}"
        yield Failure("--max-total-tokens is too high", why, remedy)
    elif (longest := options.max_input_tokens) and longest >= planned.max_total_tokens:
        why = f"it is {longest}, but a prompt and its output must fit {planned.max_total_tokens} tokens"
        remedy = f"Pass {planned.max_total_tokens - 1} or less, or leave it out"
        yield Failure("--max-input-tokens is too high", why, remedy)


def warnings(options: CheckOptions, machine: Machine) -> Iterator[str]:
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
    half = "float16" if options.on_gpu or needs.stored_dtype == "float16" else "bfloat16"
    if fits(replace(options, dtype=half)):
        yield f"--dtype {half}"
    if options.on_gpu and fits(replace(options, gpu=GpuOptions())):
        yield "--cuda-memory-fraction 1"
    counts = range(1, len(machine.gpus or []) + 1) if options.on_gpu else [1]
    if count := next((count for count in counts if fits(replace(options, shards=count))), None):
        yield f"--num-shard {count}"
    formats = get_args(Quantize) if needs.is_native else ()
    if quantize := next((quantize for quantize in formats if fits(replace(options, quantize=quantize))), None):
        yield f"--quantize {quantize}"
    if options.on_gpu and fits(replace(options, on_gpu=False, shards=1)):
        yield "--device cpu --num-shard 1"


def _allowed(gpu: Gpu, options: CheckOptions) -> int:
    return min(gpu.free_bytes, int(options.gpu.memory_fraction * gpu.total_bytes))


def _has_bfloat16(options: CheckOptions, machine: Machine) -> bool:
    return all(gpu.has_bfloat16 for gpu in (machine.gpus or [])[: options.shards])


def _types(needs: Needs, options: CheckOptions, machine: Machine) -> tuple[str, int, int]:
    """The dtype, and the bytes of a weight and of a value in the cache."""
    if options.on_gpu:
        dtype = options.dtype or gpus.default_dtype(needs.stored_dtype, has_bfloat16=_has_bfloat16(options, machine))
    elif needs.is_native:
        # The CPU kernels widen weights as they go, so float32 leaves them as stored.
        dtype = options.dtype or needs.stored_dtype
        return (
            dtype,
            item_bytes(needs.stored_dtype if dtype == "float32" else dtype),
            item_bytes(cpu_cache_dtype(options.dtype)),
        )
    else:
        dtype = options.dtype or "float32"
    return dtype, item_bytes(dtype), item_bytes(dtype)
