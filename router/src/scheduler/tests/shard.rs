//! A suspicious shard. It knows only what the steps told it, and tracks what each position of each block holds.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use crate::scheduler::*;

pub const VOCABULARY: u32 = 12;

/// Stands for the keys and values of a position, which depend on the scale and on every token up to it.
type Contents = u64;

/// No step holds one, so the shard is told each request's on the side.
pub type Salts = HashMap<RequestId, Option<Arc<str>>>;

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a.rotate_left(23) ^ b).wrapping_add(0x9E37_79B9_7F4A_7C15).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x ^ (x >> 31)
}

/// The simulated model, with no cache.
pub struct Model(pub Option<LengthScaling>);

impl Model {
    fn scale(&self, prompt_length: usize, length: usize) -> u64 {
        match self.0 {
            Some(LengthScaling::PromptLength(threshold)) if prompt_length > threshold => prompt_length as u64,
            Some(LengthScaling::Switch(threshold)) => u64::from(length > threshold),
            _ => 0,
        }
    }

    pub fn next_token(&self, id: RequestId, tokens: &[u32], prompt_length: usize) -> Sampled {
        sample(id, contents(self.scale(prompt_length, tokens.len()), tokens)[tokens.len() - 1])
    }

    pub fn score_prompt(&self, prompt: &[u32]) -> Vec<Score> {
        contents(self.scale(prompt.len(), prompt.len()), prompt)[1..].iter().map(|&next| score(next)).collect()
    }
}

fn contents(scale: u64, tokens: &[u32]) -> Vec<Contents> {
    let mut state = mix(scale, 0);
    let mut absorb = |&token| {
        state = mix(state, u64::from(token));
        state
    };
    tokens.iter().map(&mut absorb).collect()
}

/// There are only two seeds, so requests often generate the same blocks.
fn sample(id: RequestId, last: Contents) -> Sampled {
    let draw = mix(last, id % 2);
    Sampled { id: (draw % u64::from(VOCABULARY)) as u32, score: score(draw) }
}

fn score(contents: Contents) -> Score {
    Score { logprob: -((contents >> 44) as f32), top: Vec::new() }
}

struct Slot {
    request: RequestId,
    tokens: Vec<u32>,
    prompt_length: usize,
    scale: u64,
    table: Vec<u32>,
    /// After a row has failed, the slot computes rubbish.
    is_ruined: bool,
}

pub struct Shard {
    config: Config,
    model: Model,
    slots: HashMap<u32, Slot>,
    memory: Vec<Option<Contents>>,
    /// The request that last wrote each block.
    writers: HashMap<u32, RequestId>,
}

