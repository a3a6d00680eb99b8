"""The order in which a GPU holds narrow weights, so that a thread reads just the weights that it multiplies.

A word has four fields of 1, 2 or 4 bits, or two of 8. `RUN` words in a row hold the next `RUN` weights in their lowest
fields, the next in the fields above those, and so on. Two words then hold just the weights that the tensor cores take
from one thread.
"""

import torch
from torch import Tensor

RUN = 8
# Rows are padded to a multiple of this many weights, which is whole runs at any width.
ROW_STEP = 4 * RUN


def packed(codes: Tensor, bits: int) -> Tensor:
    """From a byte for each weight, in order."""
    codes = _transposed(codes, _fields(bits), RUN)
    words, per_byte = codes[..., :: 8 // bits], 8 // bits
    for field in range(1, per_byte):
        words = words | codes[..., field::per_byte] << field * bits
    return words


def unpacked(words: Tensor, bits: int) -> Tensor:
    return _transposed(split_bytes(words, bits), RUN, _fields(bits))


def split_bytes(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """A byte for each field. Each `run` bytes give their lowest fields first, as those of a `BitPlane` do."""
    if bits == 8:
        return data
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, run)
    return (torch.stack([runs >> shift for shift in range(0, 8, bits)], -2) & (1 << bits) - 1).flatten(-3)


def _fields(bits: int) -> int:
    return 2 if bits == 8 else 4


def _transposed(values: Tensor, rows: int, columns: int) -> Tensor:
    """The last dimension is taken as small matrices, one after another."""
    count = values.shape[-1] // (rows * columns)
    return values.reshape(*values.shape[:-1], count, rows, columns).transpose(-1, -2).flatten(-3)
