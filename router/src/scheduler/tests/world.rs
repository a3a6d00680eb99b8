//! A scheduler between simulated clients and a simulated shard, with every invariant checked at every move.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{
    drafts::Drafter,
    model::Model,
    shard::{KeysByRequest, Seen, Shard},
};
use crate::scheduler::*;

struct Client {
    /// Grows with the events, as a real client's view does.
    request: Request,
    scores: Vec<Score>,
    was_failed: bool,
}

pub struct World {
    pub scheduler: Scheduler,
    pub in_flight: VecDeque<Step>,
    /// Requests that have ended with a result, in order.
    pub finished: Vec<RequestId>,
    /// The prompt and the output of the last of them.
    pub last_answered: Option<Vec<u32>>,
    pub seen: Seen,
    /// Requests that must get no row.
    pub held: BTreeSet<RequestId>,
    /// For the requests that are added from here on.
    pub keys: ExtraKeys,
    pub drafter: Drafter,
    /// What every request asks for.
    pub lookahead: usize,
    keys_by_request: KeysByRequest,
    config: Config,
    shard: Shard,
    open: BTreeMap<RequestId, Client>,
    next_id: RequestId,
}

impl World {
    pub fn new(config: Config) -> Self {
        Self {
            scheduler: Scheduler::new(config.clone()),
            in_flight: VecDeque::new(),
            finished: Vec::new(),
            last_answered: None,
            seen: Seen::new(),
            held: BTreeSet::new(),
            keys: ExtraKeys::default(),
            drafter: Drafter::new(0, 0.0),
            lookahead: 0,
            keys_by_request: KeysByRequest::new(),
            shard: Shard::new(&config),
            open: BTreeMap::new(),
            next_id: 0,
            config,
        }
    }

    pub fn open(&self) -> Vec<RequestId> {
        self.open.keys().copied().collect()
    }

    pub fn add(&mut self, tokens: Vec<u32>, max_new_tokens: usize, ignore_eos: bool, score: bool) -> RequestId {
        let (id, prompt_length) = (self.next_id, tokens.len());
        self.next_id += 1;
        let (scored, extra_keys) = (score.then_some(0), self.keys.clone());
        self.keys_by_request.insert(id, extra_keys.clone());
        let request = Request { id, tokens, prompt_length, max_new_tokens, ignore_eos, scored, extra_keys };
        self.scheduler.add(request.clone());
        self.open.insert(id, Client { request, scores: Vec::new(), was_failed: false });
        id
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.open.remove(&id);
        self.scheduler.remove(id);
        self.audit();
    }

    /// Loses the shard and the steps in flight, and hands the open requests to a new scheduler.
    pub fn crash(&mut self) {
        let old = std::mem::replace(&mut self.scheduler, Scheduler::new(self.config.clone()));
        self.scheduler.stats = old.stats();
        for (request, positions) in old.into_requests() {
            let rows = self.in_flight.iter().flat_map(|step| &step.rows).filter(|row| row.request == request.id);
            let (start, end) = (rows.clone().map(|row| row.start).min(), rows.map(|row| row.start + row.count).max());
            assert_eq!(positions.map(|span| (span.start, span.end)), start.zip(end));
            self.scheduler.add(request);
        }
        self.note("a crash with a step in flight", !self.in_flight.is_empty());
        self.note("a crash with drafts in flight", self.in_flight.iter().any(|step| !step.drafts.is_empty()));
        self.shard = Shard::new(&self.config);
        self.in_flight.clear();
        self.audit();
    }

    /// Fills the pipeline.
    pub fn plan(&mut self) {
        while self.in_flight.len() < self.config.pipeline_depth {
            let propose = |request: &Request, most| {
                assert!(self.config.can_verify_drafts && most > 0, "drafts are asked for, and none can be sent");
                assert_eq!(request.tokens, self.open[&request.id].request.tokens);
                let mut rows = self.in_flight.iter().flat_map(|step| &step.rows);
                assert!(rows.all(|row| row.request != request.id), "drafts are asked for with a row in flight");
                self.drafter.propose(&Model(self.config.length_scaling), request)
            };
            let step = self.scheduler.plan(|id| self.held.contains(&id), propose, |_| self.lookahead);
            let is_idle = step.is_none();
            step.iter().for_each(|step| self.check_drafts_take_no_reserved_block(step));
            step.iter().flat_map(|step| &step.rows).for_each(|row| self.check_row(row));
            self.in_flight.extend(step);
            self.audit();
            if let Some(oldest) = self.open.keys().next().filter(|id| !self.held.contains(id)) {
                let mut rows = self.in_flight.iter().flat_map(|step| &step.rows);
                assert!(rows.any(|row| row.request == *oldest), "the oldest request, {oldest}, is starved");
            }
            if is_idle {
                return;
            }
        }
        assert!(self.scheduler.plan(|_| false, |_, _| Vec::new(), |_| 0).is_none(), "the pipeline is overfull");
    }

    /// Runs the oldest step in flight, if there is one, and returns it.
    pub fn finish_step(&mut self, fails: impl FnMut() -> bool) -> Option<Step> {
        let step = self.in_flight.pop_front()?;
        let result = self.shard.run(&step, &self.keys_by_request, &mut self.seen, fails);
        for (row, output) in step.rows.iter().zip(&result.rows) {
            self.open.entry(row.request).and_modify(|client| client.was_failed |= output.is_err());
        }
        let open_rows = step.rows.iter().zip(&result.rows).filter(|(row, _)| self.open.contains_key(&row.request));
        let yielded: usize = open_rows.flat_map(|(_, output)| output).map(|output| output.sampled.len()).sum();
        let mut events = Vec::new();
        self.scheduler.complete(result, &mut events).unwrap();
        let tokens = events.iter().filter(|(_, event)| matches!(event, Event::Token { .. })).count();
        self.note("an end among accepted drafts", tokens < yielded);
        events.into_iter().for_each(|(id, event)| self.receive(id, event));
        assert!(self.open.values().all(|client| !client.was_failed), "a row's error was not reported");
        self.audit();
        Some(step)
    }

