"""What a native model's KV cache takes on a CPU. The check and the back end both go by this."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from text_gen.layers.cache import CacheFormat, CacheLayout, CacheSpec, Storage

# The kernels' block size, to a multiple of which they also pad a head's values. They refuse a layout that differs.
BLOCK_SIZE = 32


class CpuCache(NamedTuple):
    # `--kv-cache-dtype`, or else what `cpu_dtype` gives.
    dtype: str | None
    layout: CacheLayout
    pool_blocks: Sequence[int]


def cpu_dtype(dtype: str | None, *, needs_float32: bool) -> str | None:
    """The `--dtype` that the arithmetic goes by, and by default the cache."""
    return dtype or ("float32" if needs_float32 else None)


def cpu_cache_format(dtype: str | None) -> CacheFormat:
    """Integers with a scale round several times less than floats of their size, and multiply twice as fast."""
    storage: Storage = "float" if dtype == "float32" else "int8" if dtype == "int8" else "int16"
    wide_storage: Storage = "float" if dtype in (None, "float32") else "int16"
    return CacheFormat(BLOCK_SIZE, 4, BLOCK_SIZE, storage, wide_storage)


def cpu_cache_layout(specs: Iterable[CacheSpec], dtype: str | None) -> CacheLayout:
    return CacheLayout.of(specs, cpu_cache_format(dtype))
