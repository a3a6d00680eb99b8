//! Choosing which waiting requests are admitted.
//!
//! The head of the queue is admitted when it fits and the step has room for it. Until then, much smaller requests may
//! overtake it. They only borrow what they hold: when the head's turn has come and they alone are in its way, they are
//! preempted. So any number of them can pass, and the head still starts when the requests before it have made room.

use std::ops::Bound::{Excluded, Unbounded};

use super::{
    Scheduler,
    allocation::Running,
    budget::SMALLER,
    groups::CacheKind,
    messages::RequestId,
    plan::{Plan, Reserved},
    sequence::{Demand, Sequence},
};

/// An overtaker is the first to be preempted, so it needs room for all requests to grow by up to this many tokens.
const HEADROOM_TOKENS: usize = 128;

impl Scheduler {
    /// Preempts the requests that have overtaken the head, if that lets it in. Says whether there were any.
    pub(super) fn reclaim_for_head(&mut self, reserved: &mut Reserved) -> bool {
        let Some((&id, head)) = self.waiting.first_key_value() else { return false };
        let first_younger = self.running.partition_point(|running| running.sequence.request.id < id);
        let (older, younger) = self.running.split_at(first_younger);
        if younger.is_empty() || head.rows_in_flight > 0 || older.iter().any(Running::is_prefilling) {
            return false;
        }
        let (cache, config) = (&self.cache, &self.config);
        let (hit, demand) = (cache.find_hit(head, config), self.demand(head));
        let gain = |running: &Running, pool| {
            let own = config.groups_in(pool).map(|(group, _)| {
                let table = &running.tables[group];
                let is_in_hit =
                    |index, block| hit.get(index).is_some_and(|&node| cache.tree.block(node, group) == Some(block));
                let blocks = (table.first..).zip(&table.blocks);
                blocks.filter(|&(index, &block)| cache.ref_count(group, block) == 1 && !is_in_hit(index, block)).count()
            });
            own.sum::<usize>() + running.reserved_blocks(pool, config)
        };
        let is_enough = |pool| {
            let gained: usize = younger.iter().map(|running| gain(running, pool)).sum();
            gained >= reserved.shortfall(pool, demand.blocks[pool], cache)
        };
        // That leaves out the blocks which they share with each other. The oldest request of all is sure to fit.
        if !older.is_empty() && !config.pools().all(is_enough) {
            return false;
        }
        let before = self.running.len();
        while self.running.len() > first_younger && !self.fits(&self.demand(&self.waiting[&id]), 0, reserved) {
            self.preempt_youngest(reserved);
        }
        self.running.len() < before
    }

    pub(super) fn admit(&mut self, plan: &mut Plan, is_held: &impl Fn(RequestId) -> bool) {
        let (head, head_tokens) = loop {
            let Some((&id, head)) = self.waiting.first_key_value() else { return };
            // A preempted request's steps may yet bring tokens, which its admission has to hold.
            if head.rows_in_flight > 0 || self.free_slots.is_empty() {
                return;
            }
            if !self.can_start(head, &self.demand(head), 0, plan) {
                break (id, head.num_tokens());
            }
            self.admit_request(id, plan, is_held);
        };
        let mut after = head;
        while !self.free_slots.is_empty()
            && let Some(id) = self.next_overtaker(after, head_tokens / SMALLER, plan)
        {
            self.admit_request(id, plan, is_held);
            self.stats.overtakes += 1;
            after = id;
        }
    }

    /// The first request behind `after` that can start, and has at most `most_tokens` to compute.
    fn next_overtaker(&mut self, after: RequestId, most_tokens: usize, plan: &Plan) -> Option<RequestId> {
        let mut looked_up = Vec::new();
        let found = self.waiting.range((Excluded(after), Unbounded)).find(|&(&id, sequence)| {
            let growth = (sequence.max_tokens() - sequence.num_tokens()).min(HEADROOM_TOKENS);
            let headroom = (self.running.len() + 1) * growth / self.config.block_size;
            let passes = |demand: &Demand| {
                sequence.num_tokens() - demand.cached_tokens <= most_tokens
                    && self.can_start(sequence, demand, headroom, plan)
            };
            // A long queue of long prompts cannot be looked up in the cache at every step.
            sequence.rows_in_flight == 0 && sequence.last_demand.as_ref().is_none_or(passes) && {
                let demand = self.demand(sequence);
                let passes = passes(&demand);
                looked_up.push((id, demand));
                passes
            }
        });
        let found = found.map(|(&id, _)| id);
        for (id, demand) in looked_up {
            self.waiting.entry(id).and_modify(|sequence| sequence.last_demand = Some(demand));
        }
        found
    }

    fn can_start(&self, sequence: &Sequence, demand: &Demand, headroom: usize, plan: &Plan) -> bool {
        self.fits(demand, headroom, &plan.reserved)
            && plan.budget.has_room_for(sequence.prefill_from(demand.cached_tokens, &self.config))
    }

    /// `headroom` is how many more blocks each attention group must be able to get.
    fn fits(&self, demand: &Demand, headroom: usize, reserved: &Reserved) -> bool {
        let wanted = |pool: usize| demand.blocks[pool] + headroom * self.config.attention_groups_in(pool);
        !self.free_slots.is_empty()
            && self.config.pools().all(|pool| reserved.shortfall(pool, wanted(pool), &self.cache) == 0)
    }

    fn admit_request(&mut self, id: RequestId, plan: &mut Plan, is_held: &impl Fn(RequestId) -> bool) {
        let sequence = Sequence { last_demand: None, ..self.waiting.remove(&id).expect("it is waiting") };
        let index = self.start_running(sequence);
        self.claim_snapshots_for(index, plan);
        self.schedule_request(index, plan, is_held);
    }

    /// Its peak on the way to its next token. With the chunk that it reserves, that may be more than there is.
    fn demand(&self, sequence: &Sequence) -> Demand {
        let (cache, config) = (&self.cache, &self.config);
        let hit = cache.find_hit(sequence, config);
        let cached_tokens = hit.len() * config.block_size;
        let in_pool = |pool| {
            let peak = config.peak_blocks(pool, cached_tokens, sequence.num_tokens(), sequence.reserved_chunk(config));
            config.groups_in(pool).fold(peak.min(config.pool_blocks[pool] as usize), |blocks, (group, kind)| {
                let needed = &hit[hit.len().saturating_sub(kind.blocks_to_resume(config.block_size))..];
                let cached = needed.iter().filter_map(|&node| cache.tree.block(node, group));
                // Only cached blocks that others hold come free. A snapshot is held beside the block that it goes to.
                let held = cached.filter(|&block| cache.ref_count(group, block) > 0).count();
                if kind == CacheKind::State { blocks + needed.len() - held } else { blocks - held }
            })
        };
        Demand { cached_tokens, blocks: config.pools().map(in_pool).collect() }
    }
}
