//! Speculative decoding: what to draft for each sequence, and how much of it is worth verifying.
//!
//! The shards accept a draft token only if it is the one that they sample anyway. So nothing here can change the output,
//! only how soon it comes. Like the scheduler, this is given all that it knows, and reads no clock.
//!
//! A `Proposer` guesses tokens, `acceptance` tracks how often it is right, `cost` measures what a draft token adds to a
//! step, and `policy` weighs the two. With a draft model or an MTP head the shards guess too: `lookahead` asks them
//! to, and `calibration` tracks how often they are right.

mod acceptance;
mod calibration;
mod cost;
mod lookahead;
mod ngram;
mod policy;

use std::{collections::HashMap, time::Duration};

use acceptance::Acceptance;
use calibration::Calibration;
use cost::{Cost, CostModel};
use lookahead::Proposals;
pub use lookahead::{DraftSource, Lookahead, Proposal};
pub use ngram::NgramProposer;
use policy::Choice;

use crate::scheduler::{Request, RequestId, Row, Scheduler};

/// The shards are not asked to propose after an n-gram match that is this likely to go on past its drafts.
const LIKELY: f64 = 0.5;
/// After a longer pause, the time of a lookahead is mostly that of catching up.
const MAX_MEASURED_BACKLOG: usize = 16;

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
    /// Only on shards that propose.
    proposals: Option<Proposals>,
}

impl Drafter {
    pub fn new(proposer: impl Proposer + 'static) -> Self {
        let (acceptance, seen, guess, proposals) = Default::default();
        Self { proposer: Box::new(proposer), acceptance, seen, guess, proposals }
    }

    /// Scores the guess at each new token, whether or not it was sent as a draft, and guesses what follows them.
    fn observe(&mut self, tokens: &[u32], most: usize, of_replica: &mut Calibration) {
        let seen = self.seen.replace(tokens.len()).unwrap_or(tokens.len());
        for position in seen..tokens.len() {
            if position > seen {
                self.guess = self.proposer.propose(&tokens[..position], 1);
            }
            self.acceptance.record(self.guess.first().map(|&guess| guess == tokens[position]));
            self.proposals.iter_mut().for_each(|proposals| proposals.score(tokens[position], of_replica));
        }
        self.guess = self.proposer.propose(tokens, most);
    }

    /// The better of its own guess and that of the shards, with the chances of its tokens after the first `ahead`.
    fn best_guess(&self, ahead: usize, cost: f64) -> (Vec<u32>, Vec<f64>) {
        let worth = |chances: &[f64]| chances.iter().map(|chance| (chance - cost).max(0.0)).sum::<f64>();
        let own: Vec<_> = self.acceptance.chances().take(self.guess.len()).skip(ahead).collect();
        let proposed = self.proposals.as_ref().map(|it| (it.tokens(), Vec::from_iter(it.chances().skip(ahead))));
        proposed.filter(|(_, chances)| worth(chances) > worth(&own)).unwrap_or_else(|| (self.guess.clone(), own))
    }

    fn is_likely_to_match_after(&self, drafts: &[u32]) -> bool {
        let chance = self.acceptance.chances().nth(drafts.len());
        !drafts.is_empty() && self.guess.starts_with(drafts) && chance > Some(LIKELY)
    }
}

/// How long a step took.
#[derive(Clone, Copy)]
pub struct Timing {
    /// Without the lookaheads.
    pub rows: Duration,
    pub lookaheads: Duration,
    /// How long the device waited for the step because no other was in flight.
    pub idle: Option<Duration>,
}

/// For one replica.
pub struct Speculator {
    /// For one row. 0 is off.
    max_drafts: usize,
    /// Whether the shards take a second step in flight, which drafting gives up.
    is_pipelined: bool,
    source: Option<DraftSource>,
    drafters: HashMap<RequestId, Drafter>,
    cost: CostModel,
    /// Of all that the shards have proposed.
    calibration: Calibration,
    /// What each sequence is to get in the next step. Both are empty while drafts do not pay.
    drafts: HashMap<RequestId, Vec<u32>>,
    lookaheads: HashMap<RequestId, Lookahead>,
}

impl Speculator {
    pub fn new(max_drafts: u32, is_pipelined: bool, source: Option<DraftSource>) -> Self {
        let (drafters, cost, calibration, drafts, lookaheads) = Default::default();
        Self { max_drafts: max_drafts as usize, is_pipelined, source, drafters, cost, calibration, drafts, lookaheads }
    }