impl Shard {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            model: Model(config.length_scaling),
            slots: HashMap::new(),
            memory: vec![None; config.blocks as usize * config.block_size],
            writers: HashMap::new(),
        }
    }

    pub fn run(&mut self, step: &Step, salts: &Salts, mut fails: impl FnMut(&Row) -> bool) -> StepResult {
        for Admission { request, slot, tokens, prompt_length } in &step.admissions {
            assert!(*slot < self.config.slots, "slot {slot} does not exist");
            let (request, tokens, prompt_length) = (*request, tokens.clone(), *prompt_length);
            let scale = self.model.scale(prompt_length, tokens.len());
            self.slots.insert(*slot, Slot { request, tokens, prompt_length, scale, table: vec![], is_ruined: false });
        }
        for edit in &step.block_edits {
            let table = &mut self.slots.get_mut(&edit.slot).expect("an edit to an empty slot").table;
            assert!(edit.index <= table.len(), "a block table has a gap");
            table.truncate(edit.index);
            assert!(edit.block < self.config.blocks, "block {} does not exist", edit.block);
            table.push(edit.block);
        }
        self.check_batch(&step.rows);
        step.rows.iter().for_each(|row| self.check_salt(row, salts));
        StepResult {
            step_id: step.id,
            rows: step.rows_with_drafts().map(|(row, drafts)| self.run_row(row, drafts, fails(row))).collect(),
        }
    }

    /// Rows run at the same time, so none may touch a block that another writes.
    fn check_batch(&self, rows: &[Row]) {
        assert_eq!(rows.iter().map(|row| row.slot).collect::<HashSet<_>>().len(), rows.len(), "a slot has two rows");
        let size = self.config.block_size;
        let used = |row: &Row| &self.slots[&row.slot].table[..(row.start + row.count).div_ceil(size)];
        for row in rows {
            for written in &used(row)[row.start / size..] {
                let users = rows.iter().flat_map(used).filter(|&block| block == written).count();
                assert_eq!(users, 1, "block {written} is written while it is shared");
            }
        }
        let is_decode = |row: &&Row| !row.is_prefill() && row.start >= self.slots[&row.slot].prompt_length;
        let prefill: usize = rows.iter().filter(|row| !is_decode(row)).map(|row| row.count).sum();
        assert!(prefill <= self.config.prefill_tokens, "a step has {prefill} prompt tokens");
        let all: usize = rows.iter().map(|row| row.count).sum();
        assert!(all <= self.config.prefill_tokens + self.config.slots as usize, "a step has {all} tokens");
    }

    fn check_salt(&mut self, row: &Row, salts: &Salts) {
        let (size, table) = (self.config.block_size, &self.slots[&row.slot].table);
        for block in &table[..row.start.div_ceil(size)] {
            assert_eq!(salts[&self.writers[block]], salts[&row.request], "block {block} is read under another salt");
        }
        let written = &table[row.start / size..(row.start + row.count).div_ceil(size)];
        self.writers.extend(written.iter().map(|&block| (block, row.request)));
    }

    fn run_row(&mut self, row: &Row, drafts: &[u32], fails: bool) -> Result<RowOutput, RowError> {
        let slot = self.slots.get_mut(&row.slot).expect("a row for an empty slot");
        let (size, end) = (self.config.block_size, row.start + row.count);
        assert_eq!(slot.request, row.request, "a row runs in another request's slot");
        let known = slot.tokens.len();
        slot.tokens.extend(drafts);
        assert!(row.count > 0 && end <= slot.tokens.len(), "a row goes past the slot's tokens");
        assert_eq!(row.sample, end == slot.tokens.len(), "exactly the row that reaches the end samples");
        assert!(self.config.can_chunk || end >= slot.prompt_length, "a prompt was chunked");
        assert_eq!(slot.scale, self.model.scale(slot.prompt_length, slot.tokens.len()), "a slot outgrew its scale");

        slot.is_ruined |= fails;
        let expected = contents(slot.scale, &slot.tokens);
        for (position, &contents) in expected[..end].iter().enumerate() {
            let cell = &mut self.memory[slot.table[position / size] as usize * size + position % size];
            // Without sharing, not even an equal block of another request will do.
            let contents = if self.config.share_blocks { contents } else { mix(contents, slot.request) };
            if position >= row.start {
                *cell = (!slot.is_ruined).then_some(contents);
            } else if !slot.is_ruined {
                assert_eq!(*cell, Some(contents), "request {} reads stale position {position}", row.request);
            }
        }
        slot.tokens.truncate(known);
        let mut sampled = Vec::new();
        for &contents in expected[known - 1..].iter().filter(|_| row.sample) {
            sampled.push(sample(slot.request, contents));
            slot.tokens.push(sampled[sampled.len() - 1].id);
            if drafts.get(sampled.len() - 1) != slot.tokens.last() {
                break;
            }
        }
        let scored = (row.start..end).filter(|position| row.score && position + 1 < slot.prompt_length);
        let scores = scored.map(|position| score(expected[position + 1])).collect();
        let error = RowError { message: "failed".to_owned(), spoils_cache: row.request.is_multiple_of(2) };
        if fails { Err(error) } else { Ok(RowOutput { sampled, scores }) }
    }
}
