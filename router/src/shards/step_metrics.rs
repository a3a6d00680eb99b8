//! Keeps the metrics of steps and load.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    metrics::{METRICS, Steps},
    scheduler::{Load, Stats, Step},
};

/// For one replica.
#[derive(Default)]
pub struct StepMetrics {
    in_flight: VecDeque<(&'static Steps, Instant)>,
    counted: Stats,
}

impl StepMetrics {
    pub fn sent(&mut self, step: &Step) {
        let is_prefill = !step.admissions.is_empty() || step.rows.iter().any(|row| row.is_prefill());
        let steps = if is_prefill { &METRICS.prefill } else { &METRICS.decode };
        steps.count.inc();
        METRICS.step_size.observe(step.rows.len() as f64);
        self.in_flight.push_back((steps, Instant::now()));
    }

    pub fn answered(&mut self, on_device: Duration, decoding: Duration) {
        if let Some((steps, sent)) = self.in_flight.pop_front() {
            steps.successes.inc();
            steps.duration.observe(sent.elapsed().as_secs_f64());
            steps.forward_duration.observe(on_device.as_secs_f64());
            steps.decode_duration.observe(decoding.as_secs_f64());
        }
    }

    pub fn proposed(&self, tokens: usize) {
        METRICS.proposed_tokens.inc_by(tokens as u64);
    }

    pub fn count(&mut self, stats: Stats) {
        METRICS.cached_tokens.inc_by(stats.cached_tokens - self.counted.cached_tokens);
        METRICS.preemptions.inc_by(stats.preemptions - self.counted.preemptions);
        METRICS.draft_tokens.inc_by(stats.draft_tokens - self.counted.draft_tokens);
        METRICS.accepted_tokens.inc_by(stats.accepted_draft_tokens - self.counted.accepted_draft_tokens);
        self.counted = stats;
    }

    /// The replica is lost.
    pub fn close(self) {
        self.in_flight.iter().for_each(|(steps, _)| steps.failures.inc());
    }
}

/// `parked` requests wait for a replica.
pub fn record_load(loads: impl ExactSizeIterator<Item = Load>, parked: usize) {
    let replicas = loads.len();
    let total = loads.fold(Load { waiting: parked, ..Load::default() }, |total, load| Load {
        waiting: total.waiting + load.waiting,
        running: total.running + load.running,
        running_max_tokens: total.running_max_tokens + load.running_max_tokens,
        cache_usage: total.cache_usage + load.cache_usage / replicas as f64,
    });
    METRICS.groups.set(replicas as i64);
    METRICS.waiting.set(total.waiting as i64);
    METRICS.running.set(total.running as i64);
    METRICS.running_max_tokens.set(total.running_max_tokens as i64);
    METRICS.cache_usage.set(total.cache_usage);
}
