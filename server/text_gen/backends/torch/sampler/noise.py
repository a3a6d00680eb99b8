"""Noise for Gumbel-max sampling, which takes the token whose odds, divided by its noise, are highest.

It is a function of seed, position and token id, and the same on every device.
"""

from collections.abc import Callable

import torch

from text_gen.backends.torch.registry import has_triton_kernel
from text_gen.backends.torch.self_tests import SelfTests, require_close

_BITS_32 = 2**32 - 1
_BITS_64 = 2**64 - 1


def key(seed: int, position: int) -> int:
    """As a signed number of 64 bits."""
    return (_mix64(_mix64(seed) + position) ^ 2**63) - 2**63


def _test_noise(tests: SelfTests, kernel: Callable[..., torch.Tensor], size: int) -> None:
    keys = torch.tensor([5, -(2**63) + 2**31 + 7], device=tests.device.where)
    # The smallest values decide the sample, so each must be right by itself.
    require_close(kernel(keys, size)[..., None], exponential_noise(keys, size)[..., None])


@has_triton_kernel("sampling", _test_noise, lambda shapes: [(shapes.vocab_size,)])
def exponential_noise(keys: torch.Tensor, size: int) -> torch.Tensor:
    """For each key, the noise of every token id."""
    ids, keys = torch.arange(size, device=keys.device), keys[:, None]
    bits = _mix32((_mix32(ids ^ (keys & _BITS_32)) + (keys >> 32)) & _BITS_32)
    uniform = (((bits >> 1).float() + 0.5) / 2**31).clamp(max=1 - 2**-24)
    return -torch.log1p(-uniform)


def _mix64(x: int) -> int:
    """SplitMix64's step."""
    x = (x + 0x9E3779B97F4A7C15) & _BITS_64
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _BITS_64
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _BITS_64
    return x ^ x >> 31


def _mix32(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finalizer. A product may wrap around 64 bits, which leaves its low 32 right."""
    x = ((x ^ x >> 16) * 0x85EBCA6B) & _BITS_32
    x = ((x ^ x >> 13) * 0xC2B2AE35) & _BITS_32
    return x ^ x >> 16
