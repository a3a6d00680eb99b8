//! Choosing the next step.
//!
//! The running requests say what they need, `queue` seats more, and `budget` divides the prompt tokens. Then they get
//! their rows, oldest first. A request takes blocks only from younger ones, which have no row in the step yet. So the
//! oldest always advances, unless the caller holds it back, and none starves.

use std::collections::HashMap;

use super::{
    Scheduler,
    blocks::Key,
    budget::Budget,
    messages::{Admission, BlockEdit, RequestId, Row, Step},
    sequence::{Running, Seat},
};

pub(super) struct Draft {
    /// How many positions each request is to get.
    counts: Vec<(RequestId, usize)>,
    pub budget: Budget,
    /// Blocks that running requests need to reach their next token. Admitting into them would only cause preemptions.
    pub owed_blocks: usize,
    /// The blocks that will be published next, each with the oldest request that computes it. Rebuilt for every step,
    /// so a request that leaves has nothing to hand over: its follower finds the block unclaimed, and computes it.
    claimed: HashMap<Key, RequestId>,
}

impl Scheduler {
    /// The next step to send, if there is work and the pipeline has room. Call it until it returns `None`.
    ///
    /// A request that `is_held` gets no row, but keeps its place and its blocks.
    pub fn plan(&mut self, is_held: impl Fn(RequestId) -> bool) -> Option<Step> {
        if self.in_flight.len() >= self.config.pipeline_depth {
            return None;
        }
        let mut draft = self.survey_running(&is_held);
        while self.reclaim_for_head(draft.owed_blocks) {
            draft = self.survey_running(&is_held);
        }
        self.admit(&mut draft, &is_held);
        draft.counts.extend(draft.budget.divide());
        draft.counts.sort_unstable();

        let mut step = Step { id: self.next_step_id, ..Step::default() };
        for (id, count) in draft.counts {
            // An older request may just have preempted it.
            if let Some(index) = self.running_index(id)
                && self.reserve(index, count)
            {
                self.push_row(index, count, &mut step);
            }
        }
        if step.rows.is_empty() {
            return None;
        }
        self.next_step_id += 1;
        self.in_flight.push_back((step.id, step.rows.clone()));
        Some(step)
    }

    fn survey_running(&mut self, is_held: &impl Fn(RequestId) -> bool) -> Draft {
        let has_decodes = self.running.iter().any(|running| running.is_decoding() && !running.sequence.is_spent());
        let budget = Budget::new(&self.config, &self.chunk_limits, has_decodes);
        let mut draft = Draft { counts: Vec::new(), budget, owed_blocks: 0, claimed: HashMap::new() };
        (0..self.running.len()).for_each(|index| self.survey(index, &mut draft, is_held));
        draft
    }

    /// Notes what a running request needs of the step.
    pub(super) fn survey(&mut self, index: usize, draft: &mut Draft, is_held: &impl Fn(RequestId) -> bool) {
        let sequence = &self.running[index].sequence;
        let id = sequence.request.id;
        let wants_row = !sequence.is_spent() && !is_held(id) && self.settle_scale(index);
        // Also without a row: the blocks that its steps in flight compute are worth waiting for.
        let is_unblocked = self.catch_up(index, draft);
        let running = &self.running[index];
        draft.owed_blocks += running.owed_blocks(&self.config);
        if !(wants_row && is_unblocked) {
            return;
        }
        if running.is_decoding() {
            draft.counts.push((id, 1));
        } else {
            draft.budget.add(running.sequence.prefill_from(running.seat.scheduled, &self.config));
        }
    }

    /// Starts a sequence again when it has outgrown its scale. False while the tokens to admit are still in flight.
    fn settle_scale(&mut self, index: usize) -> bool {
        let Running { sequence, seat } = &mut self.running[index];
        let scale = sequence.scale(&self.config);
        if scale != seat.scale && sequence.rows_in_flight == 0 {
            self.pool.release(&seat.blocks);
            *seat = Seat::new(seat.slot, sequence, &self.config);
            self.stats.rescales += 1;
        }
        scale == seat.scale
    }

    /// Takes what the cache has. False if the request should wait for an older one to compute its next block.
    fn catch_up(&mut self, index: usize, draft: &mut Draft) -> bool {
        let running = &mut self.running[index];
        self.stats.cached_tokens += running.take_cached(&mut self.pool, &self.config) as u64;
        let id = running.sequence.request.id;
        let is_claimed = running.next_key(&self.config).is_some_and(|key| {
            *draft.claimed.entry(key).and_modify(|owner| *owner = id.min(*owner)).or_insert(id) < id
        });
        let follows = is_claimed && running.can_reuse_next(&self.config);
        match (running.seat.is_following, follows) {
            (false, true) => self.stats.waits += 1,
            (true, false) => self.stats.takeovers += 1,
            _ => {}
        }
        running.seat.is_following = follows;
        !follows
    }

    /// Finds blocks for `count` more positions, preempting the youngest if it must. The youngest itself waits.
    fn reserve(&mut self, index: usize, count: usize) -> bool {
        let running = &self.running[index];
        let needed = running.blocks_short_of(running.seat.scheduled + count, &self.config);
        while self.pool.available() < needed {
            if index + 1 == self.running.len() {
                return false;
            }
            self.preempt_youngest();
        }
        let blocks = (0..needed).map(|_| self.pool.allocate().expect("the blocks were counted"));
        self.running[index].seat.blocks.extend(blocks);
        true
    }

    fn push_row(&mut self, index: usize, count: usize, step: &mut Step) {
        let Running { sequence, seat } = &mut self.running[index];
        let (request, slot, start) = (sequence.request.id, seat.slot, seat.scheduled);
        let prompt_length = sequence.request.prompt_length;
        if seat.announced.is_none() {
            step.admissions.push(Admission { request, slot, tokens: sequence.request.tokens.clone(), prompt_length });
        }
        let announced = seat.announced.replace(seat.blocks.len()).unwrap_or(0);
        let edits = (announced..seat.blocks.len()).map(|index| BlockEdit { slot, index, block: seat.blocks[index] });
        step.block_edits.extend(edits);

        seat.scheduled += count;
        let sample = seat.scheduled == sequence.known();
        let score = start + 1 < prompt_length && sequence.next_to_score().is_some_and(|next| next < seat.scheduled);
        sequence.rows_in_flight += 1;
        sequence.unseen_tokens += usize::from(sample);
        step.rows.push(Row { request, slot, start, count, sample, score });
    }
}
