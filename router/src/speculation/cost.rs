//! Measures what drafts add to a decode step.
//!
//! A step with few rows mostly waits for the weights, so a further token is nearly free. With many it is bound by
//! arithmetic, and a draft costs as much as a row. Costs are kept as shares of a step without drafts, since those hold
//! while the contexts grow and the machine's speed drifts.

use std::time::Duration;

/// Costs are kept for 1 row, 2 to 3, 4 to 7, and so on.
const CLASSES: usize = 10;
/// Until it is measured: reading the weights takes as long as the arithmetic for this many rows, as on a small CPU.
const PRIOR_FREE_ROWS: f64 = 6.0;
/// Below 1, so that sure guesses are tried with any number of rows. A GPU may well have room for them.
const MAX_PRIOR: f64 = 0.8;
/// The prior counts as a step with this many drafts for each row.
const PRIOR_WEIGHT: f64 = 2.0;
/// What each step leaves of earlier measurements. So drafts that a bad one has stopped are tried again.
const DECAY: f64 = 0.99;
/// Noise must not make drafts look free.
const MIN_DRAFT: f64 = 0.03;
/// Until it is measured: a draft model is a tenth of the model.
const PRIOR_PROPOSAL: f64 = 0.1;
/// A draft model that is too slow stays so, and each try of it costs much.
const PROPOSAL_DECAY: f64 = 0.998;
/// Contexts grow and the machine's speed drifts, so a step without drafts is a measure for only this many others.
const MAX_PLAIN_AGE: usize = 64;

#[derive(Clone, Copy)]
pub struct Cost {
    /// A draft token, as a share of a step's time for each of its rows.
    pub draft: f64,
    /// The device's wait between steps when only one is in flight, as a share of a step's time.
    pub idle: f64,
}

#[derive(Default)]
pub struct CostModel {
    /// The rows of the latest steps without drafts, and their mean seconds.
    plain: Option<(usize, f64)>,
    /// How many steps have come since.
    plain_age: usize,
    /// The seconds of the fastest step so far.
    fastest: Option<f64>,
    classes: [Measured; CLASSES],
}

#[derive(Default)]
struct Measured {
    /// Sums over steps: of their drafts for each row, and of the shares by which they took longer.
    drafts: f64,
    extra: f64,
    /// Likewise of the tokens that the shards proposed for each row, and of the shares of a step that this took.
    proposed: f64,
    proposing: f64,
    idle: f64,
}

impl CostModel {
    /// Takes a step that held only decodes and their drafts.
    pub fn observe(&mut self, rows: usize, drafts: usize, took: Duration, idle: Option<Duration>) {
        if took.is_zero() {
            return;
        }
        let (took, drafts) = (took.as_secs_f64(), drafts as f64 / rows as f64);
        let (plain, without_drafts) = (self.plain_seconds(rows), took / (1.0 + drafts * self.at(rows).draft));
        self.plain_age = if drafts == 0.0 { 0 } else { self.plain_age + 1 };
        self.fastest = Some(self.fastest.map_or(took, |fastest| fastest.min(took)));
        let measured = &mut self.classes[class(rows)];
        measured.proposed *= PROPOSAL_DECAY;
        measured.proposing *= PROPOSAL_DECAY;
        (measured.drafts, measured.extra) = (DECAY * measured.drafts, DECAY * measured.extra);
        if drafts == 0.0 {
            self.plain = Some((rows, plain.map_or(took, |plain| plain.midpoint(took))));
        } else if let Some(plain) = plain {
            measured.drafts += drafts;
            // Another process can hold up a step for any time.
            measured.extra += (took / plain - 1.0).clamp(-drafts, 2.0 * drafts);
        }
        match idle.map(|idle| (idle.as_secs_f64() / without_drafts).min(2.0)) {
            Some(idle) => measured.idle += (idle - measured.idle) * if idle < measured.idle { 0.3 } else { 0.1 },
            None => measured.idle *= DECAY,
        }
    }

