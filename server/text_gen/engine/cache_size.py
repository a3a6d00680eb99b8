"""How many blocks the KV cache gets."""

from text_gen.backends.base import Backend
from text_gen.engine.messages import Limits
from text_gen.errors import Failure


def count_blocks(backend: Backend, limits: Limits, max_length: int) -> int:
    block_size, block_bytes = backend.info.block_size, backend.block_bytes
    if limits.cache_tokens is None:
        budget = backend.default_cache_bytes()
        # No more than all slots can fill at once.
        useful = limits.slots * -(-max_length // block_size)
        return min(useful, budget // block_bytes) if block_bytes else useful
    blocks, free = -(-limits.cache_tokens // block_size), backend.free_bytes()
    if blocks * block_bytes > free:
        raise Failure(
            f"A KV cache of {limits.cache_tokens} tokens does not fit",
            f"it needs {blocks * block_bytes:,} bytes on a shard that has {free:,} free",
            f"Pass --max-batch-total-tokens {free // block_bytes * block_size} or less, or leave it out",
        )
    return blocks
