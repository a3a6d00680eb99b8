"""Moves the outliers of a key norm's weights to the queries, so that a cache of integers need not hold them.

A channel of the keys is divided by a power of two, and that of the queries multiplied by it. No bit of their product
changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from text_gen.layers.ops import Heads
from text_gen.layers.weights import Norm

_LARGEST_EXPONENT = 5
Floats = NDArray[np.float32]


def balancing_factors(layers: Iterable[Heads], weight_of: Callable[[Norm], Floats]) -> dict[Norm, Floats]:
    """What the weights and biases of the norms of queries and keys are to be multiplied by."""
    readers: dict[Heads, list[Norm | None]] = defaultdict(list)
    for heads in layers:
        readers[heads.kv_source or heads].append(heads.query_norm)
    factors: dict[Norm, Floats] = {}
    for heads, norms in readers.items():
        # Layers may share a norm that has no weight.
        queries = [norm for norm in norms if norm and norm.name]
        if heads.key_norm and heads.key_norm.name and len(queries) == len(norms):
            exponents = _exponents(heads, weight_of(queries[0]), weight_of(heads.key_norm))
            factors |= dict.fromkeys(queries, np.exp2(exponents)) | {heads.key_norm: np.exp2(-exponents)}
    return factors


def _exponents(heads: Heads, queries: Floats, keys: Floats) -> Floats:
    """A score's error goes by the length of the query times that of the key, which is least where the two are alike."""
    squares = np.square(np.stack([queries, keys]), dtype=np.float64) + 1e-30
    if heads.rope:
        # Channels that turn together need one factor.
        turning = squares[:, : heads.rope.width]
        turning += np.roll(turning, heads.rope.width // 2, axis=1)
    with np.errstate(invalid="ignore"):
        exponents = np.nan_to_num(np.log2(squares[1] / squares[0]) / 4)
    exponents = np.round(exponents - np.median(exponents)).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return np.asarray(exponents, np.float32)
