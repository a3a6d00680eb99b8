//! Decides what the shards of one group compute: the queue, the token budget, the KV blocks and preemption.
//!
//! A state machine with no sockets, clock, tokenizer or protobuf. Requests, cancels and results go in; steps and
//! events come out. This is continuous batching: each step computes the KV cache for tokens that do not have it yet,
//! whether they are prompt or output. So chunked prefill, decode, a prefix cache hit and a resume are one path.
//!
//! Shards run steps in order. So a slot or block can be handed on while a step in flight still uses it: the new
//! owner's step comes later.

mod allocation;
mod blocks;
mod budget;
mod cache;
mod drafts;
mod groups;
mod messages;
mod plan;
mod queue;
mod sequence;
mod snapshots;
#[cfg(test)]
mod tests;
mod tree;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ops::Range,
};

use allocation::Running;
use blocks::BlockPool;
use cache::Cache;
pub use groups::{CacheGroup, CacheKind};
pub use messages::*;
use plan::Reserved;
use sequence::Sequence;
use tree::BlockKey;

pub struct Scheduler {
    config: Config,
    cache: Cache,
    free_slots: Vec<u32>,
    /// Oldest first.
    running: Vec<Running>,
    /// Summed as they come and go, since every replica's load is read after any replica's step.
    running_max_tokens: usize,
    waiting: BTreeMap<RequestId, Sequence>,
    /// A result is read against these records, never against the slot's present owner. They keep only their rows
    /// and drafts.
    in_flight: VecDeque<Step>,
    next_step_id: u64,
    chunk_limits: Vec<ChunkLimit>,
    stats: Stats,
}

/// One copy of a request, which any number of schedulers can look up in their caches.
pub struct PrefixQuery(Sequence);

