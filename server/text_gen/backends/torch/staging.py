"""Packs all that a step needs from the host into one copy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from text_gen.backends.torch.device import Device

# Gives the values on the device, once their staging buffer is sent.
Column = Callable[[], torch.Tensor]

_TYPES = {np.uint8: torch.uint8, np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}
# Triton compiles a kernel again for a pointer that is aligned to less.
_ALIGNMENT = 16


class StagingBuffer:
    def __init__(self) -> None:
        self._parts: list[tuple[int, NDArray[np.uint8]]] = []
        self._size = 0

    def add(self, values: ArrayLike, dtype: type[Any]) -> Column:
        array = np.ascontiguousarray(values, dtype)
        self._parts.append((self._size, array.reshape(-1).view(np.uint8)))
        return self._reserve(array.nbytes, _TYPES[dtype], array.shape)

    def add_rows(self, rows: Sequence[NDArray[np.uint8]]) -> Column:
        """A matrix of bytes. Stacking large rows first would copy each twice."""
        width = len(rows[0])
        self._parts += [(self._size + number * width, row) for number, row in enumerate(rows)]
        return self._reserve(len(rows) * width, torch.uint8, (len(rows), width))

    def send(self, device: Device) -> None:
        if self._size:
            self._arrived = device.upload(self._size, self._parts)

    def _reserve(self, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Column:
        start, stop = self._size, self._size + size
        self._size = -(-stop // _ALIGNMENT) * _ALIGNMENT
        return lambda: self._arrived[start:stop].view(dtype).view(shape)
