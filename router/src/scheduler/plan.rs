//! Choosing the next step.
//!
//! One pass goes over the running requests, oldest first, and then admits from the head of the queue. A request takes
//! blocks only from younger ones, which have no row in the step yet. So the oldest always advances, unless
//! the caller holds it back, and none starves.

use std::collections::HashSet;

use super::{
    Scheduler,
    blocks::Key,
    messages::{Admission, BlockEdit, RequestId, Row, Step},
    sequence::{Running, Seat, Sequence},
};

struct Draft {
    step: Step,
    /// Prompt tokens that the step still has room for.
    budget: usize,
    /// Blocks that running requests need to reach their next token. Admitting into them would only cause preemptions.
    owed_blocks: usize,
    /// The block that each older request will publish next. Rebuilt for every step, so a request that leaves has
    /// nothing to hand over: its follower finds the block unclaimed, and computes it.
    claimed: HashSet<Key>,
}

impl Scheduler {
    /// The next step to send, if there is work and the pipeline has room. Call it until it returns `None`.
    ///
    /// A request that `is_held` gets no row, but keeps its place and its blocks.
    pub fn plan(&mut self, is_held: impl Fn(RequestId) -> bool) -> Option<Step> {
        if self.in_flight.len() >= self.config.pipeline_depth {
            return None;
        }
        let mut draft = Draft {
            step: Step { id: self.next_step_id, ..Step::default() },
            budget: self.budget(),
            owed_blocks: 0,
            claimed: HashSet::new(),
        };
        let mut index = 0;
        while index < self.running.len() {
            self.advance(index, &mut draft, &is_held);
            index += 1;
        }
        while draft.budget > 0
            && let Some(index) = self.admit(draft.owed_blocks)
        {
            self.advance(index, &mut draft, &is_held);
        }
        if draft.step.rows.is_empty() {
            return None;
        }
        self.next_step_id += 1;
        self.in_flight.push_back((draft.step.id, draft.step.rows.clone()));
        Some(draft.step)
    }

    fn budget(&self) -> usize {
        let decodes = |Running { sequence, seat }: &Running| {
            seat.scheduled >= sequence.request.prompt_length
                && seat.scheduled + 1 == sequence.known()
                && !sequence.is_spent()
        };
        let is_shared = self.config.can_chunk && self.running.iter().any(decodes);
        self.config.prefill_tokens.min(if is_shared { self.shared_budget } else { usize::MAX })
    }

    /// Gives a running request its row, if it can have one.
    fn advance(&mut self, index: usize, draft: &mut Draft, is_held: impl Fn(RequestId) -> bool) {
        let sequence = &self.running[index].sequence;
        let (known, is_spent) = (sequence.known(), sequence.is_spent());
        let wants_row = !is_spent && !is_held(sequence.request.id) && self.settle_scale(index);
        // Also without a row: the blocks that its steps in flight compute are worth waiting for.
        let is_unblocked = self.catch_up(index, draft);
        if wants_row
            && is_unblocked
            && let Some((count, cost)) = self.size_row(index, draft)
            && self.reserve(index, count)
        {
            draft.budget -= cost;
            self.push_row(index, count, &mut draft.step);
        }
        if !is_spent {
            draft.owed_blocks += self.running[index].blocks_short_of(known, &self.config);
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
        let is_claimed = running.next_key(&self.config).is_some_and(|key| !draft.claimed.insert(key));
        let follows = is_claimed && running.can_reuse_next(&self.config);
        match (running.seat.is_following, follows) {
            (false, true) => self.stats.waits += 1,
            (true, false) => self.stats.takeovers += 1,
            _ => {}
        }
        running.seat.is_following = follows;
        !follows
    }

    /// How many positions the row gets, and how much of the budget that takes.
    fn size_row(&self, index: usize, draft: &mut Draft) -> Option<(usize, usize)> {
        let Running { sequence, seat } = &self.running[index];
        let prompt_length = sequence.request.prompt_length;
        let gap = sequence.known() - seat.scheduled;
        if gap == 1 && seat.scheduled >= prompt_length {
            return Some((1, 0));
        }
        let count = gap.min(draft.budget);
        if !self.config.can_chunk && seat.scheduled + count < prompt_length {
            // It gets the next step. Younger prompts keep their turn, though they might fit this one.
            draft.budget = 0;
            return None;
        }
        (count > 0).then_some((count, count))
    }

    /// Finds blocks for `count` more positions, preempting the youngest if it must. The youngest itself waits.
    fn reserve(&mut self, index: usize, count: usize) -> bool {
        let running = &self.running[index];
        let needed = running.blocks_short_of(running.seat.scheduled + count, &self.config);
        while self.pool.available() < needed {
            let youngest = self.running.len() - 1;
            if youngest == index {
                return false;
            }
            let sequence = self.unseat(youngest);
            self.waiting.insert(sequence.request.id, sequence);
            self.stats.preemptions += 1;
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

    /// Seats the head of the queue if all its tokens fit, and returns its index. Nobody overtakes it.
    fn admit(&mut self, owed_blocks: usize) -> Option<usize> {
        let &slot = self.free_slots.last()?;
        let (_, head) = self.waiting.first_key_value()?;
        // A preempted request's steps may yet bring tokens, which its admission has to hold.
        if head.rows_in_flight > 0 || self.pool.available() < owed_blocks + self.blocks_to_admit(head) {
            return None;
        }
        self.free_slots.pop();
        let (id, sequence) = self.waiting.pop_first()?;
        let seat = Seat::new(slot, &sequence, &self.config);
        let index = self.running.partition_point(|running| running.sequence.request.id < id);
        self.running_max_tokens += sequence.max_tokens();
        self.running.insert(index, Running { sequence, seat });
        Some(index)
    }

    /// How many available blocks a sequence takes. Only cached ones that others hold come free.
    fn blocks_to_admit(&self, sequence: &Sequence) -> usize {
        let held = self.cached_blocks(sequence).filter(|&block| self.pool.is_held(block));
        sequence.known().div_ceil(self.config.block_size) - held.count()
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
