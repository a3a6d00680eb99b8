//! Snapshots of recurrent state, without which a model that has such state can take no prefix hit.
//!
//! State changes in place, and is a step further when a result arrives. So the copy is ordered in the step whose row
//! ends at a block boundary, and enters the cache with that step's result.
//!
//! Two snapshots are requested for each sequence, and any row that would pass one of them ends there: at its last
//! block boundary, for a repeat of it, and where it parts from the sequences before it, for the next one that does.
//! Of its other snapshots it keeps only the latest, which serves a resume after preemption and a chat's next turn.

use std::collections::VecDeque;

use super::{
    Scheduler,
    allocation::Running,
    cache::Cache,
    messages::{Config, StateCopy, Step},
    plan::{Plan, Reserved},
    tree::NodeId,
};

/// A running sequence's snapshots. Each is a block for every state group.
#[derive(Default)]
pub struct Snapshots {
    /// The nodes at which it has requested one, each with its index in the path.
    pub requested: Vec<(usize, NodeId)>,
    /// The group and block of each part of the one that its next row starts from.
    to_restore: Vec<(usize, u32)>,
    /// The position, group and block of each part of those that steps in flight take.
    in_flight: VecDeque<(usize, usize, u32)>,
    /// The last that it took though nobody had requested it.
    latest: Option<NodeId>,
}

impl Snapshots {
    /// Holds on to a prefix hit's snapshot until a step restores it.
    pub fn resume_from(&mut self, node: NodeId, cache: &mut Cache, config: &Config) {
        self.to_restore.drain(..).for_each(|(group, block)| cache.free(group, block));
        self.to_restore.extend(config.state_groups().map(|group| (group, cache.touch(node, group))));
    }

    /// The group and block of all that it holds.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, u32)> {
        self.to_restore.iter().copied().chain(self.in_flight.iter().map(|&(_, group, block)| (group, block)))
    }

    pub fn free(self, cache: &mut Cache) {
        self.blocks().for_each(|(group, block)| cache.free(group, block));
        self.requested.iter().for_each(|&(_, node)| cache.tree.withdraw_snapshot_request(node));
    }
}

impl Running {
    pub fn request_snapshots(&mut self, num_shared_nodes: usize, cache: &mut Cache, config: &Config) {
        if !config.takes_snapshots() {
            return;
        }
        let last = (self.sequence.request.tokens.len() - 1) / config.block_size;
        for most in [num_shared_nodes.min(last), last] {
            if let Some(blocks) = (1..=most).rfind(|blocks| self.sequence.can_stop_at(blocks * config.block_size)) {
                cache.tree.request_snapshot(self.path[blocks - 1]);
                self.snapshots.requested.push((blocks - 1, self.path[blocks - 1]));
            }
        }
    }

    /// Where a chunk that may end from `least` to `most` does so, for the sake of a snapshot.
    pub fn chunk_end_for_snapshot(&self, least: usize, most: usize, cache: &Cache, config: &Config) -> usize {
        let size = config.block_size;
        let is_due = |&blocks: &usize| {
            let node = self.path.get(blocks - 1);
            node.is_some_and(|&node| cache.tree.wants_snapshot(node) && !has_snapshot(node, cache, config))
        };
        match (least.div_ceil(size)..=most / size).find(is_due) {
            Some(blocks) => blocks * size,
            None if most < self.sequence.num_tokens() && most / size * size >= least => most / size * size,
            None => most,
        }
    }

    /// A source may be handed on at once: whatever overwrites it comes later in the step than this copy.
    pub fn restore_state(&mut self, restores: &mut Vec<StateCopy>, cache: &mut Cache) {
        for (group, source) in self.snapshots.to_restore.drain(..) {
            restores.push(StateCopy { group, source, destination: self.tables[group].blocks[0] });
            cache.free(group, source);
        }
    }

    /// Takes in the snapshot of a row that ended at `end`, if it had one. After a rejected draft it is of no use.
    pub fn cache_snapshot(&mut self, end: usize, cache: &mut Cache, config: &Config) {
        let Snapshots { in_flight, latest, .. } = &mut self.snapshots;
        let parts = in_flight.iter().take_while(|(position, ..)| *position == end).count();
        if parts > 0 && self.num_confirmed_tokens == end {
            if let Some(earlier) = latest.take().filter(|&node| !cache.tree.wants_snapshot(node)) {
                config.state_groups().for_each(|group| cache.evict(earlier, group));
            }
            let node = self.path[end / config.block_size - 1];
            *latest = (!cache.tree.wants_snapshot(node) && !has_snapshot(node, cache, config)).then_some(node);
            in_flight.range(..parts).for_each(|&(_, group, block)| cache.cache_block(node, group, block));
        }
        in_flight.drain(..parts).for_each(|(_, group, block)| cache.free(group, block));
    }
}

impl Scheduler {
    /// Lets a request that was just admitted wait for its snapshots. The older ones made their claims before it asked.
    pub(super) fn claim_snapshots_for(&self, index: usize, plan: &mut Plan) {
        for &(at, node) in &self.running[index].snapshots.requested {
            let will_pass = |older: &&Running| {
                older.path.get(at) == Some(&node) && older.num_computed_tokens / self.config.block_size <= at
            };
            if let Some(owner) = self.running[..index].iter().find(will_pass) {
                plan.claim(node, owner.sequence.request.id);
            }
        }
    }

    /// Orders a snapshot after each row that ends at a block boundary, while there are blocks that nobody needs.
    pub(super) fn add_snapshots(&mut self, step: &mut Step, reserved: &Reserved) {
        let config = &self.config;
        if !config.takes_snapshots() {
            return;
        }
        for row in step.rows.iter().filter(|row| (row.start + row.count).is_multiple_of(config.block_size)) {
            let index = self.running_index(row.request).expect("a request with a row is running");
            let (running, cache, end) = (&mut self.running[index], &mut self.cache, row.start + row.count);
            let has_room = |group: usize| {
                let pool = config.groups[group].pool;
                reserved.spare_blocks(pool, cache) >= config.groups_in(pool).count()
            };
            if !config.state_groups().all(has_room) {
                return;
            }
            if running.path.get(end / config.block_size - 1).is_some_and(|&node| has_snapshot(node, cache, config)) {
                continue;
            }
            for group in config.state_groups() {
                let (source, destination) = (running.tables[group].blocks[0], cache.allocate(group));
                step.snapshots.push(StateCopy { group, source, destination });
                running.snapshots.in_flight.push_back((end, group, destination));
            }
        }
    }
}

fn has_snapshot(node: NodeId, cache: &Cache, config: &Config) -> bool {
    config.state_groups().all(|group| cache.tree.block(node, group).is_some())
}
