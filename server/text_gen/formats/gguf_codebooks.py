"""GGUF's types of 1 to 3 bits, whose codes each stand for several weights. They are converted as they load.

The `gguf` library has the codebooks. No type has more than 16 levels in them, so 4 bits hold every weight exactly.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.formats.gguf_blocks import Blocks, BlockType, Fields, form, half, unpack
from text_gen.layers.groupwise import BitPlane

# The library's temporary arrays are many times the size of what it is given.
_BLOCKS_AT_ONCE = 1024


def _codebook(
    name: str, sizes: tuple[int, ...], unit: float, group: int, multipliers: Callable[[Blocks], NDArray[Any]]
) -> BlockType:
    """A weight is `d * unit * (2 * multiplier + 1)` times one of the `sizes`, with either sign."""
    levels = sorted({sign * size for size in sizes for sign in (1, -1)})
    code_of = np.zeros(256, np.uint8)
    code_of[levels] = range(len(levels))

    def fields(blocks: Blocks) -> Fields:
        from gguf import GGMLQuantizationType, quants

        rows, count, size = blocks.shape
        odd = (2 * multipliers(blocks) + 1).astype(np.int8)
        units, scales = _without_scales(name, blocks)
        units, steps = units.reshape(-1, size), odd.reshape(-1, 256 // group, 1)
        codes = np.empty((len(units), 128), np.uint8)
        for start in range(0, len(units), _BLOCKS_AT_ONCE):
            part = slice(start, start + _BLOCKS_AT_ONCE)
            values = quants.dequantize(units[part], GGMLQuantizationType[name]).reshape(-1, 256 // group, group)
            own = code_of[(values / (steps[part] * np.float32(unit))).astype(np.int8).view(np.uint8)].reshape(-1, 256)
            codes[part] = own[:, ::2] | own[:, 1::2] << 4
        planes = (BitPlane(codes.reshape(rows, count, 128), 4),)
        return {"planes": planes, "scales": scales.astype(np.float32) * np.float32(unit), "multipliers": odd}

    table = (*levels, *[0] * (16 - len(levels)))
    return BlockType(form(name, 4, 256, "float32", table=table, group=group), fields)


def _without_scales(name: str, blocks: Blocks) -> tuple[Blocks, NDArray[np.float16]]:
    """A copy in which each `d` is 1, and what they were."""
    copy = blocks.copy()
    if name != "IQ1_M":
        half(copy, 0)[:] = 1
        return copy, half(blocks, 0)
    # Its `d` is spread over the top 4 bits of its last four words.
    words, shifts = copy[:, :, 48:].view(np.uint16), np.array([12, 8, 4, 0], np.uint16)
    scales = np.bitwise_or.reduce((words & 0xF000) >> shifts, axis=2).view(np.float16)
    words[:] = words & 0x0FFF | np.float16(1).view(np.uint16) << shifts & 0xF000
    return copy, scales


def _top_bits(start: int, step: int, mask: int = 15) -> Callable[[Blocks], NDArray[Any]]:
    """The upper half of eight bytes."""
    return lambda blocks: (blocks[:, :, start::step] >> 4 & mask).reshape(len(blocks), 8 * blocks.shape[1])


def _nibbles(start: int, end: int) -> Callable[[Blocks], NDArray[Any]]:
    return lambda blocks: unpack(blocks, start, end, 4)


def _three_bits(blocks: Blocks) -> NDArray[Any]:
    words = blocks[:, :, 48:].view(np.uint16)[..., None]
    return (words >> np.arange(0, 12, 3, dtype=np.uint16) & 7).reshape(len(blocks), 16 * blocks.shape[1])


_IQ1, _IQ2 = (1, 7, 9), (8, 25, 43)
BLOCK_TYPES = (
    _codebook("IQ1_S", _IQ1, 1 / 8, 32, _top_bits(35, 2, 7)),
    _codebook("IQ1_M", _IQ1, 1 / 8, 16, _three_bits),
    _codebook("IQ2_XXS", _IQ2, 1 / 8, 32, _top_bits(9, 8)),
    _codebook("IQ2_XS", _IQ2, 1 / 8, 16, _nibbles(66, 74)),
    _codebook("IQ2_S", _IQ2, 1 / 8, 16, _nibbles(74, 82)),
    _codebook("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, 32, _top_bits(69, 4)),
    _codebook("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), 1, 32, _nibbles(106, 110)),
)