    /// Takes the time in which the shards proposed some tokens after such a step.
    pub fn observe_proposals(&mut self, rows: usize, drafts: usize, took: Duration, proposed: usize, spent: Duration) {
        if took.is_zero() {
            return;
        }
        let without_drafts = took.as_secs_f64() / (1.0 + drafts as f64 / rows as f64 * self.at(rows).draft);
        let (measured, proposed) = (&mut self.classes[class(rows)], proposed as f64 / rows as f64);
        measured.proposed += proposed;
        measured.proposing += (spent.as_secs_f64() / without_drafts).min(2.0 * proposed);
    }

    pub fn at(&self, rows: usize) -> Cost {
        self.with_prior(rows, prior(rows))
    }

    /// For the shards to propose a token, in the unit of `Cost::draft`.
    pub fn proposal(&self, rows: usize) -> f64 {
        let Measured { proposed, proposing, .. } = self.classes[class(rows)];
        (proposing + PRIOR_WEIGHT * PRIOR_PROPOSAL) / (proposed + PRIOR_WEIGHT)
    }

    /// As `at`, for drafts that the shards propose.
    ///
    /// They are never sure enough to be tried at the usual prior for many rows. So where those have added little to the
    /// fastest step, as on a GPU, this expects the same of drafts.
    pub fn of_proposed(&self, rows: usize) -> Cost {
        let plain = self.plain.filter(|&(near, _)| near > 1 && class(near) == class(rows));
        let of_rows = |((rows, seconds), fastest): ((usize, f64), f64)| {
            (1.0 - fastest / seconds) * rows as f64 / (rows - 1) as f64
        };
        self.with_prior(rows, plain.zip(self.fastest).map_or(1.0, of_rows).min(prior(rows)))
    }

    /// Whether drafts cannot be measured until a step has gone without them.
    pub fn needs_plain_step(&self, rows: usize) -> bool {
        self.plain_age >= MAX_PLAIN_AGE || self.plain_seconds(rows).is_none()
    }

    /// A row more or less costs about what a draft does.
    fn plain_seconds(&self, rows: usize) -> Option<f64> {
        let (near, seconds) = self.plain.filter(|&(near, _)| class(near) == class(rows))?;
        Some(seconds * (1.0 + self.at(rows).draft.min(1.0) * (rows as f64 / near as f64 - 1.0)))
    }

    fn with_prior(&self, rows: usize, prior: f64) -> Cost {
        let Measured { drafts, extra, idle, .. } = self.classes[class(rows)];
        Cost { draft: MIN_DRAFT.max((extra + PRIOR_WEIGHT * prior) / (drafts + PRIOR_WEIGHT)), idle }
    }
}

fn prior(rows: usize) -> f64 {
    MAX_PRIOR.min(rows as f64 / (rows as f64 + PRIOR_FREE_ROWS))
}

fn class(rows: usize) -> usize {
    (rows.max(1).ilog2() as usize).min(CLASSES - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step takes 10 ms, and 1 ms for each token.
    fn run(model: &mut CostModel, rows: usize, drafts: usize, steps: usize) {
        let took = Duration::from_millis((10 + rows + drafts) as u64);
        (0..steps).for_each(|_| model.observe(rows, drafts, took, (drafts > 0).then_some(Duration::from_millis(2))));
    }

    #[test]
    fn it_finds_the_costs_at_each_load() {
        let mut model = CostModel::default();
        for rows in [1, 10, 190] {
            run(&mut model, rows, 0, 1);
            run(&mut model, rows, 4 * rows, 100);
        }
        for (rows, draft, idle) in [(1, 1.0 / 11.0, 2.0 / 11.0), (10, 0.5, 0.1), (190, 0.95, 0.01)] {
            let cost = model.at(rows);
            assert!((cost.draft - draft).abs() < 0.01 && (cost.idle - idle).abs() < 0.01, "{rows} rows");
        }
    }

    #[test]
    fn a_stall_is_forgotten() {
        let mut model = CostModel::default();
        run(&mut model, 1, 0, 1);
        model.observe(1, 8, Duration::from_secs(5), Some(Duration::from_secs(5)));
        assert!(model.at(1).draft > 1.0);
        run(&mut model, 1, 0, 300);
        assert!(model.at(1).draft < 0.5 && model.at(1).idle < 0.02);
    }
}
