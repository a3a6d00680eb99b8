"""How work is divided among the ranks of a group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Granularity(NamedTuple):
    """A weight may be cut only at multiples of these, since the values between them share a scale or a word."""

    outputs: int = 1
    inputs: int = 1


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    # By the name of the layer. Any other layer may be cut anywhere.
    granularities: Mapping[str, Granularity] = field(default_factory=dict, compare=False, repr=False)

    def granularity(self, layer: str) -> Granularity:
        return self.granularities.get(layer, Granularity())

    def share(self, total: int, step: int = 1) -> range:
        """This rank's part of `total` things, in whole steps. Parts differ by at most one step, and may be empty."""
        size, extra = divmod(-(-total // step), self.count)
        start = self.index * size + min(self.index, extra)
        return range(total)[start * step : (start + size + (self.index < extra)) * step]

    def share_sizes(self, total: int, step: int = 1) -> tuple[int, ...]:
        return tuple(len(Rank(index, self.count).share(total, step)) for index in range(self.count))

    def threads(self, cpus: int) -> int:
        return max(len(self.share(cpus)), 1)

    def heads(self, num_heads: int, num_kv_heads: int, query_step: int = 1, key_step: int = 1) -> tuple[range, range]:
        """This rank's query heads and KV heads, each in whole steps.

        A KV head stays with its queries. When there are more ranks than KV heads, several ranks hold the same one and
        divide its queries.
        """
        group = num_heads // num_kv_heads
        # The fewest KV heads whose queries make whole steps too.
        key_step = math.lcm(key_step, query_step // math.gcd(query_step, group))
        if self.count <= num_kv_heads or key_step > 1:
            own = self.share(num_kv_heads, key_step)
            return range(own.start * group, own.stop * group), own
        key = next(key for key in range(num_kv_heads) if self.index in Rank(key, num_kv_heads).share(self.count))
        holders = Rank(key, num_kv_heads).share(self.count)
        own = Rank(holders.index(self.index), len(holders)).share(group, query_step)
        return range(key * group + own.start, key * group + own.stop), range(key, key + bool(own))
