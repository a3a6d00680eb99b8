//! Keeps the metrics of one group's steps and load.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    metrics::{METRICS, Steps},
    scheduler::{Load, Stats, Step},
};

#[derive(Default)]
pub struct Meter {
    in_flight: VecDeque<(&'static Steps, Instant)>,
    reported: Stats,
}

impl Meter {
    pub fn sent(&mut self, step: &Step) {
        let is_prefill = !step.admissions.is_empty() || step.rows.iter().any(|row| row.count > 1);
        let steps = if is_prefill { &METRICS.prefill } else { &METRICS.decode };
        steps.count.inc();
        METRICS.step_size.observe(step.rows.len() as f64);
        self.in_flight.push_back((steps, Instant::now()));
    }

    pub fn answered(&mut self, device_nanoseconds: u64, decoding: Duration) {
        if let Some((steps, sent)) = self.in_flight.pop_front() {
            steps.successes.inc();
            steps.decode_duration.observe(decoding.as_secs_f64());
            steps.duration.observe(sent.elapsed().as_secs_f64());
            steps.forward_duration.observe(device_nanoseconds as f64 / 1e9);
        }
    }

    pub fn report(&mut self, load: Load, stats: Stats) {
        METRICS.waiting.set(load.waiting as i64);
        METRICS.running.set(load.running as i64);
        METRICS.running_max_tokens.set(load.running_max_tokens as i64);
        METRICS.cache_usage.set(load.cache_usage);
        METRICS.cached_tokens.inc_by(stats.cached_tokens - self.reported.cached_tokens);
        METRICS.preemptions.inc_by(stats.preemptions - self.reported.preemptions);
        self.reported = stats;
    }

    /// The group has stopped.
    pub fn close(&mut self, stats: Stats) {
        self.in_flight.drain(..).for_each(|(steps, _)| steps.failures.inc());
        self.report(Load::default(), stats);
    }
}
