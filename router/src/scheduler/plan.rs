//! Choosing the next step.
//!
//! The running requests say what they need, `queue` admits more, and `budget` divides the prompt tokens. Then they get
//! their rows, oldest first. A request takes blocks only from younger ones, which have no row in the step yet. So the
//! oldest always advances, unless the caller holds it back, and none starves. Drafts and snapshots get what is left.

use std::collections::HashMap;

use super::{
    Scheduler,
    allocation::Running,
    budget::TokenBudget,
    cache::Cache,
    messages::{Admission, Config, Request, RequestId, Row, Step},
    tree::NodeId,
};

/// The step that is being planned.
pub(super) struct Plan {
    /// How many positions each request is to get.
    counts: Vec<(RequestId, usize)>,
    pub budget: TokenBudget,
    pub reserved: Reserved,
    /// The nodes at which a prefix hit will end next, each with the oldest request that computes it. Rebuilt for every
    /// step, so a request that leaves has nothing to hand over: one that waited finds the node unclaimed, and goes on.
    claimed: HashMap<NodeId, RequestId>,
}

impl Plan {
    /// Returns the oldest of the requests that have claimed the node.
    pub fn claim(&mut self, node: NodeId, id: RequestId) -> RequestId {
        *self.claimed.entry(node).and_modify(|owner| *owner = id.min(*owner)).or_insert(id)
    }
}

/// The blocks of each pool that running requests need to reach their next token. To give them to anything else would
/// only cause preemptions.
pub(super) struct Reserved(Vec<usize>);

impl Reserved {
    pub fn add(&mut self, running: &Running, config: &Config) {
        config.pools().for_each(|pool| self.0[pool] += running.reserved_blocks(pool, config));
    }

    pub fn remove(&mut self, running: &Running, config: &Config) {
        config.pools().for_each(|pool| self.0[pool] -= running.reserved_blocks(pool, config));
    }

    /// How many blocks are missing to meet the reservations and have `more`.
    pub fn shortfall(&self, pool: usize, more: usize, cache: &Cache) -> usize {
        (self.0[pool] + more).saturating_sub(cache.num_free_blocks(pool))
    }

    /// The free blocks that are not reserved.
    pub fn spare_blocks(&self, pool: usize, cache: &Cache) -> usize {
        cache.num_free_blocks(pool).saturating_sub(self.0[pool])
    }
}

impl Scheduler {
    /// The next step to send, if there is work and the pipeline has room. Call it until it returns `None`.
    ///
    /// A request that `is_held` gets no row, but keeps its place and its blocks.
    ///
    /// `propose` is the source of draft tokens. It is asked for each decoding request that has no row in flight, oldest
    /// first, with the most drafts that the request may have. Those that it returns are sent.
    ///
    /// `lookahead` says for the same requests how many tokens the shards should propose. They may get room for fewer.
    pub fn plan(
        &mut self,
        is_held: impl Fn(RequestId) -> bool,
        propose: impl FnMut(&Request, usize) -> Vec<u32>,
        lookahead: impl FnMut(RequestId) -> usize,
    ) -> Option<Step> {
        if self.in_flight.len() >= self.config.pipeline_depth {
            return None;
        }
        let mut plan = self.schedule_running(&is_held);
        while self.reclaim_for_head(&mut plan.reserved) {
            plan = self.schedule_running(&is_held);
        }
        self.admit(&mut plan, &is_held);
        let Plan { mut counts, budget, mut reserved, .. } = plan;
        counts.extend(budget.divide());
        counts.sort_unstable();

        let mut step = Step { id: self.next_step_id, ..Step::default() };
        for (id, count) in counts {
            // An older request may just have preempted it.
            let Some(index) = self.running_index(id) else { continue };
            reserved.remove(&self.running[index], &self.config);
            if let Some(end) = self.row_end(index, count, &reserved)
                && self.make_room(index, end, &mut reserved)
            {
                self.push_row(index, end, &mut step);
            }
            reserved.add(&self.running[index], &self.config);
        }
        if step.rows.is_empty() {
            return None;
        }
        self.add_drafts(&mut step, &mut reserved, propose);
        self.add_lookahead(&mut step, &mut reserved, lookahead);
        self.add_snapshots(&mut step, &reserved);
        self.next_step_id += 1;
        let (rows, drafts) = (step.rows.clone(), step.drafts.clone());
        self.in_flight.push_back(Step { id: step.id, rows, drafts, ..Step::default() });
        Some(step)
    }

