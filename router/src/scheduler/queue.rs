//! Choosing which waiting requests are admitted.
//!
//! The head of the queue is admitted when it fits and the step has room for it. Until then, much smaller requests may
//! overtake it. They only borrow what they hold: when the head's turn has come and they alone are in its way, they are
//! preempted. So any number of them can pass, and the head still starts when the requests before it have made room.

use std::ops::Bound::{Excluded, Unbounded};

use super::{
    Scheduler,
    budget::SMALLER,
    messages::RequestId,
    plan::Plan,
    sequence::{Allocation, Demand, Running, Sequence},
};

/// An overtaker is the first to be preempted, so it needs room for all requests to grow by up to this many tokens.
const HEADROOM_TOKENS: usize = 128;

impl Scheduler {
    /// Preempts the requests that have overtaken the head, if that lets it in. Says whether there were any.
    pub(super) fn reclaim_for_head(&mut self, mut reserved_blocks: usize) -> bool {
        let Some((&id, head)) = self.waiting.first_key_value() else { return false };
        let first_younger = self.running.partition_point(|running| running.sequence.request.id < id);
        let (older, younger) = self.running.split_at(first_younger);
        if younger.is_empty() || head.rows_in_flight > 0 || older.iter().any(Running::is_prefilling) {
            return false;
        }
        let shared: Vec<_> = self.cached_blocks(head).collect();
        let gain = |running: &Running| {
            let blocks = running.allocation.blocks.iter().enumerate();
            let own =
                blocks.filter(|&(index, block)| self.pool.ref_count(*block) == 1 && shared.get(index) != Some(block));
            own.count() + running.reserved_blocks(&self.config)
        };
        let lack = (reserved_blocks + self.demand(head).blocks).saturating_sub(self.pool.num_free_blocks());
        // That leaves out the blocks which they share with each other. The oldest request of all is sure to fit.
        if !older.is_empty() && younger.iter().map(gain).sum::<usize>() < lack {
            return false;
        }
        let before = self.running.len();
        while self.running.len() > first_younger && !self.fits(self.demand(&self.waiting[&id]), reserved_blocks) {
            reserved_blocks -= self.running[self.running.len() - 1].reserved_blocks(&self.config);
            self.preempt_youngest();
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
            if !self.can_start(head, self.demand(head), 0, plan) {
                break (id, head.num_tokens());
            }
            let index = self.start_running(id);
            self.schedule_request(index, plan, is_held);
        };
        let mut after = head;
        while !self.free_slots.is_empty()
            && let Some(id) = self.next_overtaker(after, head_tokens / SMALLER, plan)
        {
            let index = self.start_running(id);
            self.schedule_request(index, plan, is_held);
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
            let passes = |demand: Demand| {
                sequence.num_tokens() - demand.cached_tokens <= most_tokens
                    && self.can_start(sequence, demand, headroom, plan)
            };
            // A long queue of long prompts cannot be looked up in the cache at every step.
            sequence.rows_in_flight == 0 && sequence.last_demand.is_none_or(passes) && {
                let demand = self.demand(sequence);
                looked_up.push((id, demand));
                passes(demand)
            }
        });
        let found = found.map(|(&id, _)| id);
        for (id, demand) in looked_up {
            self.waiting.entry(id).and_modify(|sequence| sequence.last_demand = Some(demand));
        }
        found
    }

    fn can_start(&self, sequence: &Sequence, demand: Demand, headroom: usize, plan: &Plan) -> bool {
        self.fits(demand, plan.reserved_blocks + headroom)
            && plan.budget.has_room_for(sequence.prefill_from(demand.cached_tokens, &self.config))
    }

    fn fits(&self, demand: Demand, spare_blocks: usize) -> bool {
        !self.free_slots.is_empty() && self.pool.num_free_blocks() >= demand.blocks + spare_blocks
    }

    /// Returns its index among the running.
    fn start_running(&mut self, id: RequestId) -> usize {
        let slot = self.free_slots.pop().expect("a request that fits has a slot");
        let sequence = Sequence { last_demand: None, ..self.waiting.remove(&id).expect("it is waiting") };
        let allocation = Allocation::new(slot, &sequence, &self.config);
        let index = self.running.partition_point(|running| running.sequence.request.id < id);
        self.running_max_tokens += sequence.max_tokens();
        self.running.insert(index, Running { sequence, allocation });
        index
    }

    fn demand(&self, sequence: &Sequence) -> Demand {
        let size = self.config.block_size;
        let all = Demand { cached_tokens: 0, blocks: sequence.num_tokens().div_ceil(size) };
        // Only cached blocks that others hold come free.
        self.cached_blocks(sequence).fold(all, |demand, block| Demand {
            cached_tokens: demand.cached_tokens + size,
            blocks: demand.blocks - usize::from(self.pool.ref_count(block) > 0),
        })
    }

    pub(super) fn cached_blocks(&self, sequence: &Sequence) -> impl Iterator<Item = u32> {
        let empty = sequence.empty_prefix(&self.config);
        (0..sequence.reusable_blocks(&self.config)).scan(empty, |prefix, index| {
            let cached = self.pool.find(&sequence.key(prefix, index, &self.config)?)?;
            *prefix = cached.prefix;
            Some(cached.block)
        })
    }
}
