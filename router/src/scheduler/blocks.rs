//! A block pool: each block's reference count, and the order in which cached blocks are evicted.

use std::collections::BTreeMap;

use super::tree::NodeId;

/// Where the prefix cache keeps a block: a node, and a cache group.
pub type Entry = (NodeId, usize);

#[derive(Default)]
struct Block {
    ref_count: u32,
    entry: Option<Entry>,
    released_at: u64,
}

pub struct BlockPool {
    capacity: usize,
    /// Grows as blocks are first used.
    blocks: Vec<Block>,
    /// Reused before untouched blocks, which cost a CPU shard no memory yet.
    free: Vec<u32>,
    /// Cached blocks with no references, by the time of the last one's release. The first is evicted first (LRU).
    evictable: BTreeMap<u64, u32>,
}

impl BlockPool {
    pub fn new(capacity: u32) -> Self {
        Self { capacity: capacity as usize, blocks: Vec::new(), free: Vec::new(), evictable: BTreeMap::new() }
    }

    /// With those that can be evicted.
    pub fn num_free_blocks(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.evictable.len()
    }

    /// The share of the blocks that have references.
    pub fn usage(&self) -> f64 {
        1.0 - self.num_free_blocks() as f64 / self.capacity as f64
    }

    /// A block that is not cached, if there is one to be had without evicting.
    pub fn allocate(&mut self) -> Option<u32> {
        let block = self.free.pop().or_else(|| self.untouched())?;
        self.blocks[block as usize].ref_count = 1;
        Some(block)
    }

    pub fn ref_count(&self, block: u32) -> u32 {
        self.blocks[block as usize].ref_count
    }

    /// Adds a reference to a cached block.
    pub fn touch(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        if state.ref_count == 0 {
            self.evictable.remove(&state.released_at);
        }
        state.ref_count += 1;
    }

    /// Gives up a reference. `now` is later at every call.
    pub fn free(&mut self, block: u32, now: u64) {
        let state = &mut self.blocks[block as usize];
        state.ref_count -= 1;
        if state.ref_count > 0 {
            return;
        }
        if state.entry.is_some() {
            state.released_at = now;
            self.evictable.insert(now, block);
        } else {
            self.free.push(block);
        }
    }

    /// Notes that a block with a reference has entered the prefix cache.
    pub fn cache(&mut self, block: u32, entry: Entry) {
        self.blocks[block as usize].entry = Some(entry);
    }

    /// Notes that a block has left the prefix cache. Those who hold it keep it.
    pub fn uncache(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        state.entry = None;
        if state.ref_count == 0 {
            self.evictable.remove(&state.released_at);
            self.free.push(block);
        }
    }

    /// The block to evict next: when it was released, and where it is cached.
    pub fn least_recently_used(&self) -> Option<(u64, Entry)> {
        let (&released_at, &block) = self.evictable.first_key_value()?;
        Some((released_at, self.blocks[block as usize].entry.expect("an evictable block is cached")))
    }

    fn untouched(&mut self) -> Option<u32> {
        let block = self.blocks.len();
        (block < self.capacity).then(|| {
            self.blocks.push(Block::default());
            block as u32
        })
    }

    /// Checks that the pool's books agree with the references that there are, and returns its cached blocks.
    #[cfg(test)]
    pub fn audit(&self, references: impl Iterator<Item = u32>) -> impl Iterator<Item = (Entry, u32)> {
        let mut ref_counts = vec![0; self.blocks.len()];
        references.for_each(|block| ref_counts[block as usize] += 1);
        assert!(self.blocks.iter().map(|block| &block.ref_count).eq(&ref_counts), "references are miscounted");
        let mut unheld: Vec<u32> = self.free.iter().chain(self.evictable.values()).copied().collect();
        unheld.sort_unstable();
        let expected = (0..ref_counts.len() as u32).filter(|&block| ref_counts[block as usize] == 0);
        assert!(expected.eq(unheld), "a block has leaked, or is free twice");
        assert!(self.free.iter().all(|&block| self.blocks[block as usize].entry.is_none()), "a free block is cached");
        self.blocks.iter().zip(0..).filter_map(|(state, block)| Some((state.entry?, block)))
    }
}
