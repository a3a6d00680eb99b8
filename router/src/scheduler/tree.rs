//! The prefix tree: a node for each full block of tokens, with what each cache group still has of it.
//!
//! A node may have no blocks. A running sequence has its nodes before it computes them, and the nodes behind a window
//! or before a snapshot stay for as long as they lead to a block.

use std::{collections::HashMap, sync::Arc};

use super::messages::{Image, Request};

/// It is used again only when nothing refers to the node any more, so it cannot come to mean other tokens.
pub type NodeId = usize;

/// Names all that comes before a block.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Every later block is found by way of the first, so these keep those apart too.
    Root {
        scale: usize,
        salt: Option<Arc<str>>,
        adapter: Option<u64>,
    },
    Node(NodeId),
}

/// All that decides what a full block holds, and who may see it. It is compared in full, so a collision in the hash
/// table cannot cause a false hit.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct BlockKey {
    prefix: Prefix,
    tokens: Box<[u32]>,
    /// Those that overlap the block.
    images: Box<[Image]>,
}

impl BlockKey {
    /// The key of the block that follows `path`, once all its tokens have been seen.
    pub fn after(path: &[NodeId], request: &Request, scale: usize, block_size: usize) -> Option<Self> {
        let (start, keys) = (path.len() * block_size, &request.extra_keys);
        let tokens = request.tokens.get(start..start + block_size)?.into();
        let prefix = match path.last() {
            Some(&node) => Prefix::Node(node),
            None => Prefix::Root { scale, salt: keys.salt.clone(), adapter: keys.adapter },
        };
        let overlaps = |image: &&Image| image.positions.start < start + block_size && start < image.positions.end;
        Some(Self { prefix, tokens, images: keys.images.iter().filter(overlaps).cloned().collect() })
    }
}

struct Node {
    /// `None` once nobody may find it.
    key: Option<Arc<BlockKey>>,
    /// By cache group. That of a state group is a snapshot of the state after the node's last token.
    blocks: Box<[Option<u32>]>,
    /// Its children, its blocks, and the running sequences whose path ends here.
    ref_count: u32,
    /// How many running sequences want a snapshot here.
    snapshot_requests: u32,
}

pub struct PrefixTree {
    num_groups: usize,
    nodes: Vec<Node>,
    unused: Vec<NodeId>,
    by_key: HashMap<Arc<BlockKey>, NodeId>,
}

impl PrefixTree {
    pub fn new(num_groups: usize) -> Self {
        Self { num_groups, nodes: Vec::new(), unused: Vec::new(), by_key: HashMap::new() }
    }

    pub fn num_nodes(&self) -> usize {
        self.nodes.len() - self.unused.len()
    }

    pub fn find(&self, key: &BlockKey) -> Option<NodeId> {
        self.by_key.get(key).copied()
    }

    /// Appends the node for `key` to a running sequence's path. Says whether the tree had it already.
    pub fn extend(&mut self, path: &mut Vec<NodeId>, key: BlockKey) -> bool {
        let found = self.find(&key);
        let node = found.unwrap_or_else(|| self.insert(key));
        self.nodes[node].ref_count += 1;
        self.release_path(path);
        path.push(node);
        found.is_some()
    }

    pub fn release_path(&mut self, path: &[NodeId]) {
        if let Some(&last) = path.last() {
            self.release(last);
        }
    }

    /// Makes a first block, and so all that follows it, impossible to find. Eviction then clears them away.
    pub fn invalidate(&mut self, first: &BlockKey) {
        if let Some(node) = self.by_key.remove(first) {
            self.nodes[node].key = None;
        }
    }

    pub fn block(&self, node: NodeId, group: usize) -> Option<u32> {
        self.nodes[node].blocks[group]
    }

    /// The node has no block for that group.
    pub fn put_block(&mut self, node: NodeId, group: usize, block: u32) {
        self.nodes[node].blocks[group] = Some(block);
        self.nodes[node].ref_count += 1;
    }

    pub fn take_block(&mut self, node: NodeId, group: usize) -> Option<u32> {
        let block = self.nodes[node].blocks[group].take()?;
        self.release(node);
        Some(block)
    }

    pub fn wants_snapshot(&self, node: NodeId) -> bool {
        self.nodes[node].snapshot_requests > 0
    }

    pub fn request_snapshot(&mut self, node: NodeId) {
        self.nodes[node].snapshot_requests += 1;
    }

    pub fn withdraw_snapshot_request(&mut self, node: NodeId) {
        self.nodes[node].snapshot_requests -= 1;
    }

    fn insert(&mut self, key: BlockKey) -> NodeId {
        if let Prefix::Node(parent) = key.prefix {
            self.nodes[parent].ref_count += 1;
        }
        let node = self.unused.pop().unwrap_or_else(|| {
            let blocks = vec![None; self.num_groups].into();
            self.nodes.push(Node { key: None, blocks, ref_count: 0, snapshot_requests: 0 });
            self.nodes.len() - 1
        });
        let key = Arc::new(key);
        self.nodes[node].key = Some(key.clone());
        self.by_key.insert(key, node);
        node
    }

    /// Gives up a reference, and removes the nodes that lead to nothing any more.
    fn release(&mut self, mut node: NodeId) {
        loop {
            self.nodes[node].ref_count -= 1;
            if self.nodes[node].ref_count > 0 {
                return;
            }
            self.unused.push(node);
            let Some(key) = self.nodes[node].key.take() else { return };
            self.by_key.remove(&key);
            let Prefix::Node(parent) = key.prefix else { return };
            node = parent;
        }
    }

    /// Checks that the tree's books agree with the pools' and the running sequences'.
    #[cfg(test)]
    pub fn audit(
        &self,
        cached: impl Iterator<Item = (super::blocks::Entry, u32)>,
        path_ends: impl Iterator<Item = NodeId>,
        requested: impl Iterator<Item = NodeId>,
    ) {
        let (mut ref_counts, mut requests, mut blocks) = (vec![0; self.nodes.len()], vec![0; self.nodes.len()], 0);
        for ((node, group), block) in cached {
            assert_eq!(self.block(node, group), Some(block), "the tree has lost a cached block");
            ref_counts[node] += 1;
            blocks += 1;
        }
        assert_eq!(self.nodes.iter().flat_map(|node| &node.blocks).flatten().count(), blocks, "a node is out of date");
        for key in self.by_key.keys() {
            if let Prefix::Node(parent) = key.prefix {
                ref_counts[parent] += 1;
            }
        }
        path_ends.for_each(|node| ref_counts[node] += 1);
        requested.for_each(|node| requests[node] += 1);
        assert!(self.nodes.iter().map(|node| &node.ref_count).eq(&ref_counts), "a node's references are miscounted");
        assert!(self.nodes.iter().map(|node| &node.snapshot_requests).eq(&requests), "a snapshot is wanted by nobody");
        assert_eq!(self.num_nodes(), ref_counts.iter().filter(|&&count| count > 0).count(), "a node has leaked");
    }
}