    pub fn insert(&mut self, id: RequestId, drafter: Drafter) {
        self.drafters.insert(id, Drafter { proposals: None, ..drafter });
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Drafter> {
        self.drafts.remove(&id);
        self.lookaheads.remove(&id);
        self.drafters.remove(&id)
    }

    /// Whether the next step should wait for the last one's result, without which there is nothing to draft from.
    pub fn is_drafting(&self) -> bool {
        !self.drafts.is_empty() || !self.lookaheads.is_empty()
    }

    pub fn drafts(&self, id: RequestId) -> Vec<u32> {
        self.drafts.get(&id).cloned().unwrap_or_default()
    }

    /// The most tokens that the shards should propose for a sequence.
    pub fn lookahead_length(&self, id: RequestId) -> usize {
        if self.lookaheads.contains_key(&id) { self.max_drafts } else { 0 }
    }

    /// For a sequence whose `lookahead_length` is not 0.
    pub fn lookahead(&self, id: RequestId) -> Lookahead {
        self.lookaheads[&id]
    }

    /// Learns from a step that the scheduler has just completed, and chooses the drafts and lookaheads for the next.
    pub fn observe(
        &mut self,
        rows: &[Row],
        mut proposals: HashMap<RequestId, Proposal>,
        timing: Timing,
        scheduler: &Scheduler,
        may_draft: impl Fn(RequestId) -> bool,
    ) {
        if self.max_drafts == 0 {
            return;
        }
        let is_measured = rows.iter().all(|row| row.sample && !row.is_prefill());
        if is_measured {
            self.measure(rows, &proposals, timing);
        }
        let has_proposals = !proposals.is_empty();
        if !has_proposals {
            self.calibration.recover();
        }
        // A step in flight samples the first token of each guess, so drafts could only begin after that.
        let ahead = scheduler.steps_in_flight();
        let mut decoding = Vec::new();
        for row in rows {
            let Some(request) = scheduler.request(row.request) else { continue };
            // Also between the chunks of a prompt, which gives the proposer the time to read it.
            if let Some(drafter) = self.drafters.get_mut(&row.request) {
                drafter.observe(&request.tokens, self.max_drafts + ahead, &mut self.calibration);
                if self.source.is_some() {
                    let own = drafter.proposals.get_or_insert_with(|| Proposals::new(&self.calibration, row.start));
                    proposals.remove(&row.request).into_iter().for_each(|new| own.replace(new, request.tokens.len()));
                }
            }
            decoding.extend(row.sample.then_some(request));
        }

        let with_drafter = |request: &&'_ Request| self.drafters.get(&request.id).filter(|_| may_draft(request.id));
        let drafters: Vec<_> = decoding.iter().map(with_drafter).collect();
        let (cost, outlook) = (self.cost.at(decoding.len()), self.outlook(&drafters));
        let best = |drafter: &Option<&Drafter>| drafter.map(|it| it.best_guess(ahead, cost.draft)).unwrap_or_default();
        let (guesses, chances): (Vec<_>, Vec<_>) = drafters.iter().map(best).unzip();
        let threshold = match outlook.filter(|_| has_proposals) {
            // With proposals for every step, none would go without drafts by chance.
            Some(_) if is_measured && self.cost.needs_plain_step(decoding.len()) => 1.0,
            // A row whose proposal is poor now gains in other steps, so it need not hold the others back.
            Some(outlook) => self.cost.of_proposed(decoding.len()).draft * outlook.speedup,
            None => policy::choose(&chances, cost).map_or(1.0, |choice| choice.threshold),
        };
        let (mut all_drafts, mut lookaheads) = (HashMap::new(), HashMap::new());
        for (((request, drafter), mut drafts), chances) in decoding.iter().zip(&drafters).zip(guesses).zip(&chances) {
            drafts.truncate(policy::above(chances, threshold).len());
            if let Some((drafter, outlook)) = drafter.zip(outlook)
                && !drafter.is_likely_to_match_after(&drafts)
                && let Some(lookahead) = self.choose_lookahead(request, drafter, outlook, decoding.len())
            {
                lookaheads.insert(request.id, lookahead);
            }
            all_drafts.extend((!drafts.is_empty()).then_some((request.id, drafts)));
        }
        (self.drafts, self.lookaheads) = (all_drafts, lookaheads);
    }

    /// Takes a step of decodes.
    fn measure(&mut self, rows: &[Row], proposals: &HashMap<RequestId, Proposal>, timing: Timing) {
        let drafts = rows.iter().map(|row| row.num_drafts).sum();
        self.cost.observe(rows.len(), drafts, timing.rows, timing.idle.filter(|_| self.is_pipelined));
        let has_kept_up = |row: &Row| {
            let own = self.drafters.get(&row.request).and_then(|drafter| drafter.proposals.as_ref());
            self.source == Some(DraftSource::MtpHead)
                || own.is_some_and(|own| own.backlog(row.start) <= MAX_MEASURED_BACKLOG)
        };
        if !proposals.is_empty() && rows.iter().filter(|row| row.lookahead > 0).all(has_kept_up) {
            let proposed = proposals.values().map(Proposal::len).sum();
            self.cost.observe_proposals(rows.len(), drafts, timing.rows, proposed, timing.lookaheads);
        }
    }

    /// What to expect over many steps if the shards propose for these rows. Unset if that would not pay.
    fn outlook(&self, drafters: &[Option<&Drafter>]) -> Option<Choice> {
        self.source?;
        let expected = |drafter: &Option<&Drafter>| {
            let proposals = drafter.and_then(|drafter| drafter.proposals.as_ref());
            proposals.into_iter().flat_map(Proposals::expected_chances).take(self.max_drafts).collect()
        };
        let cost = self.cost.of_proposed(drafters.len());
        let cost = Cost { draft: cost.draft + self.cost.proposal(drafters.len()), ..cost };
        policy::choose(&Vec::from_iter(drafters.iter().map(expected)), cost)
    }

    fn choose_lookahead(
        &self,
        request: &Request,
        drafter: &Drafter,
        outlook: Choice,
        rows: usize,
    ) -> Option<Lookahead> {
        let proposals = drafter.proposals.as_ref()?;
        let is_worth_catching_up = self.source == Some(DraftSource::MtpHead)
            || proposals.repays_backlog(request, outlook, self.cost.proposal(rows), rows);
        proposals.lookahead(outlook).filter(|_| is_worth_catching_up)
    }
}
