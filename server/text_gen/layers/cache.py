"""What a model keeps between steps, and the groups, pools and bytes that this comes to.

The check's memory plan, the answer to `Start` and every back end's allocation read the one `CacheLayout`.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Literal, NamedTuple

# Every group costs a block table for each request, so blocks may be padded by this factor to make fewer groups.
_TOLERATED_PADDING = 1.06
# Where no grouping is that tight, a request of this many tokens comes first, since long ones are what fills a cache.
_LONG_REQUEST, _TOLERATED_PADDING_WHEN_LONG = 32_768, 1.1
# A running request's own state, and snapshots at the end of its prompt and where that parts from another.
_STATES_PER_SLOT = 3
# Small states get more than that, up to one byte for this many of KV cache, so that snapshots last as long as blocks.
_KV_BYTES_PER_SPARE_STATE_BYTE = 16
# Until the cache holds a long request, states that no slot can take get one byte for this many of that request's.
_LONG_REQUEST_BYTES_PER_SNAPSHOT_BYTE = 10
# Beside its windows, a default cache has room for the prompt tokens of two of the largest default steps.
_TOKENS_IN_FLIGHT = 2 * 4096


# Integers have a float32 scale for each position and head.
Storage = Literal["float", "int16", "int8"]


class CacheFormat(NamedTuple):
    """How a back end stores keys and values."""

    block_size: int
    # Of a float.
    item_bytes: int
    # A head's values are padded to a multiple of this many.
    value_multiple: int = 1
    storage: Storage = "float"
    # For the keys that `storage` would spoil.
    wide_storage: Storage = "float"

    @staticmethod
    def of_torch(block_size: int, item_bytes: int, *, int8: bool) -> "CacheFormat":
        return CacheFormat(block_size, item_bytes, storage="int8" if int8 else "float")

    def bytes_of(self, count: int, storage: Storage) -> int:
        """Of one head. Integers come in pairs."""
        if storage == "float":
            return count * self.item_bytes
        return 4 + (count + count % 2) * (2 if storage == "int16" else 1)


@dataclass(frozen=True, eq=False)
class KvSpec:
    """This rank's keys and values of one attention layer. Layers that share them name the same object."""

    num_kv_heads: int
    head_dim: int
    # Only this many of the last positions are ever read.
    window: int | None = None
    # Before the layer was split among ranks.
    total_kv_heads: int | None = None
    # See `Heads.has_wide_keys`.
    has_wide_keys: bool = False

    def unsplit(self) -> "KvSpec":
        return replace(self, num_kv_heads=self.total_kv_heads or self.num_kv_heads)

    def block_bytes(self, form: CacheFormat) -> int:
        value_dim = self.head_dim + -self.head_dim % form.value_multiple
        head = sum(map(form.bytes_of, (self.head_dim, value_dim), self.storages(form)))
        return form.block_size * self.num_kv_heads * head

    def storages(self, form: CacheFormat) -> tuple[Storage, Storage]:
        """Of keys and of values."""
        return form.wide_storage if self.has_wide_keys else form.storage, form.storage


@dataclass(frozen=True, eq=False)
class LatentSpec:
    """One layer of latent attention. A position has one entry, which is the key and the value of all heads.

    So ranks cannot divide it, and each has all of it. To the scheduler it is full attention.
    """

    latent_dim: int
    rope_dim: int
    window = None

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    def unsplit(self) -> "LatentSpec":
        return self

    def block_bytes(self, form: CacheFormat) -> int:
        return form.block_size * sum(map(form.bytes_of, (self.latent_dim, self.rope_dim), self.storages(form)))

    def storages(self, form: CacheFormat) -> tuple[Storage, Storage]:
        """Of the latent and of the rope key, which is short and has no norm to keep it within 8 bits."""
        return form.storage, form.wide_storage if form.storage == "int8" else form.storage


@dataclass(frozen=True, eq=False)
class StateSpec:
    """This rank's recurrent state of one layer, which does not grow with the sequence.

    It is always float32, since a rounding error would be carried through every later position.
    """

    values: int
    # Before the layer was split among ranks.
    total_values: int | None = None

    def unsplit(self) -> "StateSpec":
        return replace(self, values=self.total_values or self.values)

    def block_bytes(self, form: CacheFormat) -> int:
        return 4 * self.values


