"""How many blocks the KV cache gets."""

from text_gen.backends.base import Backend
from text_gen.engine.messages import Limits
from text_gen.errors import Failure
from text_gen.layers.cache import blocks_within


def count_blocks(backend: Backend, limits: Limits, max_length: int) -> int:
    """The size of the cache, as `CacheLayout` counts it."""
    layout, slots = backend.cache_layout, limits.slots
    if limits.cache_tokens is None:
        return blocks_within(backend.default_cache_bytes(), [layout], slots, layout.useful_blocks(slots, max_length))
    blocks, free = -(-limits.cache_tokens // layout.block_size), backend.free_bytes()
    if (needed := layout.total_bytes(blocks, slots)) > free:
        most = blocks_within(free, [layout], slots, blocks) * layout.block_size
        raise Failure(
            f"A KV cache of {limits.cache_tokens} tokens does not fit",
            f"it needs {needed:,} bytes on a shard that has {free:,} free",
            f"Pass --max-batch-total-tokens {most} or less, or leave it out",
        )
    return blocks
