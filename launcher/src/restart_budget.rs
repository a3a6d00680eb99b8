//! How often, and how soon, a group may be started again.

use std::time::Duration;

use text_gen_control::Verdict;

/// Serving for this long earns back one restart.
const REFILL: Duration = Duration::from_secs(15);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

pub struct RestartBudget {
    max_restarts: u32,
    spent: u32,
}

impl RestartBudget {
    pub fn new(max_restarts: u32) -> Self {
        Self { max_restarts, spent: 0 }
    }

    /// Accounts for an incarnation that has ended. Returns the pause before the next, if there may be one.
    pub fn charge(&mut self, served: Duration, verdict: Verdict) -> Option<Duration> {
        self.spent = self.spent.saturating_sub(served.div_duration_f64(REFILL) as u32);
        match verdict {
            Verdict::Suspected => Some(Duration::ZERO),
            Verdict::Blamed => {
                self.spent = self.spent.saturating_sub(1);
                Some(Duration::ZERO)
            }
            Verdict::Unexplained if self.spent == self.max_restarts => None,
            Verdict::Unexplained => {
                let doublings = self.spent.checked_sub(1);
                self.spent += 1;
                let pause = doublings.map(|doublings| FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(doublings)));
                Some(pause.unwrap_or_default().min(LONGEST_BACKOFF))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crash(budget: &mut RestartBudget, served: u64) -> Option<f64> {
        budget.charge(Duration::from_secs(served), Verdict::Unexplained).map(|pause| pause.as_secs_f64())
    }

    #[test]
    fn quick_crashes_back_off_until_the_budget_is_spent() {
        let mut budget = RestartBudget::new(9);
        let pauses: Vec<_> = std::iter::from_fn(|| crash(&mut budget, 1)).collect();
        assert_eq!(pauses, [0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0]);
        assert_eq!(crash(&mut RestartBudget::new(0), 1000), None);
    }

    #[test]
    fn serving_refills_it_but_never_above_its_size() {
        let mut budget = RestartBudget::new(1);
        assert!((0..10).all(|_| crash(&mut budget, 15) == Some(0.0)));
        assert_eq!([crash(&mut budget, 1000), crash(&mut budget, 14)], [Some(0.0), None]);
    }

    #[test]
    fn the_crashes_of_a_blamed_request_cost_nothing() {
        let mut budget = RestartBudget::new(1);
        let verdicts = [Verdict::Unexplained, Verdict::Suspected, Verdict::Suspected, Verdict::Blamed];
        assert!(verdicts.repeat(3).into_iter().all(|verdict| budget.charge(Duration::ZERO, verdict).is_some()));
    }
}
