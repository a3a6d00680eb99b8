//! A scheduler between simulated clients and a simulated shard, with every invariant checked at every move.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use super::{
    drafts::Drafter,
    shard::{Model, Salts, Shard},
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
    /// Steps that were in flight at a crash.
    pub steps_lost: usize,
    /// Requests that must get no row.
    pub held: BTreeSet<RequestId>,
    /// For the requests that are added from here on.
    pub salt: Option<&'static str>,
    pub drafter: Drafter,
    salts: Salts,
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
            steps_lost: 0,
            held: BTreeSet::new(),
            salt: None,
            drafter: Drafter::new(0, 0.0),
            salts: Salts::new(),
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
        let (scored, salt) = (score.then_some(0), self.salt.map(Arc::from));
        self.salts.insert(id, salt.clone());
        let request =
            Request { id, tokens, prompt_length, max_new_tokens, ignore_eos, scored, extra_keys: ExtraKeys { salt } };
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
        self.steps_lost += self.in_flight.len();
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
            let step = self.scheduler.plan(|id| self.held.contains(&id), propose);
            let is_idle = step.is_none();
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
        assert!(self.scheduler.plan(|_| false, |_, _| Vec::new()).is_none(), "the pipeline is overfull");
    }

    /// Runs the oldest step in flight, if there is one, and returns it.
    pub fn finish_step(&mut self, mut fails: impl FnMut() -> bool) -> Option<Step> {
        let step = self.in_flight.pop_front()?;
        let result = self.shard.run(&step, &self.salts, |row| {
            let fails = fails();
            self.open.entry(row.request).and_modify(|client| client.was_failed |= fails);
            fails
        });
        let mut events = Vec::new();
        self.scheduler.complete(result, &mut events).unwrap();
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
        assert_eq!(self.scheduler.pool.num_free_blocks(), self.config.blocks as usize, "blocks have leaked");
        steps
    }

    fn check_row(&self, row: &Row) {
        let request = &self.open.get(&row.request).expect("a row for a request that has ended").request;
        assert!(row.start + row.count < request.prompt_length + request.max_new_tokens, "a row past max_new_tokens");
        assert!(!self.held.contains(&row.request), "a row for a request that is held back");
        assert!(!row.score || request.scored.is_some(), "a prompt is scored unasked");
    }

    fn receive(&mut self, id: RequestId, event: Event) {
        let model = Model(self.config.length_scaling);
        let Client { request, scores, was_failed } = self.open.get_mut(&id).expect("an event after the end");
        let is_last = event.is_last();
        match event {
            Event::Failed(_) => assert!(*was_failed, "request {id} got another's error"),
            Event::PromptScores(more) => scores.extend(more),
            Event::Token { sampled, finish } => {
                assert!(!*was_failed, "request {id} went on after its error");
                assert_eq!(sampled, model.next_token(id, &request.tokens, request.prompt_length), "request {id}");
                let prompt = &request.tokens[..request.prompt_length];
                assert_eq!(*scores, request.scored.map_or(vec![], |_| model.score_prompt(prompt)), "request {id}");
                request.tokens.push(sampled.id);
                let is_full = request.tokens.len() == request.prompt_length + request.max_new_tokens;
                let is_eos = !request.ignore_eos && self.config.eos_token_ids.contains(&sampled.id);
                assert_eq!(finish, is_full.then_some(Finish::Length).or(is_eos.then_some(Finish::EndOfSequence)));
                self.finished.extend(finish.map(|_| id));
            }
        }
        if is_last {
            self.open.remove(&id);
        }
    }

    fn audit(&self) {
        let Scheduler { pool, running, waiting, free_slots, .. } = &self.scheduler;
        pool.audit(running.iter().map(|running| running.allocation.blocks.as_slice()));
        assert_eq!(running.len() + free_slots.len(), self.config.slots as usize, "a slot has leaked");
        assert_eq!(running.len() + waiting.len(), self.open.len(), "a request is kept after its end, or lost");
        let max_tokens: usize = running.iter().map(|running| running.sequence.max_tokens()).sum();
        assert_eq!(self.scheduler.load().running_max_tokens, max_tokens);
    }
}
