"""Turns the codes of any `Groupwise` form into their levels, in float32.

Conversion instructions would be slower than the memory. So the bits of a code are taken as a subnormal number, which is
proportional to it. A table is held in registers, and looked up for four codes at once.
"""

import struct

import triton
import triton.language as tl

from text_gen.backends.torch.kernels.common import INTERPRETED
from text_gen.backends.torch.kernels.tiles import in_order
from text_gen.layers.groupwise import Groupwise

# The largest power of two, 2**127, brings the least subnormal number only this far.
_UNIT = tl.constexpr(2.0**-22)


@triton.constexpr_function
def _fits_bytes(table: tuple[float, ...]) -> bool:
    return all(level == int(level) and -128 <= level < 128 for level in table)


@triton.constexpr_function
def unit_of(form: Groupwise) -> float:
    """`levels_of` gives the levels times this."""
    return 1.0 if form.table and not _fits_bytes(form.table) else float(_UNIT.value)


@triton.constexpr_function
def _table_word(table: tuple[float, ...], byte: int, word: int) -> int:
    """One byte of each of four levels. A level is a float32, unless `byte` is -1: it is then a byte, plus 128."""
    own = table[4 * word : 4 * word + 4]
    data = bytes(int(level) + 128 for level in own) if byte < 0 else struct.Struct("<4f").pack(*own)[byte::4]
    return int.from_bytes(data, "little", signed=True)


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `selectors` chooses one of the eight bytes of `low` and `high`."""
    if INTERPRETED:
        both, result = high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF, tl.zeros(low.shape, tl.int64)
        for byte in tl.static_range(4):
            result |= (both >> (selectors >> 4 * byte & 7) * 8 & 255) << 8 * byte
        result = result.to(tl.int32)
    else:
        result = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.int32, True, 1
        )
    return result


@triton.jit
def _select(low: tl.tensor, high: tl.tensor, SELECTORS: tl.constexpr) -> tl.tensor:
    return _permute(low, high, tl.full(low.shape, SELECTORS, tl.int32))


@triton.jit
def _look_up_half(words: tl.tensor, FORM: tl.constexpr, BYTE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    low = tl.full(words.shape, _table_word(FORM.table, BYTE, 2 * HALF), tl.int32)
    high = tl.full(words.shape, _table_word(FORM.table, BYTE, 2 * HALF + 1), tl.int32)
    return _permute(low, high, words & 0x7777)


@triton.jit
def _look_up(words: tl.tensor, FORM: tl.constexpr, BYTE: tl.constexpr) -> tl.tensor:
    """That byte of the level of each of a word's four codes."""
    halves = words >> 1 & 0x4444 | 0x3210
    return _permute(_look_up_half(words, FORM, BYTE, 0), _look_up_half(words, FORM, BYTE, 1), halves)


@triton.jit
def _field(words: tl.tensor, high_words: tl.tensor, FIELD: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    LOW: tl.constexpr = 8 if FORM.bits == 8 else 4 if FORM.bits >= 4 else 2
    HIGH: tl.constexpr = FORM.bits - LOW
    # The code stays where it is in its word, and the factor makes up for that.
    PLACE: tl.constexpr = LOW * FIELD
    bits = words & ((1 << LOW) - 1 << PLACE)
    if HIGH:
        bits |= (high_words & ((1 << HIGH) - 1 << HIGH * FIELD)) << PLACE + LOW - HIGH * FIELD
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - PLACE) - FORM.zero * _UNIT


@triton.jit
def levels_of(words: tl.tensor, high_words: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`(rows, inputs)`, from the words of the low and perhaps the high bits."""
    words = words.to(tl.int32)
    if FORM.table is None:
        high = words if high_words is None else high_words.to(tl.int32)
        a, b = _field(words, high, 0, FORM), _field(words, high, 1, FORM)
        if FORM.bits == 8:
            levels = in_order(a, b)
        else:
            levels = in_order(a, b, _field(words, high, 2, FORM), _field(words, high, 3, FORM))
    elif _fits_bytes(FORM.table):
        found, zeros = _look_up(words, FORM, -1), tl.zeros(words.shape, tl.int32)
        a, b = _select(found, zeros, 0x4440), _select(found, zeros, 0x4441)
        levels = in_order(a, b, _select(found, zeros, 0x4442), _select(found, zeros, 0x4443))
        levels = levels.to(tl.float32, bitcast=True) * 2.0**127 - 128 * _UNIT
    else:
        first, second = _look_up(words, FORM, 0), _look_up(words, FORM, 1)
        third, fourth = _look_up(words, FORM, 2), _look_up(words, FORM, 3)
        # This transposes the four bytes of four levels.
        low_ab, high_ab = _select(first, second, 0x5140), _select(third, fourth, 0x5140)
        low_cd, high_cd = _select(first, second, 0x7362), _select(third, fourth, 0x7362)
        a, b = _select(low_ab, high_ab, 0x5410), _select(low_ab, high_ab, 0x7632)
        levels = in_order(a, b, _select(low_cd, high_cd, 0x5410), _select(low_cd, high_cd, 0x7632))
        levels = levels.to(tl.float32, bitcast=True)
    return levels
