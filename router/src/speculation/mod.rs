//! Speculative decoding: what to draft for each sequence, and how much of it is worth verifying.
//!
//! The shards accept a draft token only if it is the one that they sample anyway. So nothing here can change the output,
//! only how soon it comes. Like the scheduler, this is given all that it knows, and reads no clock.
//!
//! A `Proposer` guesses tokens, `acceptance` tracks how often it is right, `cost` measures what a draft token adds to a
//! step, and `policy` weighs the two.

mod acceptance;
mod cost;
mod ngram;
mod policy;

use std::{collections::HashMap, time::Duration};

use acceptance::Acceptance;
use cost::CostModel;
pub use ngram::NgramProposer;

use crate::scheduler::{RequestId, Row, Scheduler};

/// A source of draft tokens for one sequence.
pub trait Proposer: Send {
    /// Up to `most` tokens that may follow. `tokens` extends those of the last call.
    ///
    /// It is called for every token, on the dispatcher's thread, so its work has to be bounded.
    fn propose(&mut self, tokens: &[u32], most: usize) -> Vec<u32>;
}

/// One sequence's proposer, and how well that has done. It moves between replicas with its sequence.
pub struct Drafter {
    proposer: Box<dyn Proposer>,
    acceptance: Acceptance,
    /// How many tokens `guess` follows.
    seen: Option<usize>,
    guess: Vec<u32>,
}

impl Drafter {
    pub fn new(proposer: impl Proposer + 'static) -> Self {
        Self { proposer: Box::new(proposer), acceptance: Acceptance::default(), seen: None, guess: Vec::new() }
    }

    /// Scores the guess at each new token, whether or not it was sent as a draft, and guesses what follows them.
    fn observe(&mut self, tokens: &[u32], most: usize) {
        let seen = self.seen.replace(tokens.len()).unwrap_or(tokens.len());
        for position in seen..tokens.len() {
            if position > seen {
                self.guess = self.proposer.propose(&tokens[..position], 1);
            }
            self.acceptance.record(self.guess.first().map(|&guess| guess == tokens[position]));
        }
        self.guess = self.proposer.propose(tokens, most);
    }
}

/// For one replica.
pub struct Speculator {
    /// For one row. 0 is off.
    max_drafts: usize,
    /// Whether the shards take a second step in flight, which drafting gives up.
    is_pipelined: bool,
    drafters: HashMap<RequestId, Drafter>,
    cost: CostModel,
    /// How many drafts each sequence is to get in the next step. Empty while drafts do not pay.
    lengths: HashMap<RequestId, usize>,
}

impl Speculator {
    pub fn new(max_drafts: u32, is_pipelined: bool) -> Self {
        let (drafters, cost, lengths) = Default::default();
        Self { max_drafts: max_drafts as usize, is_pipelined, drafters, cost, lengths }
    }

    pub fn insert(&mut self, id: RequestId, drafter: Drafter) {
        self.drafters.insert(id, drafter);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Drafter> {
        self.lengths.remove(&id);
        self.drafters.remove(&id)
    }

    /// Whether the next step should wait for the last one's result, without which there is nothing to draft from.
    pub fn is_drafting(&self) -> bool {
        !self.lengths.is_empty()
    }

    pub fn drafts(&self, id: RequestId) -> Vec<u32> {
        self.lengths.get(&id).map_or_else(Vec::new, |&length| self.drafters[&id].guess[..length].to_vec())
    }

    /// Learns from a step that the scheduler has just completed, and chooses the drafts for the next.
    ///
    /// `idle` is how long the device waited for the step because no other was in flight.
    pub fn observe(
        &mut self,
        rows: &[Row],
        (took, idle): (Duration, Option<Duration>),
        scheduler: &Scheduler,
        may_draft: impl Fn(RequestId) -> bool,
    ) {
        if self.max_drafts == 0 {
            return;
        }
        if rows.iter().all(|row| row.sample && !row.is_prefill()) {
            self.cost.observe(
                rows.len(),
                rows.iter().map(|row| row.num_drafts).sum(),
                took,
                idle.filter(|_| self.is_pipelined),
            );
        }
        // A step in flight samples the first token of each guess, so drafts could only begin after that.
        let ahead = scheduler.steps_in_flight();
        let (mut ids, mut chances) = (Vec::new(), Vec::new());
        for row in rows {
            let Some(tokens) = scheduler.tokens(row.request) else { continue };
            let mut drafter = self.drafters.get_mut(&row.request);
            // Also between the chunks of a prompt, which gives the proposer the time to read it.
            drafter.iter_mut().for_each(|drafter| drafter.observe(tokens, self.max_drafts + ahead));
            if row.sample {
                let drafter = drafter.filter(|_| may_draft(row.request));
                let guessed = drafter.iter().flat_map(|it| it.acceptance.chances().take(it.guess.len()));
                chances.push(guessed.skip(ahead).collect::<Vec<_>>());
                ids.push(row.request);
            }
        }
        let lengths = policy::draft_lengths(&chances, self.cost.at(ids.len()));
        self.lengths = ids.into_iter().zip(lengths).filter(|(_, length)| *length > 0).collect();
    }
}
