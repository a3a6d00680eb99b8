"""What a native model's KV cache takes on a CPU. The check and the back end both go by this."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from text_gen.checkpoint.tensors import item_bytes
from text_gen.layers.cache import CacheFormat, CacheLayout, CacheSpec

# The kernels' block size, to a multiple of which they also pad a head's values. They refuse a layout that differs.
BLOCK_SIZE = 32


class CpuCache(NamedTuple):
    dtype: str
    layout: CacheLayout
    pool_blocks: Sequence[int]


def cpu_cache_layout(specs: Iterable[CacheSpec], cache_dtype: str) -> CacheLayout:
    return CacheLayout.of(specs, CacheFormat(BLOCK_SIZE, item_bytes(cache_dtype), value_multiple=BLOCK_SIZE))


def cpu_cache_dtype(asked: str | None) -> str:
    """float32, unless `--dtype` asks for 16 bits. Those are float16, which rounds eight times less than bfloat16.

    Rounding a key moves a score in proportion to the score's size, and softmax sees the whole of that. Pythia's scores
    pass 100,000, so float16 moves its logprobs by more than 1. No property of the weights or probe prompt sets safe
    models apart: the error depends on the prompt, and rounding the values alone moves GPT-2's logprobs by 0.05.
    """
    return "float16" if asked in ("float16", "bfloat16") else "float32"
