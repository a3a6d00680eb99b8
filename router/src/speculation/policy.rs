//! Chooses how many draft tokens each row of a step gets.
//!
//! Every draft token costs the same, so the best choice is all those whose chance of acceptance passes some threshold.

use super::cost::Cost;

/// A smaller gain is within the error of the measurements.
const MIN_SPEEDUP: f64 = 1.03;
/// How much later a batch may end because of its rejected drafts, as a share of its time.
const MAX_DELAY: f64 = 0.01;

/// Drafts that pay.
#[derive(Clone, Copy)]
pub struct Choice {
    /// The chance of acceptance that a draft must pass.
    pub threshold: f64,
    /// Over steps with no drafts.
    pub speedup: f64,
}

impl Choice {
    /// The share of a step's time that it is sure to save.
    pub fn saving(self) -> f64 {
        1.0 - MIN_SPEEDUP / self.speedup
    }
}

/// `chances` has, for each row, the chance that each of its guesses is accepted. They fall.
pub fn choose(chances: &[Vec<f64>], cost: Cost) -> Option<Choice> {
    // A draft has to yield tokens at a higher rate than the step does without it.
    let mut threshold = cost.draft;
    for _ in 0..3 {
        threshold = cost.draft * Forecast::of(chances, threshold, cost).speedup.max(1.0);
    }
    while threshold < 1.0 {
        match Forecast::of(chances, threshold, cost) {
            Forecast { speedup: ..MIN_SPEEDUP, .. } => break,
            Forecast { delay: ..=MAX_DELAY, speedup } => return Some(Choice { threshold, speedup }),
            _ => threshold += (1.0 - threshold) / 3.0 + 0.01,
        }
    }
    None
}

pub fn above(chances: &[f64], threshold: f64) -> &[f64] {
    &chances[..chances.partition_point(|&chance| chance > threshold)]
}

/// What to expect of steps with some drafts, against steps with none.
struct Forecast {
    /// In tokens a second, over all rows.
    speedup: f64,
    /// How much later the last sequence ends if all are as long. A step's fixed cost is saved only if even the slowest
    /// row gains, while every row waits for the rejected drafts of the others.
    delay: f64,
}

impl Forecast {
    fn of(chances: &[Vec<f64>], threshold: f64, cost: Cost) -> Self {
        let rows = chances.len().max(1) as f64;
        let (mut drafts, mut accepted, mut drafting_rows) = (0.0, 0.0, 0.0);
        let (mut least_yield, mut rejected_per_token) = (f64::INFINITY, 0.0);
        for row in chances.iter().map(|row| above(row, threshold)) {
            let (count, expected) = (row.len() as f64, row.iter().sum::<f64>());
            (drafts, accepted) = (drafts + count, accepted + expected);
            drafting_rows += f64::from(!row.is_empty());
            least_yield = least_yield.min(1.0 + expected);
            rejected_per_token += (count - expected) / (1.0 + expected);
        }
        let mean_yield = 1.0 + accepted / f64::max(drafting_rows, 1.0);
        let saved = (1.0 - cost.draft).max(0.0) * (1.0 - 1.0 / least_yield);
        Self {
            speedup: (1.0 + accepted / rows) / (1.0 + cost.draft * drafts / rows + cost.idle),
            delay: cost.draft * rejected_per_token / rows + cost.idle / mean_yield - saved,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row has 8 guesses, which are right at its rate.
    fn lengths(rates: &[f64], draft: f64, idle: f64) -> Vec<usize> {
        let chances: Vec<Vec<f64>> = rates.iter().map(|rate| (1..=8).map(|count| rate.powi(count)).collect()).collect();
        let threshold = choose(&chances, Cost { draft, idle }).map_or(1.0, |choice| choice.threshold);
        chances.iter().map(|row| above(row, threshold).len()).collect()
    }

    #[test]
    fn a_lone_stream_drafts_as_far_as_it_is_likely_to_be_right() {
        assert_eq!([0.1, 0.5, 0.8, 0.98].map(|rate| lengths(&[rate], 0.14, 0.03)[0]), [0, 2, 5, 8]);
    }

    #[test]
    fn drafts_have_to_pay_for_the_second_step_in_flight() {
        assert_eq!([0.0, 0.8].map(|idle| lengths(&[0.4], 0.05, idle)[0] > 0), [true, false]);
    }

    #[test]
    fn under_load_only_sure_drafts_are_left_and_then_none() {
        assert_eq!(lengths(&[0.7; 16], 0.75, 0.0), [0; 16]);
        assert!(lengths(&[0.98; 16], 0.75, 0.0).iter().all(|&length| length > 0));
        assert_eq!(lengths(&[0.98; 128], 1.0, 0.0), [0; 128]);
    }

    #[test]
    fn a_stream_without_guesses_is_not_held_up_by_doubtful_drafts_of_others() {
        assert_eq!(lengths(&[0.0, 0.7, 0.7, 0.7], 0.4, 0.01), [0; 4]);
        assert!(lengths(&[0.7; 4], 0.4, 0.01).iter().all(|&length| length > 0));
        assert!(lengths(&[0.0, 0.99], 0.25, 0.02)[1] > 4);
    }
}
