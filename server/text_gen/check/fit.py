"""Says why a model does not fit the machine or its limits, and which flags would make it fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import get_args

from text_gen import gpus
from text_gen.backends.cpu.cache import BLOCK_SIZE
from text_gen.check.memory import Machine, footprint, has_bfloat16, weight_types
from text_gen.check.needs import Needs
from text_gen.errors import Failure
from text_gen.options import CheckOptions, GpuOptions, Rounding, cannot_quantize, no_int8_cache
from text_gen.units import size

# For each shard.
_NCCL_SHARED_MEMORY = 96 << 20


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
    if options.on_gpu and options.dtype == "bfloat16" and not has_bfloat16(options, machine):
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
    wanted, (dtype, _) = options.kv_cache_dtype, weight_types(needs, options, machine)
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
