//! Speculative decoding: adds draft tokens to a step's decodes.
//!
//! A draft is only a guess, so it gets what nobody else needs: the rest of the step's tokens, and blocks that no
//! running request has reserved.

use super::{
    Scheduler,
    messages::{Request, Step},
};

impl Scheduler {
    pub(super) fn add_drafts(&mut self, step: &mut Step, mut propose: impl FnMut(&Request, usize) -> Vec<u32>) {
        if !self.config.can_verify_drafts {
            return;
        }
        let config = &self.config;
        let used: usize = step.rows.iter().map(|row| row.count).sum();
        let mut spare_tokens = config.prefill_tokens + config.slots as usize - used;
        let reserved = self.running.iter().map(|running| running.reserved_blocks(config)).sum();
        let mut spare_blocks = self.pool.num_free_blocks().saturating_sub(reserved);
        for row in &mut step.rows {
            let index = self.running_index(row.request).expect("a request with a row is running");
            let running = &mut self.running[index];
            let sequence = &running.sequence;
            let is_decode = row.sample && row.count == 1 && row.start >= sequence.request.prompt_length;
            if !is_decode || sequence.rows_in_flight > 1 {
                continue;
            }
            let own = running.reserved_blocks(config);
            let blocks = running.allocation.blocks.len() + (own + spare_blocks).min(self.pool.num_free_blocks());
            let most = sequence.most_drafts(config).min(spare_tokens).min(blocks * config.block_size - row.start - 1);
            if most == 0 {
                continue;
            }
            let mut drafts = propose(&sequence.request, most);
            drafts.truncate(most);
            row.num_drafts = drafts.len();
            row.count += drafts.len();
            spare_tokens -= drafts.len();
            step.drafts.extend(drafts);

            let needed = running.num_blocks_to_allocate(row.start + row.count, config);
            spare_blocks -= needed.saturating_sub(own);
            let blocks = (0..needed).map(|_| self.pool.allocate().expect("the blocks were counted"));
            running.allocation.blocks.extend(blocks);
            running.allocation.send_blocks(&mut step.block_edits);
            running.sequence.has_drafts_in_flight = row.num_drafts > 0;
        }
    }
}