AttentionSpec = KvSpec | LatentSpec
CacheSpec = AttentionSpec | StateSpec


class CacheGroup(NamedTuple):
    """Layers that share a block table. The protocol's message of this name explains the kinds."""

    kind: Literal["full", "window", "state"]
    window: int | None
    pool: int


class Placement(NamedTuple):
    """A layer has `size` bytes, from `offset` on, of each block in its group's table."""

    group: int
    pool: int
    offset: int
    size: int


@dataclass(frozen=True)
class CacheLayout:
    """The groups and pools are the same on every rank, and only their bytes differ.

    A cache's size is given as `blocks`: how many each attention group would have if they divided their pool evenly.
    That is the protocol's `cache_tokens` over the block size.
    """

    block_size: int
    groups: tuple[CacheGroup, ...]
    placements: dict[CacheSpec, Placement]
    # By pool: one block on this rank, and one block of the unsplit model.
    block_bytes: tuple[int, ...]
    unsplit_block_bytes: tuple[int, ...]

    @staticmethod
    def of(specs: Iterable[CacheSpec], form: CacheFormat) -> "CacheLayout":
        """All attention groups share one pool, so that none has blocks to spare while another runs out."""
        distinct = list(dict.fromkeys(specs))
        unsplit = {spec: spec.unsplit().block_bytes(form) for spec in distinct}
        members: list[tuple[CacheGroup, Sequence[CacheSpec]]] = [
            (CacheGroup("window" if layers[0].window else "full", layers[0].window, 0), layers)
            for layers in _group([spec for spec in distinct if not isinstance(spec, StateSpec)], unsplit)
        ]
        if states := [spec for spec in distinct if isinstance(spec, StateSpec)]:
            members.append((CacheGroup("state", None, 1 if members else 0), states))

        pools = members[-1][0].pool + 1
        placements, block_bytes, unsplit_bytes = {}, [0] * pools, [0] * pools
        for index, ((_, _, pool), layers) in enumerate(members):
            offset = 0
            for spec in layers:
                placements[spec] = Placement(index, pool, offset, spec.block_bytes(form))
                offset += placements[spec].size
            block_bytes[pool] = max(block_bytes[pool], offset)
            unsplit_bytes[pool] = max(unsplit_bytes[pool], sum(unsplit[spec] for spec in layers))
        groups = tuple(group for group, _ in members)
        return CacheLayout(form.block_size, groups, placements, tuple(block_bytes), tuple(unsplit_bytes))

    def pool_blocks(self, blocks: int, slots: int) -> tuple[int, ...]:
        """The blocks in each pool, for a cache of size `blocks`."""
        kv_blocks = blocks * self._attention_groups
        if self.groups[-1].kind != "state":
            return (kv_blocks,)
        # There are never more states than blocks for them to follow, and they take no more memory than those do.
        kv_bytes, state_bytes = kv_blocks * self.unsplit_block_bytes[0], max(self.unsplit_block_bytes[-1], 1)
        as_large = kv_bytes // state_bytes if kv_blocks else blocks
        wanted = max(_STATES_PER_SLOT * slots, as_large // _KV_BYTES_PER_SPARE_STATE_BYTE)
        snapshots = max(kv_bytes - self._long_request_bytes, 0) + self._first_snapshot_bytes
        states = max(min(wanted, as_large, slots + blocks), 2)
        states = min(states, slots + snapshots // state_bytes) if kv_blocks else states
        return (kv_blocks, states) if self._attention_groups else (states,)

    def total_bytes(self, blocks: int, slots: int) -> int:
        """What a cache of size `blocks` takes on this rank."""
        return sum(count * size for count, size in zip(self.pool_blocks(blocks, slots), self.block_bytes, strict=True))

    def least_blocks(self, length: int) -> int:
        """The size of the smallest cache that serves a request of `length` tokens."""
        return -(-sum(self._held(length)) // max(self._attention_groups, 1))

    def longest(self, blocks: int, limit: int) -> int:
        """The longest request, up to `limit`, that a cache of size `blocks` serves."""
        return bisect_right(range(1, limit + 1), blocks, key=self.least_blocks)

    def useful_blocks(self, slots: int, length: int) -> int:
        """The size of a cache in which every slot can have a request of `length` tokens at once."""
        states = _STATES_PER_SLOT * slots if self.groups[-1].kind == "state" else 0
        if not self._attention_groups:
            return states
        whole, in_flight = -(-length // self.block_size), _TOKENS_IN_FLIGHT // self.block_size
        for_tokens = sum(min(slots * held + in_flight, slots * whole) for held in self._held(length))
        kv_bytes = states * self.unsplit_block_bytes[-1]
        if (unmet := (states - slots) * self.unsplit_block_bytes[-1] - self._first_snapshot_bytes) > 0:
            kv_bytes = max(kv_bytes, self._long_request_bytes + unmet)
        for_states = -(-kv_bytes // max(self.unsplit_block_bytes[0], 1))
        return -(-max(for_tokens, for_states) // self._attention_groups)

    def _held(self, length: int) -> list[int]:
        """The blocks that a request cannot do without in each attention group, as the router counts them.

        A window may start inside a block. The scheduler cuts the chunks of a prompt to what there is beyond this.
        """
        whole = -(-length // self.block_size)
        return [
            min(whole, -(-(group.window - 1) // self.block_size) + 1) if group.window else whole
            for group in self.groups
            if group.kind != "state"
        ]

    @property
    def _long_request_bytes(self) -> int:
        return sum(self._held(_LONG_REQUEST)) * self.unsplit_block_bytes[0]

    @property
    def _first_snapshot_bytes(self) -> int:
        return self._long_request_bytes // _LONG_REQUEST_BYTES_PER_SNAPSHOT_BYTE

    @property
    def _attention_groups(self) -> int:
        return sum(group.kind != "state" for group in self.groups)


def blocks_within(budget: int, layouts: Sequence[CacheLayout], slots: int, limit: int) -> int:
    """The largest cache, up to size `limit`, whose parts on some ranks together take at most `budget` bytes."""
    sizes = range(1, limit + 1)
    return bisect_right(sizes, budget, key=lambda blocks: sum(layout.total_bytes(blocks, slots) for layout in layouts))


def _group(specs: Sequence[AttentionSpec], sizes: dict[CacheSpec, int]) -> list[list[AttentionSpec]]:
    """Cuts the layers of each window into as few groups as can be, all of about the same bytes."""
    windows = dict.fromkeys(spec.window for spec in specs)
    kinds = [[spec for spec in specs if spec.window == window] for window in windows]
    tokens = [min(window or _LONG_REQUEST, _LONG_REQUEST) for window in windows]

    def cut(layers: list[AttentionSpec], capacity: int) -> list[list[AttentionSpec]]:
        groups: list[list[AttentionSpec]] = []
        room = 0
        for spec in layers:
            if sizes[spec] > room or not groups:
                groups.append([])
                room = capacity
            groups[-1].append(spec)
            room -= sizes[spec]
        return groups

    def cost(capacity: int) -> tuple[float, float, int, int]:
        counts = [len(cut(layers, capacity)) for layers in kinds]
        held = [sum(sizes[spec] for spec in layers) for layers in kinds]
        padding = max(count * capacity / max(own, 1) for count, own in zip(counts, held, strict=True))
        when_long = capacity * sum(map(mul, counts, tokens)) / max(sum(map(mul, held, tokens)), 1)
        return max(when_long, _TOLERATED_PADDING_WHEN_LONG), max(padding, _TOLERATED_PADDING), sum(counts), capacity

    if len(kinds) <= 1:
        return kinds
    largest = max(sizes[spec] for spec in specs)
    capacities = {total for layers in kinds for total in accumulate(sizes[spec] for spec in layers) if total >= largest}
    best = min(capacities, key=cost)
    return [group for layers in kinds for group in cut(layers, best)]
