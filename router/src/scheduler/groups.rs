//! Cache groups: which blocks each kind of layer needs, and so how many a request holds at its peak.

use super::messages::Config;

/// Layers that keep the same kind of cache and share a block table.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CacheGroup {
    pub kind: CacheKind,
    /// A pool has either state groups or attention groups.
    pub pool: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CacheKind {
    /// Attention that reads every earlier position.
    Full,
    /// Sliding-window attention that reads this many positions, its own included.
    Window(usize),
    /// Recurrent state: one block, which each row changes in place.
    State,
}

impl CacheKind {
    /// The first entry of the block table that a row from `position` on reads.
    pub fn first_block(self, position: usize, block_size: usize) -> usize {
        match self {
            Self::Window(window) => (position + 1).saturating_sub(window) / block_size,
            Self::Full | Self::State => 0,
        }
    }

    /// Where the block table ends once it holds `length` positions.
    pub fn end_block(self, length: usize, block_size: usize) -> usize {
        if self == Self::State { 1 } else { length.div_ceil(block_size) }
    }

    /// For how many of the blocks before a prefix hit's end this group must have something in the cache.
    pub fn blocks_to_resume(self, block_size: usize) -> usize {
        match self {
            Self::Full => usize::MAX,
            Self::Window(window) => (window - 1).div_ceil(block_size),
            Self::State => 1,
        }
    }
}

impl Config {
    pub(super) fn pools(&self) -> std::ops::Range<usize> {
        0..self.pool_blocks.len()
    }

    /// The groups that draw on a pool, each with its index.
    pub(super) fn groups_in(&self, pool: usize) -> impl Iterator<Item = (usize, CacheKind)> {
        let groups = self.groups.iter().enumerate();
        groups.filter(move |(_, group)| group.pool == pool).map(|(index, group)| (index, group.kind))
    }

    /// How many blocks of a pool it takes to make room for one more block of tokens.
    pub fn attention_groups_in(&self, pool: usize) -> usize {
        self.groups_in(pool).filter(|(_, kind)| *kind != CacheKind::State).count()
    }

    pub(super) fn state_groups(&self) -> impl Iterator<Item = usize> {
        (0..self.groups.len()).filter(|&group| self.groups[group].kind == CacheKind::State)
    }

    /// Whether a prefix hit needs a snapshot of recurrent state.
    pub(super) fn takes_snapshots(&self) -> bool {
        self.share_blocks && self.state_groups().next().is_some()
    }

    /// The most blocks of a pool that a sequence holds on its way from `start` to `length`, `chunk` positions at a time.
    pub(super) fn peak_blocks(&self, pool: usize, start: usize, length: usize, chunk: usize) -> usize {
        let size = self.block_size;
        let peak = |(_, kind): (usize, CacheKind)| {
            let all = kind.end_block(length, size) - kind.first_block(start, size);
            match kind {
                // The first position that is read may be the last of its block.
                CacheKind::Window(window) => all.min((window + chunk - 2).div_ceil(size) + 1),
                CacheKind::Full | CacheKind::State => all,
            }
        };
        self.groups_in(pool).map(peak).sum()
    }

    /// How many positions beyond its windows a prompt reserves blocks for: those of the steps in flight, but no more
    /// than a quarter of the cache, so that it leaves room for others. It also uses what nobody has reserved.
    pub(super) fn reserved_chunk(&self) -> usize {
        let share = |pool| (self.pool_blocks[pool] as usize).checked_div(self.attention_groups_in(pool));
        let quarters = self.pools().filter_map(share).map(|blocks| blocks * self.block_size / 4);
        quarters.fold(self.pipeline_depth * self.prefill_tokens, usize::min)
    }

    /// The longest sequence, up to `limit`, that the cache can serve if its rows need not exceed `chunk` positions.
    pub fn longest_sequence(&self, chunk: usize, limit: usize) -> usize {
        let fits = |length| {
            let chunk = if self.can_chunk { chunk } else { length };
            self.pools().all(|pool| self.peak_blocks(pool, 0, length, chunk) <= self.pool_blocks[pool] as usize)
        };
        let (mut longest, mut too_long) = (0, limit + 1);
        while longest + 1 < too_long {
            let middle = longest.midpoint(too_long);
            *if fits(middle) { &mut longest } else { &mut too_long } = middle;
        }
        longest
    }
}
