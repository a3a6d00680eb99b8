"""Integers that are packed into 32-bit words, from the lowest bits up. Those of 3, 5 or 6 bits cross the words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.groupwise import BitPlane

BITS = (2, 3, 4, 5, 6, 8)
# How many words are worked on at once, so that they stay in the cache and no second matrix is held.
STRETCH_WORDS = 1 << 16


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def words_of(values: range, bits: int) -> range:
    return range(values.start * bits // 32, word_count(values.stop, bits)) if values else range(0)


def stretches(count: int, words_each: int) -> list[slice]:
    size = max(STRETCH_WORDS // max(words_each, 1), 16)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def read_transposed(tensor: Tensor, rows: range, columns: range) -> NDArray[Any]:
    """With contiguous rows."""
    result = np.empty((len(columns), len(rows)), tensor.dtype)
    for part in stretches(len(rows), len(columns)):
        result[:, part] = tensor.read(rows[part], columns).T
    return result


def plane(words: NDArray[Any], values: range, bits: int) -> BitPlane:
    """From each row's `words_of(values, bits)`. The values start at a multiple of 8, and so at a whole byte."""
    data = np.ascontiguousarray(words).view(np.uint8)[:, values.start * bits // 8 % 4 :]
    if 8 % bits == 0:
        return BitPlane(data[:, None], bits)
    width, count = 4 if bits < 4 else 8, -(-len(values) // 8)
    spread = np.empty((len(data), count), f"<u{width}")
    for rows in stretches(len(data), count):
        spread[rows] = _spread(data[rows, : count * bits], count, bits, width)
    return BitPlane(spread.view(np.uint8)[:, None], width)


def unpacked(words: NDArray[Any], values: range, bits: int) -> NDArray[np.uint8]:
    """From each row's `words_of(aligned(values), bits)`, a byte for each value."""
    around = aligned(values)
    return plane(words, around, bits).unpacked()[:, values.start - around.start : len(around)]


def aligned(values: range) -> range:
    return range(values.start // 8 * 8, values.stop) if values else values


def _spread(data: NDArray[np.uint8], count: int, bits: int, width: int) -> NDArray[Any]:
    """Each `bits` bytes hold 8 values. Halving three times moves them `width` bits apart, in one word."""
    padded = np.zeros((len(data), count * bits + width), np.uint8)
    padded[:, : data.shape[1]] = data
    words: NDArray[Any] = np.ndarray((len(data), count), f"<u{width}", padded, strides=(padded.shape[1], bits))
    for half in (4, 2, 1):
        mask = sum(((1 << half * bits) - 1) << start for start in range(0, 8 * width, 2 * half * width))
        words = (words & mask) | ((words >> half * bits) & mask) << half * width
    return words
