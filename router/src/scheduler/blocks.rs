//! The block pool and the prefix cache: each KV block's reference count, and which prefix each full one stands for.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

/// Names all the tokens before a block. An entry's number is never used again, so it cannot come to mean other tokens.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Every later block is found by way of the first, so the salt keeps those apart too.
    Empty {
        scale: usize,
        salt: Option<Arc<str>>,
    },
    Entry(u64),
}

/// What a full block holds. Tokens and salts are compared in full, so a hash collision cannot cause a false hit.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BlockKey {
    pub prefix: Prefix,
    pub tokens: Box<[u32]>,
}

#[derive(Debug, Clone)]
pub struct Cached {
    pub block: u32,
    /// The prefix that ends with this block.
    pub prefix: Prefix,
}

#[derive(Default)]
struct Block {
    ref_count: u32,
    key: Option<BlockKey>,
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
    cache: HashMap<BlockKey, Cached>,
    clock: u64,
}

impl BlockPool {
    pub fn new(capacity: u32) -> Self {
        Self {
            capacity: capacity as usize,
            blocks: Vec::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            cache: HashMap::new(),
            clock: 0,
        }
    }

    /// How many blocks `allocate` can hand out.
    pub fn num_free_blocks(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.evictable.len()
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let block = self.free.pop().or_else(|| self.untouched()).or_else(|| self.evict())?;
        self.blocks[block as usize].ref_count = 1;
        Some(block)
    }

    pub fn find(&self, key: &BlockKey) -> Option<Cached> {
        self.cache.get(key).cloned()
    }

    pub fn ref_count(&self, block: u32) -> u32 {
        self.blocks[block as usize].ref_count
    }

    /// Adds a reference to a block that `find` returned.
    pub fn touch(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        if state.ref_count == 0 {
            self.evictable.remove(&state.released_at);
        }
        state.ref_count += 1;
    }

    /// Gives up a block table, last block first, so that a prefix outlives its continuations in the cache.
    pub fn free(&mut self, table: &[u32]) {
        for &block in table.iter().rev() {
            let now = self.tick();
            let state = &mut self.blocks[block as usize];
            state.ref_count -= 1;
            if state.ref_count > 0 {
                continue;
            }
            if state.key.is_some() {
                state.released_at = now;
                self.evictable.insert(now, block);
            } else {
                self.free.push(block);
            }
        }
    }

    /// Offers a computed block to the cache, which keeps an equal one if it has it. Returns the prefix that it ends.
    pub fn cache_block(&mut self, key: BlockKey, block: u32) -> Prefix {
        if let Some(cached) = self.find(&key) {
            return cached.prefix;
        }
        let prefix = Prefix::Entry(self.tick());
        self.blocks[block as usize].key = Some(key.clone());
        self.cache.insert(key, Cached { block, prefix: prefix.clone() });
        prefix
    }

    /// Takes a block out of the cache. Those who hold it keep it.
    pub fn invalidate(&mut self, key: &BlockKey) {
        let Some(Cached { block, .. }) = self.cache.remove(key) else { return };
        self.touch(block);
        self.blocks[block as usize].key = None;
        self.free(&[block]);
    }

    fn untouched(&mut self) -> Option<u32> {
        let block = self.blocks.len();
        (block < self.capacity).then(|| {
            self.blocks.push(Block::default());
            block as u32
        })
    }

    fn evict(&mut self) -> Option<u32> {
        let (_, block) = self.evictable.pop_first()?;
        let key = self.blocks[block as usize].key.take().expect("an evictable block is cached");
        self.cache.remove(&key);
        Some(block)
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Checks that the pool's books agree with the block tables.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a [u32]>) {
        let mut ref_counts = vec![0; self.blocks.len()];
        tables.flatten().for_each(|&block| ref_counts[block as usize] += 1);
        assert!(
            self.blocks.iter().map(|block| block.ref_count).eq(ref_counts.iter().copied()),
            "references are miscounted"
        );
        let mut unheld: Vec<u32> = self.free.iter().chain(self.evictable.values()).copied().collect();
        unheld.sort_unstable();
        let expected = (0..ref_counts.len() as u32).filter(|&block| ref_counts[block as usize] == 0);
        assert!(expected.eq(unheld), "a block has leaked, or is free twice");
        assert_eq!(self.cache.len(), self.blocks.iter().filter(|block| block.key.is_some()).count());
    }
}
