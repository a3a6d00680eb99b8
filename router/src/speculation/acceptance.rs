//! The acceptance rate of one sequence's guesses.
//!
//! Guesses are right in runs, as when a passage is being copied. So the rate is kept by the length of the run so far.

/// The shortest run of each class, and its rate until that has been measured.
const CLASSES: [(usize, f64); 7] = [(0, 0.3), (1, 0.45), (2, 0.6), (3, 0.7), (4, 0.8), (8, 0.88), (16, 0.93)];
/// How many guesses that first rate counts for.
const PRIOR_GUESSES: f64 = 3.0;
/// A rate follows about this many of the latest guesses.
const MAX_GUESSES: f64 = 48.0;

pub struct Acceptance {
    /// How many guesses in a row have been right.
    run: usize,
    /// For each class, the rate and the number of guesses behind it.
    rates: [(f64, f64); CLASSES.len()],
}

impl Default for Acceptance {
    fn default() -> Self {
        Self { run: 0, rates: CLASSES.map(|(_, rate)| (rate, PRIOR_GUESSES)) }
    }
}

impl Acceptance {
    /// `was_right` is unset if there was no guess at this token.
    pub fn record(&mut self, was_right: Option<bool>) {
        if let Some(was_right) = was_right {
            let (rate, guesses) = &mut self.rates[class(self.run)];
            *guesses = MAX_GUESSES.min(*guesses + 1.0);
            *rate += (f64::from(was_right) - *rate) / *guesses;
        }
        self.run = if was_right == Some(true) { self.run + 1 } else { 0 };
    }

    /// For each of the next guesses, the chance that it and all before it are right.
    pub fn chances(&self) -> impl Iterator<Item = f64> {
        (self.run..).scan(1.0, |chance, run| {
            *chance *= self.rates[class(run)].0;
            Some(*chance)
        })
    }
}

fn class(run: usize) -> usize {
    CLASSES.partition_point(|(shortest, _)| *shortest <= run) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_learns_where_runs_end() {
        let mut acceptance = Acceptance::default();
        [true, true, false].repeat(50).into_iter().for_each(|was_right| acceptance.record(Some(was_right)));
        let chances: Vec<_> = acceptance.chances().take(3).collect();
        assert!(chances[1] > 0.9 && chances[2] < 0.1, "{chances:?}");
    }
}
