"""Fits a model to the machine's memory, the host's and each GPU's apart, by the same rules as the back ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import get_args

from text_gen import gpus, host
from text_gen.check.needs import Needs
from text_gen.checkpoint.tensors import item_bytes
from text_gen.errors import Failure
from text_gen.gpus import Gpu, Software
from text_gen.options import GpuOptions, Quantize, cannot_quantize
from text_gen.units import size

# What a shard's process takes before it has any weights. These err on the low side, so as to refuse nothing that fits.
_RUNTIME = 50 << 20
_RUNTIME_WITH_TORCH = 300 << 20
_RUNTIME_ON_GPU = 300 << 20
# For each shard.
_NCCL_SHARED_MEMORY = 96 << 20


@dataclass(frozen=True)
class Settings:
    """The flags that bear on memory and on lengths."""

    shards: int = 1
    on_gpu: bool = False
    dtype: str | None = None
    max_total_tokens: int | None = None
    cache_tokens: int | None = None
    slots: int = 128
    max_input_tokens: int | None = None
    gpu_options: GpuOptions = field(default_factory=GpuOptions)
    quantize: Quantize | None = None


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


def footprint(needs: Needs, settings: Settings, machine: Machine) -> Footprint:
    dtype, weight_item, cache_item = _types(needs, settings, machine)
    shares = needs.shares(settings.shards, settings.quantize)
    weights = [share.parameters * weight_item + share.quantized_bytes for share in shares]
    per_token = [share.cache_per_token * cache_item for share in shares]
    runtime = settings.shards * (_RUNTIME if needs.is_native and not settings.on_gpu else _RUNTIME_WITH_TORCH)
    staged = settings.shards * needs.staged * weight_item
    if settings.on_gpu:
        pools = [Pool("the host", machine.memory, runtime + staged)] + [
            Pool(f"GPU {rank}", _allowed(gpu, settings), _RUNTIME_ON_GPU + weights[rank], per_token[rank])
            for rank, gpu in enumerate((machine.gpus or [])[: settings.shards])
        ]
    else:
        pools = [Pool("the host", machine.memory, runtime + sum(weights), sum(per_token))]
        if not needs.is_native and runtime + staged > machine.memory >= pools[0].needed:
            pools.append(Pool("the host while every shard loads the whole model", machine.memory, runtime + staged))

    # For a native model on a GPU this is a bound: the shard also leaves room for the largest step, which it measures.
    part = (1 if needs.is_native else 2) if settings.on_gpu else 4
    longest = settings.max_total_tokens or needs.context_length
    rooms = [pool.room_in_tokens() // part for pool in pools if pool.bytes_per_token]
    cache = settings.cache_tokens or min([settings.slots * longest, *rooms])
    return Footprint(dtype, weights, per_token, cache, settings.max_total_tokens or min(longest, cache), pools)


def faults(needs: Needs, settings: Settings, machine: Machine) -> Iterator[Failure]:
    if settings.quantize and not needs.is_native:
        yield cannot_quantize(settings.quantize)
    total = settings.max_total_tokens
    if total and total > needs.context_length and not needs.can_exceed_context:
        why = f"it is {total}, but the model's context is {needs.context_length} tokens"
        yield Failure("--max-total-tokens is too high", why, f"Pass {needs.context_length} or less, or leave it out")
        settings = replace(settings, max_total_tokens=None)
    if settings.on_gpu and machine.software and (fault := machine.software.fault()):
        yield fault
        return
    if settings.on_gpu and settings.dtype == "bfloat16" and not _has_bfloat16(settings, machine):
        yield gpus.no_bfloat16()
    if settings.on_gpu and machine.gpus is not None and settings.shards > len(machine.gpus):
        why = f"each shard needs a GPU of its own, and {len(machine.gpus)} can be seen"
        remedy = f"Pass --num-shard {len(machine.gpus)}" if machine.gpus else "Check nvidia-smi, or pass --device cpu"
        yield Failure(f"Cannot run {settings.shards} shard{'s' * (settings.shards > 1)} on GPUs", why, remedy)
        return

    planned = footprint(needs, settings, machine)
    if full := planned.overflowing():
        pool = full[0]
        cache = f", and {size(planned.cache_tokens * pool.bytes_per_token)} for the cache" * bool(settings.cache_tokens)
        why = f"it needs {size(pool.needed)} for weights and runtime{cache}, and {size(pool.available)} is available"
        options = ", or ".join(_options(needs, settings, machine))
        more = f"{size(planned.bytes_in(pool) - pool.available)} more memory, or choose a smaller model"
        remedy = f"Pass {options}; or find {more}" if options else f"Find {more}"
        yield Failure(f"The model does not fit in the memory of {pool.name}", why, remedy)
    elif planned.max_total_tokens > planned.cache_tokens:
        why = f"it is {total}, but the cache would hold {planned.cache_tokens} tokens"
        remedy = f"Pass --max-total-tokens {planned.cache_tokens} or less"
        if planned.most_cache_tokens() >= planned.max_total_tokens:
            remedy += f", or --max-batch-total-tokens {total}"
        yield Failure("--max-total-tokens is too high", why, remedy)
    elif (longest := settings.max_input_tokens) and longest >= planned.max_total_tokens:
        why = f"it is {longest}, but a prompt and its output must fit {planned.max_total_tokens} tokens"
        remedy = f"Pass {planned.max_total_tokens - 1} or less, or leave it out"
        yield Failure("--max-input-tokens is too high", why, remedy)


def warnings(settings: Settings, machine: Machine) -> Iterator[str]:
    # How much NCCL takes depends on its release and on how the cards are linked, so too little is no certain fault.
    if settings.on_gpu and settings.shards > 1 and machine.shared_memory < settings.shards * _NCCL_SHARED_MEMORY:
        yield (
            f"/dev/shm has {size(machine.shared_memory)} free, which may be too little for NCCL. Give it 1 GiB: "
            "`docker run --shm-size 1g`, or in Kubernetes an emptyDir with `medium: Memory` mounted there"
        )


def _options(needs: Needs, settings: Settings, machine: Machine) -> Iterator[str]:
    """Changes of flags, each of which has been tried."""

    def fits(changed: Settings) -> bool:
        return not footprint(needs, changed, machine).overflowing()

    # With some to spare, since what is available keeps changing.
    tokens = footprint(needs, settings, machine).most_cache_tokens() * 9 // 10
    if settings.cache_tokens and tokens > 1 and fits(replace(settings, cache_tokens=tokens)):
        yield f"--max-batch-total-tokens {tokens}"
    half = "float16" if settings.on_gpu or needs.stored_dtype == "float16" else "bfloat16"
    if fits(replace(settings, dtype=half)):
        yield f"--dtype {half}"
    if settings.on_gpu and fits(replace(settings, gpu_options=GpuOptions())):
        yield "--cuda-memory-fraction 1"
    counts = range(1, len(machine.gpus or []) + 1) if settings.on_gpu else [1]
    if count := next((count for count in counts if fits(replace(settings, shards=count))), None):
        yield f"--num-shard {count}"
    formats = get_args(Quantize) if needs.is_native else ()
    if quantize := next((quantize for quantize in formats if fits(replace(settings, quantize=quantize))), None):
        yield f"--quantize {quantize}"
    if settings.on_gpu and fits(replace(settings, on_gpu=False, shards=1)):
        yield "--device cpu --num-shard 1"


def _allowed(gpu: Gpu, settings: Settings) -> int:
    return min(gpu.free_bytes, int(settings.gpu_options.memory_fraction * gpu.total_bytes))


def _has_bfloat16(settings: Settings, machine: Machine) -> bool:
    return all(gpu.has_bfloat16 for gpu in (machine.gpus or [])[: settings.shards])


def _types(needs: Needs, settings: Settings, machine: Machine) -> tuple[str, int, int]:
    """The dtype, and the bytes of a weight and of a value in the cache."""
    if settings.on_gpu:
        dtype = settings.dtype or gpus.default_dtype(needs.stored_dtype, has_bfloat16=_has_bfloat16(settings, machine))
    elif needs.is_native:
        # The CPU kernels widen weights as they go, so float32 only changes the cache.
        dtype = settings.dtype or needs.stored_dtype
        return (
            dtype,
            item_bytes(needs.stored_dtype if dtype == "float32" else dtype),
            4 if settings.dtype == "float32" else 2,
        )
    else:
        dtype = settings.dtype or "float32"
    return dtype, item_bytes(dtype), item_bytes(dtype)
