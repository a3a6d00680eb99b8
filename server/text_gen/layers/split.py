"""How work is divided among the ranks of a group."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1

    def share(self, total: int) -> range:
        """This rank's part of `total` things. Parts differ by at most one, and may be empty."""
        size, extra = divmod(total, self.count)
        start = self.index * size + min(self.index, extra)
        return range(start, start + size + (self.index < extra))

    def share_sizes(self, total: int) -> tuple[int, ...]:
        return tuple(len(Rank(index, self.count).share(total)) for index in range(self.count))

    def threads(self, cpus: int) -> int:
        return max(len(self.share(cpus)), 1)

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads.

        A KV head stays with its queries. When there are more ranks than KV heads, several ranks hold the same one and
        divide its queries.
        """
        group = num_heads // num_kv_heads
        if self.count <= num_kv_heads:
            own = self.share(num_kv_heads)
            return range(own.start * group, own.stop * group), own
        key = next(key for key in range(num_kv_heads) if self.index in Rank(key, num_kv_heads).share(self.count))
        holders = Rank(key, num_kv_heads).share(self.count)
        own = Rank(holders.index(self.index), len(holders)).share(group)
        return range(key * group + own.start, key * group + own.stop), range(key, key + bool(own))