impl PrefixQuery {
    pub fn new(request: &Request) -> Self {
        Self(Sequence::new(request.clone()))
    }
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            cache: Cache::new(&config),
            free_slots: (0..config.slots).rev().collect(),
            running: Vec::new(),
            running_max_tokens: 0,
            waiting: BTreeMap::new(),
            in_flight: VecDeque::new(),
            next_step_id: 0,
            chunk_limits: Vec::new(),
            stats: Stats::default(),
            config,
        }
    }

    /// Queues a new request, or one that another scheduler began.
    ///
    /// The caller has checked the limits: there is a prompt and a token to generate, the sequence is within
    /// `Config::longest_sequence`, and a prompt or an image that cannot be chunked fits the budget.
    pub fn add(&mut self, request: Request) {
        self.waiting.insert(request.id, Sequence::new(request));
    }

    /// Forgets a request, and frees what it holds. One that has already ended is ignored.
    ///
    /// `add` continues the request that is returned: here, only once its steps in flight have come back.
    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let sequence = self.running_index(id).map(|index| self.stop_running(index));
        sequence.or_else(|| self.waiting.remove(&id)).map(|sequence| sequence.request)
    }

    /// The limits are in the order of their positions. None raises `prefill_tokens`.
    pub fn limit_chunks(&mut self, limits: Vec<ChunkLimit>) {
        self.chunk_limits = limits;
    }

    /// The rows of the step whose result comes next.
    pub fn awaited(&self) -> Option<&[Row]> {
        self.in_flight.front().map(|step| step.rows.as_slice())
    }

    pub fn open_requests(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    /// How many of a request's tokens the prefix cache would spare it.
    pub fn cached_tokens(&self, PrefixQuery(sequence): &PrefixQuery) -> usize {
        self.cache.find_hit(sequence, &self.config).len() * self.config.block_size
    }

    /// An open request, with its output as far as results have told.
    pub fn request(&self, id: RequestId) -> Option<&Request> {
        let running = self.running_index(id).map(|index| &self.running[index].sequence);
        Some(&running.or_else(|| self.waiting.get(&id))?.request)
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Takes the result of the oldest step in flight, and appends what it means for each request to `events`.
    pub fn complete(&mut self, result: StepResult, events: &mut Vec<(RequestId, Event)>) -> Result<(), BadResult> {
        let bad = |fault| BadResult { step_id: result.step_id, fault };
        let Some(step) = self.in_flight.pop_front().filter(|step| step.id == result.step_id) else {
            return Err(bad("came out of turn"));
        };
        if step.rows.len() != result.rows.len() {
            return Err(bad("has the wrong number of rows"));
        }
        for ((row, drafts), output) in step.rows_with_drafts().zip(result.rows) {
            self.complete_row(row, drafts, output, events).map_err(bad)?;
        }
        Ok(())
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            running: self.running.len(),
            running_max_tokens: self.running_max_tokens,
            cache_usage: self.cache.pools.iter().map(BlockPool::usage).fold(0.0, f64::max),
        }
    }

    /// The requests that have not ended, as far as their events have told, each with its positions in the steps in
    /// flight. `add` continues them.
    pub fn into_requests(self) -> impl Iterator<Item = (Request, Option<Range<usize>>)> {
        let mut positions = HashMap::new();
        for row in self.in_flight.iter().flat_map(|step| &step.rows) {
            let span = positions.entry(row.request).or_insert(row.start..row.start);
            *span = span.start.min(row.start)..span.end.max(row.start + row.count);
        }
        let running = self.running.into_iter().map(|running| running.sequence);
        running.chain(self.waiting.into_values()).map(move |Sequence { request, .. }| {
            let span = positions.remove(&request.id);
            (request, span)
        })
    }

    fn complete_row(
        &mut self,
        row: &Row,
        drafts: &[u32],
        output: Result<RowOutput, RowError>,
        events: &mut Vec<(RequestId, Event)>,
    ) -> Result<(), &'static str> {
        let index = self.running_index(row.request);
        let sequence = match index {
            Some(index) => &mut self.running[index].sequence,
            // A preempted request has lost its blocks, but what the step found is still true.
            None => match self.waiting.get_mut(&row.request) {
                Some(sequence) => sequence,
                None => return Ok(()),
            },
        };
        sequence.rows_in_flight -= 1;
        let RowOutput { sampled, scores } = match output {
            Ok(output) => output,
            Err(RowError { message, spoils_cache }) => {
                // The row was computed at the scale of the tokens that have been seen.
                sequence.num_output_placeholders = 0;
                let (scale, size) = (sequence.scale(&self.config), self.config.block_size);
                if spoils_cache && let Some(first) = BlockKey::after(&[], &sequence.request, scale, size) {
                    self.cache.tree.invalidate(&first);
                }
                self.remove(row.request);
                events.push((row.request, Event::Failed(message)));
                return Ok(());
            }
        };
        let last_scored = (row.start + row.count).min(sequence.request.prompt_length - 1);
        if scores.len() != if row.score { last_scored - row.start } else { 0 } || sampled.is_empty() == row.sample {
            return Err("does not hold what a row asked for");
        }
        let accepted = sampled.len().saturating_sub(1);
        if !sampled[..accepted].iter().map(|token| &token.id).eq(drafts.iter().take(accepted)) {
            return Err("goes on after a token that was not its draft");
        }
        self.stats.draft_tokens += drafts.len() as u64;
        self.stats.accepted_draft_tokens += accepted as u64;
        sequence.num_output_placeholders -= usize::from(row.sample);
        sequence.has_drafts_in_flight = false;

        events.extend(sequence.accept_scores(row, scores).map(|event| (row.request, event)));
        let (mut computed, mut has_ended) = (row.start + row.count - row.num_drafts, false);
        for (index, token) in sampled.into_iter().enumerate() {
            // It was sampled after a draft, whose position is thereby good.
            computed += usize::from(index > 0);
            events.extend(sequence.cache_hit().map(|event| (row.request, event)));
            let event = sequence.accept_token(token, &self.config);
            has_ended = event.is_last();
            events.push((row.request, event));
            if has_ended {
                break;
            }
        }
        if let Some(running) = index.map(|index| &mut self.running[index]) {
            if row.num_drafts + row.lookahead > 0 {
                running.roll_back(computed, &mut self.cache, &self.config);
            }
            running.confirm(computed, &mut self.cache, &self.config);
            running.cache_snapshot(row.start + row.count, &mut self.cache, &self.config);
        }
        if has_ended {
            self.remove(row.request);
        }
        Ok(())
    }

    fn running_index(&self, id: RequestId) -> Option<usize> {
        self.running.binary_search_by_key(&id, |running| running.sequence.request.id).ok()
    }

    fn preempt_youngest(&mut self, reserved: &mut Reserved) {
        let youngest = self.running.len() - 1;
        reserved.remove(&self.running[youngest], &self.config);
        let sequence = Sequence { was_preempted: true, ..self.stop_running(youngest) };
        self.waiting.insert(sequence.request.id, sequence);
        self.stats.preemptions += 1;
    }

    /// Returns its index among the running.
    fn start_running(&mut self, sequence: Sequence) -> usize {
        let slot = self.free_slots.pop().expect("a request that fits has a slot");
        let index = self.running.partition_point(|running| running.sequence.request.id < sequence.request.id);
        self.running_max_tokens += sequence.max_tokens();
        self.running.insert(index, Running::new(sequence, slot, &mut self.cache, &self.config));
        index
    }

    fn stop_running(&mut self, index: usize) -> Sequence {
        let running = self.running.remove(index);
        self.free_slots.push(running.slot);
        self.running_max_tokens -= running.sequence.max_tokens();
        let sequence = running.free(&mut self.cache);
        let running_nodes: usize = self.running.iter().map(|running| running.path.len()).sum();
        self.cache.limit_nodes(self.config.max_prefix_nodes + running_nodes);
        sequence
    }
}
