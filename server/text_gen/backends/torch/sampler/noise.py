"""Noise for Gumbel-max sampling, which takes the token whose odds, divided by its noise, are highest.

It is a function of seed, position and token id, and the same on every device.
"""

import numpy as np
import torch
from numpy.typing import NDArray

_BITS_32 = 2**32 - 1


def keys(seeds: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    return _mix64(_mix64(seeds) + positions.view(np.uint64)).view(np.int64)


def exponential_noise(keys: torch.Tensor, size: int) -> torch.Tensor:
    """For each key, the noise of every token id."""
    ids, keys = torch.arange(size, device=keys.device), keys[:, None]
    bits = _mix32((_mix32(ids ^ (keys & _BITS_32)) + (keys >> 32)) & _BITS_32)
    uniform = (((bits >> 1).float() + 0.5) / 2**31).clamp(max=1 - 2**-24)
    return -torch.log1p(-uniform)


def _mix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _mix32(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finalizer. A product may wrap around 64 bits, which leaves its low 32 right."""
    x = ((x ^ x >> 16) * 0x85EBCA6B) & _BITS_32
    x = ((x ^ x >> 13) * 0xC2B2AE35) & _BITS_32
    return x ^ x >> 16
