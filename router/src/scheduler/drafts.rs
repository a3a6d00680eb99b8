//! Speculative decoding: adds draft tokens to a step's decodes, and room for the shards to propose the next.
//!
//! A draft is only a guess, so it gets what nobody else needs: the rest of the step's tokens, and blocks that no other
//! running request has reserved.

use super::{
    Scheduler,
    messages::{Request, RequestId, Step},
    plan::Reserved,
};

impl Scheduler {
    pub(super) fn add_drafts(
        &mut self,
        step: &mut Step,
        reserved: &mut Reserved,
        mut propose: impl FnMut(&Request, usize) -> Vec<u32>,
    ) {
        let config = &self.config;
        if !config.can_verify_drafts {
            return;
        }
        let used: usize = step.rows.iter().map(|row| row.count).sum();
        let mut spare_tokens = config.prefill_tokens + config.slots as usize - used;
        for row in step.rows.iter_mut().filter(|row| row.sample && !row.is_prefill()) {
            let index = self.running_index(row.request).expect("a request with a row is running");
            let running = &mut self.running[index];
            if !running.sequence.may_speculate(row) {
                continue;
            }
            reserved.remove(running, config);
            let room = running.capacity(|pool| reserved.spare_blocks(pool, &self.cache), config) - row.start - 1;
            let most = running.sequence.most_drafts(config).min(spare_tokens).min(room);
            if most > 0 {
                let drafts = propose(&running.sequence.request, most);
                row.num_drafts = drafts.len().min(most);
                row.count += row.num_drafts;
                spare_tokens -= row.num_drafts;
                step.drafts.extend(&drafts[..row.num_drafts]);
                running.allocate(row.start + row.count, &mut step.block_edits, &mut self.cache, config);
                running.sequence.has_drafts_in_flight = row.num_drafts > 0;
            }
            reserved.add(running, config);
        }
    }

    pub(super) fn add_lookahead(
        &mut self,
        step: &mut Step,
        reserved: &mut Reserved,
        mut wanted: impl FnMut(RequestId) -> usize,
    ) {
        let config = &self.config;
        for row in &mut step.rows {
            let wanted @ 1.. = wanted(row.request) else { continue };
            let index = self.running_index(row.request).expect("a request with a row is running");
            let (running, end) = (&mut self.running[index], row.start + row.count);
            if !running.sequence.may_speculate(row) {
                continue;
            }
            reserved.remove(running, config);
            let room = running.capacity(|pool| reserved.spare_blocks(pool, &self.cache), config);
            row.lookahead = wanted.min(room.min(running.sequence.max_tokens() - 1) - end);
            running.allocate(end + row.lookahead, &mut step.block_edits, &mut self.cache, config);
            running.sequence.has_drafts_in_flight |= row.lookahead > 0;
            reserved.add(running, config);
        }
    }
}
