//! Choosing the next step.
//!
//! The running requests say what they need, `queue` admits more, and `budget` divides the prompt tokens. Then they get
//! their rows, oldest first. A request takes blocks only from younger ones, which have no row in the step yet. So the
//! oldest always advances, unless the caller holds it back, and none starves.

use std::collections::HashMap;

use super::{
    Scheduler,
    blocks::BlockKey,
    budget::TokenBudget,
    messages::{Admission, Request, RequestId, Row, Step},
    sequence::{Allocation, Running},
};

/// The step that is being planned.
pub(super) struct Plan {
    /// How many positions each request is to get.
    counts: Vec<(RequestId, usize)>,
    pub budget: TokenBudget,
    /// Blocks that running requests need to reach their next token. Admitting into them would only cause preemptions.
    pub reserved_blocks: usize,
    /// The blocks that will be cached next, each with the oldest request that computes it. Rebuilt for every step, so
    /// a request that leaves has nothing to hand over: one that waited finds the block unclaimed, and computes it.
    claimed: HashMap<BlockKey, RequestId>,
}

impl Scheduler {
    /// The next step to send, if there is work and the pipeline has room. Call it until it returns `None`.
    ///
    /// A request that `is_held` gets no row, but keeps its place and its blocks.
    ///
    /// `propose` is the source of draft tokens. It is asked for each decoding request that has no row in flight, oldest
    /// first, with the most drafts that the request may have. Those that it returns are sent.
    pub fn plan(
        &mut self,
        is_held: impl Fn(RequestId) -> bool,
        propose: impl FnMut(&Request, usize) -> Vec<u32>,
    ) -> Option<Step> {
        if self.in_flight.len() >= self.config.pipeline_depth {
            return None;
        }
        let mut plan = self.schedule_running(&is_held);
        while self.reclaim_for_head(plan.reserved_blocks) {
            plan = self.schedule_running(&is_held);
        }
        self.admit(&mut plan, &is_held);
        plan.counts.extend(plan.budget.divide());
        plan.counts.sort_unstable();

        let mut step = Step { id: self.next_step_id, ..Step::default() };
        for (id, count) in plan.counts {
            // An older request may just have preempted it.
            if let Some(index) = self.running_index(id)
                && self.allocate_blocks(index, count)
            {
                self.push_row(index, count, &mut step);
            }
        }
        if step.rows.is_empty() {
            return None;
        }
        self.add_drafts(&mut step, propose);
        self.next_step_id += 1;
        let (rows, drafts) = (step.rows.clone(), step.drafts.clone());
        self.in_flight.push_back(Step { id: step.id, rows, drafts, ..Step::default() });
        Some(step)
    }

    fn schedule_running(&mut self, is_held: &impl Fn(RequestId) -> bool) -> Plan {
        let has_decodes =
            self.running.iter().any(|running| running.is_decoding() && !running.sequence.reached_max_tokens());
        let budget = TokenBudget::new(&self.config, &self.chunk_limits, has_decodes);
        let mut plan = Plan { counts: Vec::new(), budget, reserved_blocks: 0, claimed: HashMap::new() };
        (0..self.running.len()).for_each(|index| self.schedule_request(index, &mut plan, is_held));
        plan
    }

    /// Notes what a running request needs of the step.
    pub(super) fn schedule_request(&mut self, index: usize, plan: &mut Plan, is_held: &impl Fn(RequestId) -> bool) {
        let sequence = &self.running[index].sequence;
        let id = sequence.request.id;
        let can_run = !sequence.reached_max_tokens() && !sequence.has_drafts_in_flight;
        let wants_row = can_run && !is_held(id) && self.restart_if_rescaled(index);
        // Also without a row: the blocks that its steps in flight compute are worth waiting for.
        let is_unblocked = self.use_prefix_cache(index, plan);
        let running = &self.running[index];
        plan.reserved_blocks += running.reserved_blocks(&self.config);
        if !(wants_row && is_unblocked) {
            return;
        }
        if running.is_decoding() {
            plan.counts.push((id, 1));
        } else {
            plan.budget.add(running.sequence.prefill_from(running.allocation.num_computed_tokens, &self.config));
        }
    }

    /// Starts a sequence again when it has outgrown its scale. False while the tokens to admit are still in flight.
    fn restart_if_rescaled(&mut self, index: usize) -> bool {
        let Running { sequence, allocation } = &mut self.running[index];
        let scale = sequence.scale(&self.config);
        if scale != allocation.scale && sequence.rows_in_flight == 0 {
            self.pool.free(&allocation.blocks);
            *allocation = Allocation::new(allocation.slot, sequence, &self.config);
            self.stats.rescales += 1;
        }
        scale == allocation.scale
    }

    /// Takes what the cache has. False if the request should wait for an older one to compute its next block.
    fn use_prefix_cache(&mut self, index: usize, plan: &mut Plan) -> bool {
        let running = &mut self.running[index];
        self.stats.cached_tokens += running.take_cached(&mut self.pool, &self.config) as u64;
        let id = running.sequence.request.id;
        let is_claimed = running
            .next_block_key(&self.config)
            .is_some_and(|key| *plan.claimed.entry(key).and_modify(|owner| *owner = id.min(*owner)).or_insert(id) < id);
        let waits = is_claimed && running.can_reuse_next(&self.config);
        match (running.allocation.waits_for_block, waits) {
            (false, true) => self.stats.waits += 1,
            (true, false) => self.stats.takeovers += 1,
            _ => {}
        }
        running.allocation.waits_for_block = waits;
        !waits
    }

    /// Finds blocks for `count` more positions, preempting the youngest if it must. The youngest itself waits.
    fn allocate_blocks(&mut self, index: usize, count: usize) -> bool {
        let running = &self.running[index];
        let needed = running.num_blocks_to_allocate(running.allocation.num_computed_tokens + count, &self.config);
        while self.pool.num_free_blocks() < needed {
            if index + 1 == self.running.len() {
                return false;
            }
            self.preempt_youngest();
        }
        let blocks = (0..needed).map(|_| self.pool.allocate().expect("the blocks were counted"));
        self.running[index].allocation.blocks.extend(blocks);
        true
    }

    fn push_row(&mut self, index: usize, count: usize, step: &mut Step) {
        let Running { sequence, allocation } = &mut self.running[index];
        let (request, slot, start) = (sequence.request.id, allocation.slot, allocation.num_computed_tokens);
        let prompt_length = sequence.request.prompt_length;
        if allocation.num_sent_blocks.is_none() {
            step.admissions.push(Admission { request, slot, tokens: sequence.request.tokens.clone(), prompt_length });
        }
        allocation.send_blocks(&mut step.block_edits);

        allocation.num_computed_tokens += count;
        let sample = allocation.num_computed_tokens == sequence.num_tokens();
        let score = start + 1 < prompt_length
            && sequence.next_to_score().is_some_and(|next| next < allocation.num_computed_tokens);
        sequence.rows_in_flight += 1;
        sequence.num_output_placeholders += usize::from(sample);
        step.rows.push(Row { request, slot, start, count, num_drafts: 0, sample, score });
    }
}
