"""Reads the parts of a tile of quantized weights, and lines them up with its inputs.

Only loads, constants and operations on single elements or on shapes come between the memory and the product. The
compiler then gives each thread its own words, and on Hopper the widened weights never pass through shared memory.
"""

import triton
import triton.language as tl

from text_gen.backends.torch.word_order import ROW_STEP, RUN

_RUN, _ROW_STEP = tl.constexpr(RUN), tl.constexpr(ROW_STEP)


@triton.jit
def load_columns(
    rows: tl.tensor, first: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """`WIDTH` values of each row from `first` on. Unless `EVEN`, the rows may end before, at `count`."""
    indices = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + indices) if EVEN else tl.load(rows[:, None] + indices, indices < count, 0)


@triton.jit
def load_words(
    plane: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    PADDING: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """The words of `word_order`, whose fields have `BITS` bits. A row is padded to a multiple of `PADDING` inputs."""
    STEP: tl.constexpr = max(PADDING, _ROW_STEP)
    if BITS >= 4:
        plane = plane.to(tl.pointer_type(tl.int16))
    PER_VALUE: tl.constexpr = plane.dtype.element_ty.primitive_bitwidth // BITS
    count = tl.cdiv(inputs, STEP) * (STEP // PER_VALUE)
    words = load_columns(plane + rows * count, tile * (TILE_INPUTS // PER_VALUE), count, TILE_INPUTS // PER_VALUE, EVEN)
    if BITS == 1:
        words = tl.interleave(words, words >> 4)
    return words


@triton.jit
def load_terms(
    terms: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    inputs: tl.tensor,
    SIZE: tl.constexpr,
    PADDING: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Scales or their like, of which a row has one for every `SIZE` inputs."""
    COUNT: tl.constexpr = max(TILE_INPUTS // SIZE, 1)
    PER_WORD: tl.constexpr = 32 // terms.dtype.element_ty.primitive_bitwidth
    if PER_WORD > 1 and min(COUNT, PADDING // SIZE) >= PER_WORD:
        # A copy that runs ahead of the loop moves at least 32 bits.
        count = tl.cdiv(inputs, PADDING) * (PADDING // SIZE // PER_WORD)
        words = terms.to(tl.pointer_type(tl.int32)) + rows * count
        values = load_columns(words, tile * (COUNT // PER_WORD), count, COUNT // PER_WORD, EVEN)
        values = tl.interleave(values.to(tl.int16), (values >> 16).to(tl.int16))
        if PER_WORD == 4:
            values = tl.interleave(values.to(tl.int8), (values >> 8).to(tl.int8))
        values = values.to(terms.dtype.element_ty, bitcast=True)
    else:
        count = tl.cdiv(inputs, PADDING) * (PADDING // SIZE)
        first = tile * COUNT if TILE_INPUTS >= SIZE else tile // (SIZE // TILE_INPUTS)
        values = load_columns(terms + rows * count, first, count, COUNT, EVEN)
    return values


@triton.jit
def spread(terms: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Repeats each column, until there are `COUNT`."""
    ROWS: tl.constexpr = terms.shape[0]
    OWN: tl.constexpr = terms.shape[1]
    if OWN < COUNT:
        terms = tl.reshape(tl.broadcast_to(terms[:, :, None], [ROWS, OWN, COUNT // OWN]), [ROWS, COUNT])
    return terms


@triton.jit
def in_order(a: tl.tensor, b: tl.tensor, c: tl.tensor = None, d: tl.tensor = None) -> tl.tensor:
    """`(rows, inputs)`, from the two or four fields of each word."""
    ROWS: tl.constexpr = a.shape[0]
    WORDS: tl.constexpr = a.shape[1]
    FIELDS: tl.constexpr = 2 if c is None else 4
    fields = tl.join(a, b) if c is None else tl.join(tl.join(a, c), tl.join(b, d))
    runs = tl.reshape(fields, [ROWS, WORDS // _RUN, _RUN, FIELDS])
    return tl.reshape(tl.permute(runs, [0, 1, 3, 2]), [ROWS, WORDS * FIELDS])
