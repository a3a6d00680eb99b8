//! What a running sequence holds: a slot, a block table for each cache group, and its path in the prefix tree.

use std::collections::VecDeque;

use super::{
    cache::Cache,
    groups::CacheKind,
    messages::{BlockEdit, Config},
    sequence::Sequence,
    snapshots::Snapshots,
    tree::{BlockKey, NodeId},
};

#[derive(Default)]
pub struct BlockTable {
    /// The index of the first block. Those before it are behind the window.
    pub first: usize,
    pub blocks: VecDeque<u32>,
    /// The index up to which the shards have it.
    sent: usize,
}

impl BlockTable {
    fn end(&self) -> usize {
        self.first + self.blocks.len()
    }
}

pub struct Running {
    pub sequence: Sequence,
    pub slot: u32,
    /// The scale that it was admitted at.
    pub scale: usize,
    /// Whether the shards have been sent the sequence.
    pub is_sent: bool,
    /// By cache group.
    pub tables: Vec<BlockTable>,
    /// Positions that are computed, or will be by a step in flight. Drafts count once they are accepted.
    pub num_computed_tokens: usize,
    /// Those of them that came from the cache, or whose result is back.
    pub num_confirmed_tokens: usize,
    /// The node of each full block of its tokens, computed or not. Empty if blocks are not shared.
    pub path: Vec<NodeId>,
    pub snapshots: Snapshots,
    /// Whether an older request was computing its next prefix hit when this one last looked.
    pub waits_for_block: bool,
    reserved_chunk: usize,
}

impl Running {
    pub fn new(sequence: Sequence, slot: u32, cache: &mut Cache, config: &Config) -> Self {
        let mut running = Self {
            slot,
            scale: sequence.scale(config),
            is_sent: false,
            tables: config.groups.iter().map(|_| BlockTable::default()).collect(),
            num_computed_tokens: 0,
            num_confirmed_tokens: 0,
            path: Vec::new(),
            snapshots: Snapshots::default(),
            waits_for_block: false,
            reserved_chunk: sequence.reserved_chunk(config),
            sequence,
        };
        let num_shared_nodes = running.extend_path(cache, config);
        running.request_snapshots(num_shared_nodes, cache, config);
        running
    }

    /// Gives up all that it holds, last block first, so that a prefix outlives its continuations in the cache.
    pub fn free(mut self, cache: &mut Cache) -> Sequence {
        self.free_blocks_from(0, cache);
        self.snapshots.free(cache);
        cache.tree.release_path(&self.path);
        self.sequence
    }

    /// Whether all that it has left to compute is its last sampled token.
    pub fn is_decoding(&self) -> bool {
        self.num_computed_tokens >= self.sequence.request.prompt_length
            && self.num_computed_tokens + 1 == self.sequence.num_tokens()
    }

    pub fn is_prefilling(&self) -> bool {
        !self.is_decoding() && !self.sequence.reached_max_tokens()
    }

    /// How many more blocks of a pool it needs at its peak on the way to its next token.
    pub fn reserved_blocks(&self, pool: usize, config: &Config) -> usize {
        if self.sequence.reached_max_tokens() {
            return 0;
        }
        let peak = config.peak_blocks(pool, self.num_confirmed_tokens, self.sequence.num_tokens(), self.reserved_chunk);
        let held = config.groups_in(pool).map(|(group, _)| self.tables[group].blocks.len()).sum();
        peak.min(config.pool_blocks[pool] as usize).saturating_sub(held)
    }

    /// How many more blocks of a pool it takes to hold `length` positions.
    pub fn num_blocks_to_allocate(&self, pool: usize, length: usize, config: &Config) -> usize {
        let missing =
            |(group, kind): (usize, CacheKind)| kind.end_block(length, config.block_size) - self.tables[group].end();
        config.groups_in(pool).map(missing).sum()
    }

    /// How many positions it can hold with the blocks that `more` gives it of each pool.
    pub fn capacity(&self, more: impl Fn(usize) -> usize, config: &Config) -> usize {
        let in_pool = |pool| {
            let (group, _) = config.groups_in(pool).find(|(_, kind)| *kind != CacheKind::State)?;
            Some((self.tables[group].end() + more(pool) / config.attention_groups_in(pool)) * config.block_size)
        };
        config.pools().filter_map(in_pool).min().unwrap_or(usize::MAX)
    }

