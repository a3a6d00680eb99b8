//! Tells a step that hangs from one that is slow.

use std::{collections::VecDeque, time::Duration};

/// How often `tick` is to be called. Counting ticks leaves out time in which the router itself was frozen.
pub const TICK: Duration = Duration::from_millis(250);

const LEAST_TIMEOUT: Duration = Duration::from_secs(60);
/// How many times slower than all before it a step may be.
const MARGIN: u32 = 10;

pub struct Watchdog {
    /// `--step-timeout`.
    fixed: Option<Duration>,
    /// The tokens of each step in flight.
    in_flight: VecDeque<u32>,
    /// How long the oldest of them has been the oldest.
    waited: Duration,
    /// On the device. No token costs more than the fastest whole step.
    fastest: Option<Duration>,
    slowest: Duration,
}

impl Watchdog {
    pub fn new(fixed: Option<Duration>) -> Self {
        Self { fixed, in_flight: VecDeque::new(), waited: Duration::ZERO, fastest: None, slowest: Duration::ZERO }
    }

    pub fn sent(&mut self, tokens: usize) {
        self.in_flight.push_back(tokens as u32);
    }

    pub fn answered(&mut self, took: Duration) {
        self.in_flight.pop_front();
        self.waited = Duration::ZERO;
        self.fastest = Some(self.fastest.map_or(took, |fastest| fastest.min(took)));
        self.slowest = self.slowest.max(took);
    }

    /// Returns the timeout, once it has passed.
    pub fn tick(&mut self) -> Option<Duration> {
        let &tokens = self.in_flight.front()?;
        self.waited += TICK;
        let by_size = self.fastest.unwrap_or_default().saturating_mul(tokens);
        let timeout = self.fixed.unwrap_or(LEAST_TIMEOUT.max(by_size).max(self.slowest.saturating_mul(MARGIN)));
        // The first tick may come at once.
        (self.waited > timeout).then_some(timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timeout(fixed: Option<u64>, earlier_seconds: &[f64], tokens: usize) -> u64 {
        let mut watchdog = Watchdog::new(fixed.map(Duration::from_secs));
        for &seconds in earlier_seconds {
            watchdog.sent(1);
            watchdog.answered(Duration::from_secs_f64(seconds));
        }
        assert!((0..1000).all(|_| watchdog.tick().is_none()), "an idle group timed out");
        watchdog.sent(tokens);
        let (ticks, timeout) = (0..).find_map(|tick| Some((tick, watchdog.tick()?))).unwrap();
        assert_eq!(TICK * ticks, timeout);
        timeout.as_secs()
    }

    #[test]
    fn the_default_grows_with_the_model_and_the_step() {
        assert_eq!(timeout(None, &[0.1, 0.01], 512), 60);
        assert_eq!(timeout(None, &[5.0, 4.0], 1), 60);
        assert_eq!(timeout(None, &[5.0, 4.0], 512), 2048);
        assert_eq!(timeout(None, &[0.01, 30.0], 1), 300);
        assert_eq!(timeout(Some(2), &[5.0, 4.0], 512), 2);
    }
}
