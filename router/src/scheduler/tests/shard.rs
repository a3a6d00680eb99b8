//! A suspicious shard. It knows only what the steps told it, tracks what each position of each block of each pool
//! holds, and checks every read. It follows the contract's text, and shares no arithmetic with the scheduler.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::model::{Model, contents, hash, mix, sample, score};
use crate::scheduler::*;

/// No step holds them, so the shard is told each request's on the side.
pub type KeysByRequest = HashMap<RequestId, ExtraKeys>;

/// The interesting things that have happened in a simulation.
pub type Seen = BTreeSet<&'static str>;

/// `None` is rubbish. A block of recurrent state uses only its first cell.
type Cell = Option<u64>;

struct Slot {
    request: RequestId,
    tokens: Vec<u32>,
    prompt_length: usize,
    scale: u64,
    keys: ExtraKeys,
    /// By group.
    tables: Vec<Vec<Option<u32>>>,
    /// Where its last row ended, less the drafts that were rejected.
    position: usize,
    /// After a row has failed, the slot computes rubbish.
    is_ruined: bool,
}

impl Slot {
    fn block(&self, group: usize, index: usize) -> usize {
        self.tables[group].get(index).copied().flatten().expect("a row needs a block that was never sent") as usize
    }
}

pub struct Shard {
    config: Config,
    model: Model,
    slots: HashMap<u32, Slot>,
    /// By pool.
    memory: Vec<Vec<Cell>>,
}