    /// Gets the blocks for `length` positions, and tells the shards of all that are new to them.
    pub fn allocate(&mut self, length: usize, edits: &mut Vec<BlockEdit>, cache: &mut Cache, config: &Config) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            let end = config.groups[group].kind.end_block(length, config.block_size);
            table.blocks.extend((table.end()..end).map(|_| cache.allocate(group)));
            let edit = |index| BlockEdit { slot: self.slot, group, index, block: table.blocks[index - table.first] };
            edits.extend((table.sent.max(table.first)..end).map(edit));
            table.sent = end;
        }
    }

    /// The nodes of the full blocks that it has neither taken from the cache nor offered to it, each with its index.
    pub fn uncached_nodes(&self, config: &Config) -> impl Iterator<Item = (usize, NodeId)> {
        self.path.iter().copied().enumerate().skip(self.num_confirmed_tokens / config.block_size)
    }

    /// Whether it is at a block boundary with no row in flight, so that another request's blocks would do from here.
    pub fn can_take_cached(&self, config: &Config) -> bool {
        self.sequence.rows_in_flight == 0 && self.num_computed_tokens.is_multiple_of(config.block_size)
    }

    /// Skips to the end of its longest prefix hit, and returns how many tokens that saved.
    pub fn take_cached(&mut self, cache: &mut Cache, config: &Config) -> usize {
        if !self.can_take_cached(config) {
            return 0;
        }
        let (size, nodes) = (config.block_size, self.uncached_nodes(config).map(|(_, node)| node));
        let start = self.num_computed_tokens / size;
        let end = cache.longest_hit(&self.sequence, start, nodes, config);
        if end == start {
            return 0;
        }
        (self.num_computed_tokens, self.num_confirmed_tokens) = (end * size, end * size);
        self.free_behind_windows(cache, config);
        for (group, table) in self.tables.iter_mut().enumerate() {
            if config.groups[group].kind != CacheKind::State {
                table.blocks.extend(self.path[table.end()..end].iter().map(|&node| cache.touch(node, group)));
            }
        }
        self.snapshots.resume_from(self.path[end - 1], cache, config);
        self.waits_for_block = false;
        (end - start) * size
    }

    /// Takes in that the first `length` positions are good, and offers the cache the full blocks among them.
    ///
    /// Only then are the blocks behind a window given back. Any sooner, they could have a new owner when offered.
    pub fn confirm(&mut self, length: usize, cache: &mut Cache, config: &Config) {
        self.extend_path(cache, config);
        let full_blocks = length / config.block_size;
        for (index, node) in self.uncached_nodes(config).take_while(|(index, _)| *index < full_blocks) {
            for (group, table) in self.tables.iter().enumerate() {
                if config.groups[group].kind != CacheKind::State {
                    cache.cache_block(node, group, table.blocks[index - table.first]);
                }
            }
        }
        self.num_confirmed_tokens = length;
        self.free_behind_windows(cache, config);
    }

    /// Keeps the positions of the accepted drafts, and gives back the blocks that only the others or a lookahead needed.
    pub fn roll_back(&mut self, length: usize, cache: &mut Cache, config: &Config) {
        self.num_computed_tokens = length;
        self.free_blocks_from(length.div_ceil(config.block_size), cache);
    }

    /// Returns how many of the added nodes the tree had already.
    fn extend_path(&mut self, cache: &mut Cache, config: &Config) -> usize {
        let mut shared = 0;
        while config.share_blocks
            && let Some(key) = BlockKey::after(&self.path, &self.sequence.request, self.scale, config.block_size)
        {
            shared += usize::from(cache.tree.extend(&mut self.path, key));
        }
        shared
    }

    fn free_behind_windows(&mut self, cache: &mut Cache, config: &Config) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            let first = config.groups[group].kind.first_block(self.num_confirmed_tokens, config.block_size);
            let behind = (first - table.first).min(table.blocks.len());
            table.blocks.drain(..behind).for_each(|block| cache.free(group, block));
            table.first = first;
        }
    }

    /// Goes through the groups side by side, since a block is of no use in the cache without the others at its index.
    fn free_blocks_from(&mut self, start: usize, cache: &mut Cache) {
        let end = self.tables.iter().map(BlockTable::end).max().unwrap_or(0);
        for index in (start..end).rev() {
            for (group, table) in self.tables.iter_mut().enumerate() {
                if table.end() > index
                    && let Some(block) = table.blocks.pop_back()
                {
                    cache.free(group, block);
                    table.sent = table.sent.min(index);
                }
            }
        }
    }
}
