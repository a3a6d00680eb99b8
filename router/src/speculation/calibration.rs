//! How often the tokens that the shards propose are right, by the probability that their source gave them.
//!
//! That probability ranks guesses well, but is no acceptance rate: a sampled request shares its noise with its drafts,
//! so even unlikely ones are often right, and a draft model that does not suit the model is sure of wrong ones.

/// Until they are measured: the rates at probability 0 and 1, and over all.
const PRIOR_ENDS: [f64; 2] = [0.2, 0.95];
const PRIOR_MEAN: f64 = 0.6;
/// How many guesses a rate counts for at the start of a sequence.
const PRIOR_GUESSES: f64 = 8.0;
/// A rate follows about this many of the latest guesses.
const MAX_GUESSES: f64 = 64.0;
/// How far a low mean goes back to the prior with each token that had no guess, so that the source is tried again.
const RECOVERY: f64 = 0.001;

#[derive(Clone, Copy)]
pub struct Calibration {
    ends: [Rate; 2],
    mean: Rate,
}

#[derive(Clone, Copy)]
struct Rate {
    value: f64,
    guesses: f64,
}

impl Rate {
    fn new(value: f64) -> Self {
        Self { value, guesses: PRIOR_GUESSES }
    }

    fn correct(&mut self, error: f64, weight: f64) {
        self.guesses = MAX_GUESSES.min(self.guesses + weight);
        self.value = (self.value + error * weight / self.guesses).clamp(0.0, 1.0);
    }
}

impl Default for Calibration {
    fn default() -> Self {
        Self { ends: PRIOR_ENDS.map(Rate::new), mean: Rate::new(PRIOR_MEAN) }
    }
}

impl Calibration {
    /// The same rates, as a prior that a sequence soon outweighs.
    pub fn as_prior(&self) -> Self {
        Self { ends: self.ends().map(Rate::new), mean: Rate::new(self.mean()) }
    }

    pub fn record(&mut self, probability: f64, was_right: bool) {
        let error = f64::from(was_right) - self.chance(probability);
        self.ends[0].correct(error, 1.0 - probability);
        self.ends[1].correct(error, probability);
        self.mean.correct(f64::from(was_right) - self.mean(), 1.0);
    }

    pub fn recover(&mut self) {
        self.mean.value += RECOVERY * (PRIOR_MEAN - self.mean()).max(0.0);
    }

    pub fn chance(&self, probability: f64) -> f64 {
        let [at_zero, at_one] = self.ends();
        at_zero + (at_one - at_zero) * probability
    }

    pub fn ends(&self) -> [f64; 2] {
        self.ends.map(|end| end.value)
    }

    pub fn mean(&self) -> f64 {
        self.mean.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_what_a_probability_is_worth() {
        let mut calibration = Calibration::default();
        for round in 0..400 {
            calibration.record(0.1, round % 2 == 0);
            calibration.record(0.9, round % 4 != 0);
        }
        let found = [calibration.chance(0.1), calibration.chance(0.9), calibration.mean()];
        assert!(found.iter().zip([0.5, 0.75, 0.625]).all(|(found, rate)| (found - rate).abs() < 0.03), "{found:?}");
    }
}
