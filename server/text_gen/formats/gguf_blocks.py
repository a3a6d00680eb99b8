"""The blocks of GGUF's quantized types, as rows of the group-wise form. The codes stay views of the file.

A block's `d` is its scale and `m` its offset, as in llama.cpp.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from text_gen.layers.groupwise import FP4_LEVELS, BitPlane, Groupwise, GroupwiseRows

# `(rows, blocks, bytes)`.
Blocks = NDArray[np.uint8]
# The fields of `GroupwiseRows` that differ by type.
Fields = dict[str, Any]

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# By MXFP4's byte of exponent, and halved as `FP4_LEVELS` asks.
_POWERS_OF_TWO = np.ldexp(1.0, np.arange(256) - 128).astype(ml_dtypes.bfloat16)


class BlockType(NamedTuple):
    form: Groupwise
    fields: Callable[[Blocks], Fields]

    def rows(self, blocks: Blocks) -> GroupwiseRows:
        return GroupwiseRows(self.form, blocks.shape[1] * self.form.block, **self.fields(blocks))


def form(name: str, bits: int, block: int, scale_dtype: str = "float16", **fields: Any) -> Groupwise:
    return Groupwise(name, bits, block, scale_dtype, wide_inputs=False, **fields)


def half(blocks: Blocks, start: int) -> NDArray[np.float16]:
    return blocks[:, :, start : start + 2].view(np.float16)[:, :, 0]


def unpack(blocks: Blocks, start: int, end: int, width: int, run: int = 1) -> NDArray[np.uint8]:
    """`(rows, values)`, from those bytes of each block, which are packed as a `BitPlane` is."""
    return BitPlane(_copy(blocks, start, end), width, run).unpacked()


def _copy(blocks: Blocks, start: int, end: int) -> Blocks:
    """As one item for each block, which NumPy moves many times as quickly as a short row of bytes."""
    return blocks[:, :, start:end].view(f"V{end - start}").copy().view(np.uint8)


def _flat(values: NDArray[Any]) -> NDArray[np.int8]:
    return values.view(np.int8).reshape(values.shape[0], values.shape[1] * values.shape[2] * values.itemsize)


def _nibbles(blocks: Blocks, start: int, run: int = 16, end: int | None = None) -> BitPlane:
    return BitPlane(blocks[:, :, start:end], 4, run)


def _q4_0(blocks: Blocks) -> Fields:
    return {"planes": (_nibbles(blocks, 2),), "scales": half(blocks, 0)}


def _q4_1(blocks: Blocks) -> Fields:
    return {"planes": (_nibbles(blocks, 4),), "scales": half(blocks, 0), "offsets": -half(blocks, 2)}


def _q5_0(blocks: Blocks) -> Fields:
    return {"planes": (_nibbles(blocks, 6), BitPlane(blocks[:, :, 2:6], 1)), "scales": half(blocks, 0)}


def _q5_1(blocks: Blocks) -> Fields:
    return _q4_1(blocks) | {"planes": (_nibbles(blocks, 8), BitPlane(blocks[:, :, 4:8], 1))}


def _q8_0(blocks: Blocks) -> Fields:
    return {"planes": (BitPlane(blocks[:, :, 2:], 8, flip=0x80),), "scales": half(blocks, 0)}


def _mxfp4(blocks: Blocks) -> Fields:
    return {"planes": (_nibbles(blocks, 1),), "scales": _POWERS_OF_TWO[blocks[:, :, 0]]}


def _q2_k(blocks: Blocks) -> Fields:
    both = _flat(_copy(blocks, 0, 16))
    fields = {
        "planes": (BitPlane(blocks[:, :, 16:80], 2, 32),),
        "scales": half(blocks, 80),
        "offsets": half(blocks, 82),
    }
    return fields | {"multipliers": both & 15, "offset_multipliers": both >> 4 & 15}


def _q3_k(blocks: Blocks) -> Fields:
    planes = BitPlane(blocks[:, :, 32:96], 2, 32), BitPlane(blocks[:, :, :32], 1, 32)
    multipliers = unpack(blocks, 96, 104, 4, 8) | unpack(blocks, 104, 108, 2, 4) << 4
    return {"planes": planes, "scales": half(blocks, 108), "multipliers": multipliers.view(np.int8) - 32}


def _q4_k(blocks: Blocks) -> Fields:
    """Three words hold 16 multipliers of 6 bits. Each word's four bytes are worked on at once."""
    head = _copy(blocks, 0, 16)
    first, second, low = (head.view(np.uint32)[:, :, index].copy() for index in (1, 2, 3))

    def six_bits(word: NDArray[np.uint32], low: NDArray[Any]) -> NDArray[np.int8]:
        return _flat(np.stack([word & 0x3F3F3F3F, low & 0x0F0F0F0F | word >> 2 & 0x30303030], axis=2))

    fields = {"planes": (_nibbles(blocks, -128, 32),), "scales": half(head, 0), "offsets": half(head, 2)}
    return fields | {"multipliers": six_bits(first, low), "offset_multipliers": six_bits(second, low >> 4)}


