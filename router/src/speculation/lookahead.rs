//! Drafts that the shards propose, with a draft model or an MTP head.
//!
//! Unlike an n-gram guess, each costs a forward pass. So they are asked for only while they are expected to pay.

use std::collections::VecDeque;

use super::{calibration::Calibration, policy::Choice};
use crate::scheduler::Request;

/// A draft model catches up on this many positions in the time of one pass.
const POSITIONS_PER_PASS: f64 = 8.0;
/// A sequence is expected to go on for this many tokens, or for as many as it has had.
const EXPECTED_TOKENS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DraftSource {
    DraftModel,
    MtpHead,
}

/// The protocol's message of this name says what the fields mean.
#[derive(Clone, Copy)]
pub struct Lookahead {
    pub chance_at_ends: [f64; 2],
    pub min_chance: f64,
}

/// Tokens, each with the probability that its source gave it.
pub type Proposal = VecDeque<(u32, f64)>;

/// What the shards of one replica have proposed for one sequence, and how well that has done.
pub struct Proposals {
    calibration: Calibration,
    /// What is left of the last proposal, if all of it so far was right.
    pending: Proposal,
    /// How far a draft model is thought to have come. That it has the positions of a prefix hit is only likely.
    position: usize,
}

impl Proposals {
    /// For a sequence whose first row here began at `position`.
    pub fn new(of_replica: &Calibration, position: usize) -> Self {
        Self { calibration: of_replica.as_prior(), pending: Proposal::new(), position }
    }

    /// Scores the guess at a new token, whether or not it was sent as a draft.
    pub fn score(&mut self, token: u32, of_replica: &mut Calibration) {
        let Some((guess, probability)) = self.pending.pop_front() else { return self.calibration.recover() };
        self.calibration.record(probability, guess == token);
        of_replica.record(probability, guess == token);
        if guess != token {
            self.pending.clear();
        }
    }

    /// Takes what was proposed after `length` tokens.
    pub fn replace(&mut self, proposal: Proposal, length: usize) {
        (self.pending, self.position) = (proposal, length);
    }

    /// The positions that a draft model has to catch up on before `position`.
    pub fn backlog(&self, position: usize) -> usize {
        position.saturating_sub(self.position)
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.pending.iter().map(|&(token, _)| token).collect()
    }

    /// For each of `tokens`, the chance that it and all before it are right.
    pub fn chances(&self) -> impl Iterator<Item = f64> {
        self.pending.iter().scan(1.0, |chance, &(_, probability)| {
            *chance *= self.calibration.chance(probability);
            Some(*chance)
        })
    }

    /// The same for tokens that have not been proposed yet.
    pub fn expected_chances(&self) -> impl Iterator<Item = f64> {
        (1..).map(|count| self.calibration.mean().powi(count))
    }

    /// Whether what is left of the request will repay a draft model's catching up. `cost` is that of a proposed token.
    pub fn repays_backlog(&self, request: &Request, choice: Choice, cost: f64, rows: usize) -> bool {
        let generated = request.tokens.len() - request.prompt_length;
        let expected = generated.max(EXPECTED_TOKENS).min(request.max_new_tokens - generated);
        // With many rows, a pass is bound by arithmetic already.
        let each = cost * (rows as f64 / POSITIONS_PER_PASS).min(1.0);
        self.backlog(request.tokens.len()) as f64 * each <= choice.saving() * expected as f64
    }

    /// Unset if not even the first token is worth proposing.
    pub fn lookahead(&self, choice: Choice) -> Option<Lookahead> {
        let min_chance = choice.threshold / self.calibration.mean();
        (min_chance < 1.0).then(|| Lookahead { chance_at_ends: self.calibration.ends(), min_chance })
    }
}
