//! The KV blocks: who holds them, and which prefix each finished one stands for.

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
pub struct Key {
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
    holders: u32,
    key: Option<Key>,
    released_at: u64,
}

pub struct BlockPool {
    capacity: usize,
    /// Grows as blocks are first used.
    blocks: Vec<Block>,
    /// Reused before untouched blocks, which cost a CPU shard no memory yet.
    free: Vec<u32>,
    /// Cached blocks that nobody holds, by the time of their release.
    idle: BTreeMap<u64, u32>,
    cache: HashMap<Key, Cached>,
    clock: u64,
}

impl BlockPool {
    pub fn new(capacity: u32) -> Self {
        Self {
            capacity: capacity as usize,
            blocks: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            cache: HashMap::new(),
            clock: 0,
        }
    }

    /// How many blocks `allocate` can hand out.
    pub fn available(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.idle.len()
    }

    pub fn allocate(&mut self) -> Option<u32> {
        let block = self.free.pop().or_else(|| self.untouched()).or_else(|| self.evict())?;
        self.blocks[block as usize].holders = 1;
        Some(block)
    }

    pub fn find(&self, key: &Key) -> Option<Cached> {
        self.cache.get(key).cloned()
    }

    pub fn holders(&self, block: u32) -> u32 {
        self.blocks[block as usize].holders
    }

    /// Takes a share of a block that `find` returned.
    pub fn hold(&mut self, block: u32) {
        let state = &mut self.blocks[block as usize];
        if state.holders == 0 {
            self.idle.remove(&state.released_at);
        }
        state.holders += 1;
    }

    /// Gives up a block table, last block first, so that a prefix outlives its continuations in the cache.
    pub fn release(&mut self, table: &[u32]) {
        for &block in table.iter().rev() {
            let now = self.tick();
            let state = &mut self.blocks[block as usize];
            state.holders -= 1;
            if state.holders > 0 {
                continue;
            }
            if state.key.is_some() {
                state.released_at = now;
                self.idle.insert(now, block);
            } else {
                self.free.push(block);
            }
        }
    }

    /// Offers a computed block to the cache, which keeps an equal one if it has it. Returns the prefix that it ends.
    pub fn publish(&mut self, key: Key, block: u32) -> Prefix {
        if let Some(cached) = self.find(&key) {
            return cached.prefix;
        }
        let prefix = Prefix::Entry(self.tick());
        self.blocks[block as usize].key = Some(key.clone());
        self.cache.insert(key, Cached { block, prefix: prefix.clone() });
        prefix
    }

    /// Takes a block out of the cache. Those who hold it keep it.
    pub fn forget(&mut self, key: &Key) {
        let Some(Cached { block, .. }) = self.cache.remove(key) else { return };
        self.hold(block);
        self.blocks[block as usize].key = None;
        self.release(&[block]);
    }

    fn untouched(&mut self) -> Option<u32> {
        let block = self.blocks.len();
        (block < self.capacity).then(|| {
            self.blocks.push(Block::default());
            block as u32
        })
    }

    fn evict(&mut self) -> Option<u32> {
        let (_, block) = self.idle.pop_first()?;
        let key = self.blocks[block as usize].key.take().expect("an idle block is cached");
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
        let mut holders = vec![0; self.blocks.len()];
        tables.flatten().for_each(|&block| holders[block as usize] += 1);
        assert!(self.blocks.iter().map(|block| block.holders).eq(holders.iter().copied()), "holders are miscounted");
        let mut unheld: Vec<u32> = self.free.iter().chain(self.idle.values()).copied().collect();
        unheld.sort_unstable();
        let expected = (0..holders.len() as u32).filter(|&block| holders[block as usize] == 0);
        assert!(expected.eq(unheld), "a block has leaked, or is free twice");
        assert_eq!(self.cache.len(), self.blocks.iter().filter(|block| block.key.is_some()).count());
    }
}