impl Shard {
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            model: Model(config.length_scaling),
            slots: HashMap::new(),
            memory: config.pool_blocks.iter().map(|&blocks| vec![None; blocks as usize * config.block_size]).collect(),
        }
    }

    /// `fails` is asked for each row, and after each draft that was right.
    pub fn run(
        &mut self,
        step: &Step,
        keys: &KeysByRequest,
        seen: &mut Seen,
        mut fails: impl FnMut() -> bool,
    ) -> StepResult {
        for Admission { request, slot, tokens, prompt_length } in &step.admissions {
            assert!(*slot < self.config.slots, "slot {slot} does not exist");
            let admitted = Slot {
                request: *request,
                tokens: tokens.clone(),
                prompt_length: *prompt_length,
                scale: self.model.scale(*prompt_length, tokens.len()),
                keys: keys[request].clone(),
                tables: vec![Vec::new(); self.config.groups.len()],
                position: 0,
                is_ruined: false,
            };
            self.slots.insert(*slot, admitted);
        }
        for &BlockEdit { slot, group, index, block } in &step.block_edits {
            let CacheGroup { kind, pool } = self.config.groups[group];
            assert!(block < self.config.pool_blocks[pool], "block {block} does not exist");
            assert!(kind != CacheKind::State || index == 0, "a state has one block");
            let table = &mut self.slots.get_mut(&slot).expect("an edit to an empty slot").tables[group];
            table.resize(table.len().max(index + 1), None);
            table[index] = Some(block);
        }
        self.check_batch(&step.rows);
        step.rows_with_drafts().for_each(|(row, drafts)| self.note(row, drafts, step, seen));
        step.restores.iter().for_each(|copy| self.copy(copy));
        let rows = step.rows_with_drafts().map(|(row, drafts)| self.run_row(row, drafts, seen, &mut fails)).collect();
        step.snapshots.iter().for_each(|copy| self.copy(copy));
        StepResult { step_id: step.id, rows }
    }

    fn copy(&mut self, &StateCopy { group, source, destination }: &StateCopy) {
        let (CacheGroup { kind, pool }, size) = (self.config.groups[group], self.config.block_size);
        assert_eq!(kind, CacheKind::State, "only state is copied");
        self.memory[pool][destination as usize * size] = self.memory[pool][source as usize * size];
    }

    /// Rows run at the same time, so none may touch a block that another writes.
    fn check_batch(&self, rows: &[Row]) {
        assert_eq!(rows.iter().map(|row| row.slot).collect::<HashSet<_>>().len(), rows.len(), "a slot has two rows");
        let size = self.config.block_size;
        let mut users: Vec<_> = self.config.pool_blocks.iter().map(|&blocks| vec![0; blocks as usize]).collect();
        let mut written = Vec::new();
        for row in rows {
            for (group, &CacheGroup { kind, pool }) in self.config.groups.iter().enumerate() {
                let used = first_read(kind, row.start) / size..(row.start + row.count + row.lookahead).div_ceil(size);
                for index in if kind == CacheKind::State { 0..1 } else { used } {
                    let block = self.slots[&row.slot].block(group, index);
                    users[pool][block] += 1;
                    written.extend((kind == CacheKind::State || index >= row.start / size).then_some((pool, block)));
                }
            }
        }
        assert!(written.iter().all(|&(pool, block)| users[pool][block] == 1), "a block is written while it is shared");
        let is_decode = |row: &&Row| !row.is_prefill() && row.start >= self.slots[&row.slot].prompt_length;
        let prefill: usize = rows.iter().filter(|row| !is_decode(row)).map(|row| row.count).sum();
        assert!(prefill <= self.config.prefill_tokens, "a step has {prefill} prompt tokens");
        let all: usize = rows.iter().map(|row| row.count).sum();
        assert!(all <= self.config.prefill_tokens + self.config.slots as usize, "a step has {all} tokens");
    }

    fn run_row(
        &mut self,
        row: &Row,
        drafts: &[u32],
        seen: &mut Seen,
        mut fails: impl FnMut() -> bool,
    ) -> Result<RowOutput, RowError> {
        let slot = self.slots.get_mut(&row.slot).expect("a row for an empty slot");
        let (size, end, known) = (self.config.block_size, row.start + row.count, slot.tokens.len());
        slot.tokens.extend(drafts);
        assert_eq!(slot.request, row.request, "a row runs in another request's slot");
        assert!(row.count > drafts.len() && end <= slot.tokens.len(), "a row goes past the slot's tokens");
        assert!(row.sample || row.lookahead == 0, "a lookahead follows no token");
        assert!(row.start >= slot.position, "a position is computed twice");
        assert_eq!(row.sample, end == slot.tokens.len(), "exactly the row that reaches the end samples");
        assert!(self.config.can_chunk || end >= slot.prompt_length, "a prompt was chunked");
        assert_eq!(slot.scale, self.model.scale(slot.prompt_length, slot.tokens.len()), "a slot outgrew its scale");
        for Image { positions, .. } in slot.keys.images.iter().filter(|image| image.is_bidirectional) {
            let cuts = |at| positions.start < at && at < positions.end;
            assert!(!cuts(row.start) && !cuts(end), "an image is cut in two");
        }

        let expected = contents(slot.scale, &slot.keys, &slot.tokens);
        let is_failed = fails();
        slot.is_ruined |= is_failed;
        slot.tokens.truncate(known);
        let mut sampled = Vec::new();
        for (index, &last) in expected[known - 1..].iter().enumerate().filter(|_| row.sample) {
            sampled.push(sample(slot.request, last));
            slot.tokens.push(sampled[index].id);
            // A fault after a draft only ends the row.
            if drafts.get(index) != Some(&sampled[index].id) || fails() {
                break;
            }
        }
        let accepted = sampled.len().saturating_sub(1);
        slot.position = end - drafts.len() + accepted;
        seen.extend((0 < accepted && accepted < drafts.len()).then_some("drafts that are partly right"));

        // An equal block will not do if it is another group's or salt's, or without sharing, another request's.
        let owner = hash((&slot.keys.salt, (!self.config.share_blocks).then_some(slot.request)));
        for (group, &CacheGroup { kind, pool }) in self.config.groups.iter().enumerate() {
            let (reads, writes) = match kind {
                CacheKind::State => (row.start.saturating_sub(1)..row.start, slot.position - 1..slot.position),
                _ => (first_read(kind, row.start)..row.start, row.start..end),
            };
            let address = |position: usize| match kind {
                CacheKind::State => slot.block(group, 0) * size,
                _ => slot.block(group, position / size) * size + position % size,
            };
            let cell = |position: usize| Some(mix(mix(expected[position], owner), group as u64));
            for position in reads.filter(|_| !slot.is_ruined) {
                let found = self.memory[pool][address(position)];
                assert_eq!(found, cell(position), "request {} reads stale {kind:?} at {position}", row.request);
            }
            for position in writes {
                self.memory[pool][address(position)] = cell(position).filter(|_| !slot.is_ruined);
            }
            // A lookahead spoils what it may write, so a later read of that is caught.
            for position in
                (slot.position..end + row.lookahead).filter(|_| row.lookahead > 0 && kind != CacheKind::State)
            {
                self.memory[pool][address(position)] = None;
            }
        }

        let scored = (row.start..end).filter(|position| row.score && position + 1 < slot.prompt_length);
        let scores = scored.map(|position| score(expected[position + 1])).collect();
        let error = RowError { message: "failed".to_owned(), spoils_cache: row.request.is_multiple_of(2) };
        if is_failed { Err(error) } else { Ok(RowOutput { sampled, scores }) }
    }

    fn note(&self, row: &Row, drafts: &[u32], step: &Step, seen: &mut Seen) {
        let (slot, config, end) = (&self.slots[&row.slot], &self.config, row.start + row.count);
        let has = |kind: fn(CacheKind) -> bool| config.groups.iter().any(|group| kind(group.kind));
        let (has_full, has_state) = (has(|kind| kind == CacheKind::Full), has(|kind| kind == CacheKind::State));
        let has_slid = config.groups.iter().any(|group| first_read(group.kind, row.start) >= config.block_size);
        let is_hit = row.start > slot.position;
        let is_saved = step.snapshots.iter().any(|copy| copy.source as usize == slot.block(copy.group, 0));
        let is_past_pool = |group: &CacheGroup| {
            group.kind != CacheKind::State && end > config.pool_blocks[group.pool] as usize * config.block_size
        };
        let image = |test: &dyn Fn(&Image) -> bool| slot.keys.images.iter().any(test);
        let events = [
            ("a hit beyond a window", is_hit && has_slid && !has_full && !has_state),
            ("a hit across full and window groups", is_hit && has_slid && has_full),
            ("a hit on a snapshot", is_hit && has_state),
            ("a hit across all three kinds", is_hit && has_slid && has_full && has_state),
            ("a hit on a snapshot in the output", is_hit && has_state && row.start > slot.prompt_length),
            ("a hit after a chunk", is_hit && slot.position > 0),
            ("a hit with an adapter", is_hit && slot.keys.adapter.is_some()),
            ("a hit past an image", is_hit && image(&|image| image.positions.end <= row.start)),
            ("a chunk that ends at an image", image(&|image| image.is_bidirectional && image.positions.start == end)),
            ("drafts beyond a window", !drafts.is_empty() && has_slid),
            ("a snapshot after drafts", !drafts.is_empty() && is_saved),
            (
                "a lookahead into another block",
                end.div_ceil(config.block_size) * config.block_size < end + row.lookahead,
            ),
            ("a lookahead after drafts", !drafts.is_empty() && row.lookahead > 0),
            ("a sequence longer than its pool", config.groups.iter().any(is_past_pool)),
        ];
        seen.extend(events.into_iter().filter_map(|(name, has_happened)| has_happened.then_some(name)));
    }
}

/// The first position whose keys a row from `start` on reads.
fn first_read(kind: CacheKind, start: usize) -> usize {
    match kind {
        CacheKind::Window(window) => start.saturating_sub(window - 1),
        CacheKind::Full | CacheKind::State => 0,
    }
}