def _q5_k(blocks: Blocks) -> Fields:
    return _q4_k(blocks) | {"planes": (_nibbles(blocks, 48, 32), BitPlane(blocks[:, :, 16:48], 1, 32))}


def _q6_k(blocks: Blocks) -> Fields:
    planes = _nibbles(blocks, 0, 64, 128), BitPlane(blocks[:, :, 128:192], 2, 32)
    return {"planes": planes, "scales": half(blocks, 208), "multipliers": _flat(_copy(blocks, 192, 208))}


def _iq4_xs(blocks: Blocks) -> Fields:
    multipliers = unpack(blocks, 4, 8, 4) | unpack(blocks, 2, 4, 2) << 4
    return {"planes": (_nibbles(blocks, 8),), "scales": half(blocks, 0), "multipliers": multipliers.view(np.int8) - 32}


def _tq2_0(blocks: Blocks) -> Fields:
    return {"planes": (BitPlane(blocks[:, :, :64], 2, 32),), "scales": half(blocks, 64)}


def _tq1_0(blocks: Blocks) -> Fields:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    rows, count, _ = blocks.shape
    runs = []
    for start, end, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4)):
        shifted = blocks[:, :, None, start:end] * (3 ** np.arange(digits, dtype=np.uint8))[:, None]
        runs.append((shifted.astype(np.uint16) * 3 >> 8).astype(np.uint8).reshape(rows, count, digits * (end - start)))
    return {"planes": (BitPlane(np.concatenate(runs, axis=2), 8),), "scales": half(blocks, 52)}


_TERNARY = form("TQ2_0", 2, 256, zero=1)
BLOCK_TYPES = (
    BlockType(form("Q4_0", 4, 32, zero=8), _q4_0),
    BlockType(form("Q4_1", 4, 32, offsets=True), _q4_1),
    BlockType(form("Q5_0", 5, 32, zero=16), _q5_0),
    BlockType(form("Q5_1", 5, 32, offsets=True), _q5_1),
    BlockType(form("Q8_0", 8, 32, zero=128), _q8_0),
    BlockType(form("Q2_K", 2, 256, offsets=True, group=16, multiplier_bits=4), _q2_k),
    BlockType(form("Q3_K", 3, 256, zero=4, group=16), _q3_k),
    BlockType(form("Q4_K", 4, 256, offsets=True, group=32), _q4_k),
    BlockType(form("Q5_K", 5, 256, offsets=True, group=32), _q5_k),
    BlockType(form("Q6_K", 6, 256, zero=32, group=16), _q6_k),
    BlockType(form("IQ4_NL", 4, 32, table=_IQ4_LEVELS), _q4_0),
    BlockType(form("IQ4_XS", 4, 256, table=_IQ4_LEVELS, group=32), _iq4_xs),
    BlockType(form("MXFP4", 4, 32, "bfloat16", table=FP4_LEVELS), _mxfp4),
    BlockType(_TERNARY, _tq2_0),
    BlockType(replace(_TERNARY, name="TQ1_0"), _tq1_0),
)