    /// Runs until every request has ended, and returns the steps.
    pub fn run_dry(&mut self) -> Vec<Step> {
        let mut steps = Vec::new();
        loop {
            self.plan();
            let Some(step) = self.finish_step(|| false) else { break };
            steps.push(step);
            assert!(steps.len() < 100_000, "the requests never end");
        }
        assert!(self.open.is_empty(), "requests {:?} were lost", self.open());
        assert_eq!(self.scheduler.load().cache_usage, 0.0, "blocks have leaked");
        steps
    }

    fn check_row(&self, row: &Row) {
        let request = &self.open.get(&row.request).expect("a row for a request that has ended").request;
        let end = row.start + row.count + row.lookahead;
        assert!(end < request.prompt_length + request.max_new_tokens, "a row past max_new_tokens");
        assert!(!self.held.contains(&row.request), "a row for a request that is held back");
        let mut in_flight = self.in_flight.iter().flat_map(|step| &step.rows);
        assert!(in_flight.all(|own| own.request != row.request || own.lookahead == 0), "a row follows a lookahead");
        assert!(!row.score || request.scored.is_some(), "a prompt is scored unasked");
    }

    fn receive(&mut self, id: RequestId, event: Event) {
        let model = Model(self.config.length_scaling);
        let Client { request, scores, was_failed } = self.open.get_mut(&id).expect("an event after the end");
        let is_last = event.is_last();
        match event {
            Event::Failed(_) => assert!(*was_failed, "request {id} got another's error"),
            Event::PromptScores(more) => scores.extend(more),
            Event::CacheHit(tokens) => {
                assert_eq!(request.tokens.len(), request.prompt_length, "request {id} hears of its hit late");
                assert!(
                    tokens < request.prompt_length && tokens.is_multiple_of(self.config.block_size),
                    "request {id}"
                );
            }
            Event::Token { sampled, finish } => {
                assert!(!*was_failed, "request {id} went on after its error");
                assert_eq!(sampled, model.next_token(request), "request {id}");
                assert_eq!(*scores, request.scored.map_or(vec![], |_| model.score_prompt(request)), "request {id}");
                request.tokens.push(sampled.id);
                let is_full = request.tokens.len() == request.prompt_length + request.max_new_tokens;
                let is_eos = !request.ignore_eos && self.config.eos_token_ids.contains(&sampled.id);
                assert_eq!(finish, is_full.then_some(Finish::Length).or(is_eos.then_some(Finish::EndOfSequence)));
                if finish.is_some() {
                    self.finished.push(id);
                    self.last_answered = Some(request.tokens.clone());
                }
            }
        }
        if is_last {
            self.open.remove(&id);
        }
    }

    fn check_drafts_take_no_reserved_block(&self, step: &Step) {
        let (Scheduler { cache, running, .. }, config) = (&self.scheduler, &self.config);
        let blocks = |positions: usize| positions.div_ceil(config.block_size);
        let has_grown =
            |row: &Row| blocks(row.start + row.count + row.lookahead) > blocks(row.start + row.count - row.num_drafts);
        if step.rows.iter().any(has_grown) {
            for pool in config.pools().filter(|&pool| config.attention_groups_in(pool) > 0) {
                let reserved: usize = running.iter().map(|running| running.reserved_blocks(pool, config)).sum();
                assert!(reserved <= cache.num_free_blocks(pool), "drafts have taken a block that is needed");
            }
        }
    }

    fn note(&mut self, event: &'static str, has_happened: bool) {
        self.seen.extend(has_happened.then_some(event));
    }

    fn audit(&mut self) {
        let (Scheduler { cache, running, waiting, free_slots, .. }, config) = (&self.scheduler, &self.config);
        let mut references = vec![Vec::new(); config.pool_blocks.len()];
        for running in running {
            for (table, group) in running.tables.iter().zip(&config.groups) {
                references[group.pool].extend(&table.blocks);
                if let CacheKind::Window(window) = group.kind {
                    let is_read = (table.first + 1) * config.block_size + window > running.num_confirmed_tokens + 1;
                    assert!(is_read, "a block behind a window is kept");
                }
            }
            running.snapshots.blocks().for_each(|(group, block)| references[config.groups[group].pool].push(block));
        }
        cache.tree.audit(
            cache.pools.iter().zip(references).flat_map(|(pool, references)| pool.audit(references.into_iter())),
            running.iter().filter_map(|running| running.path.last().copied()),
            running.iter().flat_map(|running| running.snapshots.requested.iter().map(|&(_, node)| node)),
        );
        assert_eq!(running.len() + free_slots.len(), config.slots as usize, "a slot has leaked");
        assert_eq!(running.len() + waiting.len(), self.open.len(), "a request is kept after its end, or lost");
        let max_tokens: usize = running.iter().map(|running| running.sequence.max_tokens()).sum();
        assert_eq!(self.scheduler.load().running_max_tokens, max_tokens);
        let running_nodes: usize = running.iter().map(|running| running.path.len()).sum();
        let (nodes, most_nodes) = (cache.tree.num_nodes(), config.max_prefix_nodes + running_nodes);
        assert!(nodes <= most_nodes, "the prefix tree has outgrown its limit");

        let is_preempted = waiting.values().any(|sequence| sequence.has_drafts_in_flight);
        self.note("a preemption with drafts in flight", is_preempted);
        self.note("a prefix tree at its limit", nodes > running_nodes && nodes == most_nodes);
    }
}
