"""The order in which a GPU holds narrow weights, so that a thread reads just the weights that it multiplies."""

import torch
from torch import Tensor

# This many 16-bit words in a row hold the next `RUN` weights in their lowest bits, the next above those, and so on. Two
# words then hold just the weights that the tensor cores take from one thread.
RUN = 8


def packed(codes: Tensor, bits: int) -> Tensor:
    """From a byte for each weight, in order."""
    codes = _transposed(codes, 16 // bits, RUN)
    return codes if bits == 8 else codes[..., ::2] & 15 | codes[..., 1::2] << 4


def unpacked(codes: Tensor, bits: int) -> Tensor:
    return _transposed(codes if bits == 8 else halves(codes), RUN, 16 // bits)


def halves(codes: Tensor) -> Tensor:
    """The low and then the high half of each byte, with their signs."""
    return torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(-2)


def _transposed(values: Tensor, rows: int, columns: int) -> Tensor:
    """The last dimension is taken as small matrices, one after another."""
    count = values.shape[-1] // (rows * columns)
    return values.reshape(*values.shape[:-1], count, rows, columns).transpose(-1, -2).flatten(-3)
