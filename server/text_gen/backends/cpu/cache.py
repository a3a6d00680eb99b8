"""What a native model's KV cache takes on a CPU. The check and the back end both go by this."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from text_gen.layers.cache import CacheFormat, CacheLayout, CacheSpec

# The kernels' block size, to a multiple of which they also pad a head's values. They refuse a layout that differs.
BLOCK_SIZE = 32


class CpuCache(NamedTuple):
    # As `cpu_dtype` gives it.
    dtype: str | None
    layout: CacheLayout
    pool_blocks: Sequence[int]

    @property
    def float_dtype(self) -> str:
        """For what is not kept as integers. float16 rounds eight times less than bfloat16."""
        return "float16" if cpu_cache_format(self.dtype).item_bytes == 2 else "float32"


def cpu_dtype(dtype: str | None, *, needs_float32: bool) -> str | None:
    """The `--dtype` that the cache and the arithmetic go by."""
    return dtype or ("float32" if needs_float32 else None)


def cpu_cache_format(dtype: str | None) -> CacheFormat:
    """Integers with a scale round several times less than float16, and multiply twice as fast as float32."""
    item_bytes = 2 if dtype in ("float16", "bfloat16") else 4
    return CacheFormat(BLOCK_SIZE, item_bytes, value_multiple=BLOCK_SIZE, int16=dtype != "float32")


def cpu_cache_layout(specs: Iterable[CacheSpec], dtype: str | None) -> CacheLayout:
    return CacheLayout.of(specs, cpu_cache_format(dtype))