    fn schedule_running(&mut self, is_held: &impl Fn(RequestId) -> bool) -> Plan {
        let has_decodes =
            self.running.iter().any(|running| running.is_decoding() && !running.sequence.reached_max_tokens());
        let budget = TokenBudget::new(&self.config, &self.chunk_limits, has_decodes);
        let reserved = Reserved(vec![0; self.config.pool_blocks.len()]);
        let mut plan = Plan { counts: Vec::new(), budget, reserved, claimed: HashMap::new() };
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
        plan.reserved.add(running, &self.config);
        if !(wants_row && is_unblocked) {
            return;
        }
        if running.is_decoding() {
            plan.counts.push((id, 1));
        } else {
            plan.budget.add(running.sequence.prefill_from(running.num_computed_tokens, &self.config));
        }
    }

    /// Starts a sequence again when it has outgrown its scale. False while the tokens to admit are still in flight.
    fn restart_if_rescaled(&mut self, index: usize) -> bool {
        let Running { sequence, scale, .. } = &self.running[index];
        if sequence.scale(&self.config) == *scale {
            return true;
        }
        if sequence.rows_in_flight > 0 {
            return false;
        }
        let sequence = self.stop_running(index);
        self.start_running(sequence);
        self.stats.rescales += 1;
        true
    }

    /// Takes what the cache has. False if the request should wait for an older one to compute its next hit.
    fn use_prefix_cache(&mut self, index: usize, plan: &mut Plan) -> bool {
        let (running, config) = (&mut self.running[index], &self.config);
        let cached_tokens = running.take_cached(&mut self.cache, config);
        running.sequence.note_cache_hit(cached_tokens);
        self.stats.cached_tokens += cached_tokens as u64;
        let (sequence, id) = (&running.sequence, running.sequence.request.id);
        let next_hit = running.uncached_nodes(config).find(|&(index, node)| {
            (self.cache.tree.wants_snapshot(node) || !config.takes_snapshots())
                && sequence.can_stop_at((index + 1) * config.block_size)
        });
        let waits = next_hit.is_some_and(|(index, node)| {
            let owner = plan.claim(node, id);
            owner < id && running.can_take_cached(config) && index < sequence.reusable_blocks(config)
        });
        match (running.waits_for_block, waits) {
            (false, true) => self.stats.waits += 1,
            (true, false) => self.stats.takeovers += 1,
            _ => {}
        }
        running.waits_for_block = waits;
        !waits
    }

    /// Where a row of up to `count` positions ends, if there can be one.
    ///
    /// A prompt has not reserved a window's blocks for all its length, so its chunk shrinks to what it has reserved, or
    /// to what the others have not.
    fn row_end(&self, index: usize, count: usize, others: &Reserved) -> Option<usize> {
        let (running, config) = (&self.running[index], &self.config);
        let (sequence, start) = (&running.sequence, running.num_computed_tokens);
        let more = |pool| running.reserved_blocks(pool, config).max(others.spare_blocks(pool, &self.cache));
        let least = start + sequence.least_row(start, config);
        let mut end = running.capacity(more, config).min(start + count);
        if end < least {
            return None;
        }
        if config.takes_snapshots() {
            end = running.chunk_end_for_snapshot(least, end, &self.cache, config);
        }
        Some(sequence.image_around(end).map_or(end, |image| image.start))
    }

    /// Frees the blocks for `length` positions, preempting the youngest if it must. The youngest itself waits.
    fn make_room(&mut self, index: usize, length: usize, reserved: &mut Reserved) -> bool {
        for pool in self.config.pools() {
            let needed = self.running[index].num_blocks_to_allocate(pool, length, &self.config);
            while self.cache.num_free_blocks(pool) < needed {
                if index + 1 == self.running.len() {
                    return false;
                }
                self.preempt_youngest(reserved);
            }
        }
        true
    }

    fn push_row(&mut self, index: usize, end: usize, step: &mut Step) {
        let running = &mut self.running[index];
        running.allocate(end, &mut step.block_edits, &mut self.cache, &self.config);
        running.restore_state(&mut step.restores, &mut self.cache);

        let sequence = &mut running.sequence;
        let (request, slot, start) = (sequence.request.id, running.slot, running.num_computed_tokens);
        let prompt_length = sequence.request.prompt_length;
        if !std::mem::replace(&mut running.is_sent, true) {
            step.admissions.push(Admission { request, slot, tokens: sequence.request.tokens.clone(), prompt_length });
        }
        running.num_computed_tokens = end;
        let sample = end == sequence.num_tokens();
        let score = start + 1 < prompt_length && sequence.next_to_score().is_some_and(|next| next < end);
        sequence.rows_in_flight += 1;
        sequence.num_output_placeholders += usize::from(sample);
        step.rows.push(Row { request, slot, start, count: end - start, num_drafts: 0, lookahead: 0, sample, score });
    }
}
