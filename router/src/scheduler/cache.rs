//! The KV cache manager: keeps the block pools and the prefix tree in step, and finds prefix hits.

use super::{
    blocks::BlockPool,
    messages::Config,
    sequence::Sequence,
    tree::{BlockKey, NodeId, PrefixTree},
};

pub struct Cache {
    pub pools: Vec<BlockPool>,
    pub tree: PrefixTree,
    /// By cache group.
    pool_of: Vec<usize>,
    /// Orders the releases of all pools.
    clock: u64,
}

impl Cache {
    pub fn new(config: &Config) -> Self {
        Self {
            pools: config.pool_blocks.iter().map(|&blocks| BlockPool::new(blocks)).collect(),
            tree: PrefixTree::new(config.groups.len()),
            pool_of: config.groups.iter().map(|group| group.pool).collect(),
            clock: 0,
        }
    }

    pub fn num_free_blocks(&self, pool: usize) -> usize {
        self.pools[pool].num_free_blocks()
    }

    /// The caller has counted the free blocks.
    pub fn allocate(&mut self, group: usize) -> u32 {
        let pool = self.pool_of[group];
        self.pools[pool].allocate().unwrap_or_else(|| {
            let (_, (node, group)) = self.pools[pool].least_recently_used().expect("the blocks were counted");
            self.evict(node, group);
            self.pools[pool].allocate().expect("a block was evicted")
        })
    }

    pub fn free(&mut self, group: usize, block: u32) {
        self.clock += 1;
        self.pools[self.pool_of[group]].free(block, self.clock);
    }

    pub fn ref_count(&self, group: usize, block: u32) -> u32 {
        self.pools[self.pool_of[group]].ref_count(block)
    }

    /// Adds a reference to a block of a prefix hit.
    pub fn touch(&mut self, node: NodeId, group: usize) -> u32 {
        let block = self.tree.block(node, group).expect("a hit has its blocks");
        self.pools[self.pool_of[group]].touch(block);
        block
    }

    /// Offers the cache a block that a running sequence has computed.
    ///
    /// It replaces an equal one that nobody holds, which could be evicted while the sequence runs and leave a gap.
    pub fn cache_block(&mut self, node: NodeId, group: usize, block: u32) {
        if self.tree.block(node, group).is_none_or(|equal| self.ref_count(group, equal) == 0) {
            self.evict(node, group);
            self.tree.put_block(node, group, block);
            self.pools[self.pool_of[group]].cache(block, (node, group));
        }
    }

    /// Takes a node's block out of the cache, if it has one. Those who hold the block keep it.
    pub fn evict(&mut self, node: NodeId, group: usize) {
        if let Some(block) = self.tree.take_block(node, group) {
            self.pools[self.pool_of[group]].uncache(block);
        }
    }

    /// One block can keep a long path alive, so the size of the pools does not bound that of the tree.
    pub fn limit_nodes(&mut self, most: usize) {
        while self.tree.num_nodes() > most
            && let Some((_, (node, group))) = self.pools.iter().filter_map(BlockPool::least_recently_used).min()
        {
            self.evict(node, group);
        }
    }

    /// The nodes of a waiting sequence's longest prefix hit.
    pub fn find_hit(&self, sequence: &Sequence, config: &Config) -> Vec<NodeId> {
        let (mut path, scale) = (Vec::new(), sequence.scale(config));
        let nodes = std::iter::from_fn(|| {
            let node = self.tree.find(&BlockKey::after(&path, &sequence.request, scale, config.block_size)?)?;
            path.push(node);
            Some(node)
        });
        let hit = self.longest_hit(sequence, 0, nodes, config);
        path.truncate(hit);
        path
    }

    /// The last block boundary at which every group can resume, for a sequence that can at `start` and goes on
    /// through `nodes`.
    pub fn longest_hit(
        &self,
        sequence: &Sequence,
        start: usize,
        nodes: impl Iterator<Item = NodeId>,
        config: &Config,
    ) -> usize {
        // No hit may end at this boundary or before it, since it would need a block that is missing.
        let mut barred = start;
        let mut longest = start;
        for (index, node) in (start..sequence.reusable_blocks(config)).zip(nodes) {
            for (_, group) in config.groups.iter().enumerate().filter(|(id, _)| self.tree.block(node, *id).is_none()) {
                barred = barred.max(index.saturating_add(group.kind.blocks_to_resume(config.block_size)));
            }
            if barred == usize::MAX {
                break;
            }
            if index + 1 > barred && sequence.can_stop_at((index + 1) * config.block_size) {
                longest = index + 1;
            }
        }
        longest
    }
}
