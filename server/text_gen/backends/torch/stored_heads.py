"""One part of a layer's cache, such as its keys: floats, or 8-bit integers with a scale for each position and head."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_LEVEL = 127
# Above zero, so that zeros can be divided by it.
SMALLEST_SCALE = 1e-30
_LARGEST_HADAMARD_GROUP = 128


class StoredHeads(NamedTuple):
    # `(blocks, block_size, heads, size)`. Other data lies between the blocks.
    numbers: Tensor
    # `(blocks, block_size, heads)` in float32, if the numbers are integers.
    scales: Tensor | None = None

    def write(self, blocks: Tensor, offsets: Tensor, heads: Tensor) -> None:
        if self.scales is None:
            self.numbers[blocks, offsets] = heads.to(self.numbers.dtype)
        else:
            self.numbers[blocks, offsets], self.scales[blocks, offsets] = _round(heads)

    def read(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        """Integers are returned in float32."""
        heads = self.numbers[blocks, offsets]
        return heads if self.scales is None else heads * self.scales[blocks, offsets][..., None]

    def rounded(self, heads: Tensor) -> Tensor:
        """What `read` gives after `write`."""
        if self.scales is None:
            return heads
        levels, scales = _round(heads)
        return levels * scales[..., None]

    def whole(self) -> Tensor:
        """For self-tests. bfloat16's tolerance admits an integer that a near tie has sent the other way."""
        return self.numbers if self.scales is None else (self.numbers * self.scales[..., None]).bfloat16()


def divide(memory: Tensor, num_heads: int, parts: Sequence[tuple[int, bool]]) -> list[StoredHeads]:
    """`memory` has a row for each block. Each of `parts` is the size of a head, and whether it is in integers."""
    rest = memory.flatten(1).view(torch.int8)
    sizes = [4 + size + size % 2 if int8 else size * memory.itemsize for size, int8 in parts]
    shape, stored = (rest.shape[1] // (num_heads * sum(sizes)), num_heads), []
    count = math.prod(shape)
    for own, (size, int8) in zip(rest.split_with_sizes([count * size for size in sizes], 1), parts, strict=True):
        scales = own[:, : 4 * count].view(torch.float32).view(len(own), *shape) if int8 else None
        numbers = own.narrow(1, 4 * count, count * size) if int8 else own.view(memory.dtype)
        stored.append(StoredHeads(numbers.view(len(own), *shape, size), scales))
    return stored


def hadamard_group(head_dim: int) -> int:
    """With 8-bit keys, queries and keys go through the Walsh-Hadamard transform in groups of this many dimensions.

    A few channels of a key are far larger than the rest, and would set its scale. That spreads them over the group.
    """
    return math.gcd(head_dim, _LARGEST_HADAMARD_GROUP)


def _round(heads: Tensor) -> tuple[Tensor, Tensor]:
    scales = (heads.float().abs().amax(-1) / LARGEST_LEVEL).clamp(min=SMALLEST_SCALE)
    return (heads / scales[..., None]).round().to(torch.int8), scales
