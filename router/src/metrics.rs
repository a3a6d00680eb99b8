//! Prometheus metrics, under TGI's names where it has them. A request of several sequences counts once for each.

use std::sync::{LazyLock, OnceLock};

use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntGauge, Opts, TextEncoder, core::Collector, exponential_buckets,
};

use crate::limits::Limits;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// Every sequence ends with a reason or an error, so `incomplete` stays 0. Dashboards made for TGI look for it.
const FAILURES: [&str; 6] = ["validation", "overloaded", "template", "generation", "incomplete", "dropped"];

pub struct Metrics {
    pub requests: IntCounter,
    pub successes: IntCounter,
    failures: [IntCounter; FAILURES.len()],
    pub duration: Histogram,
    pub validation_duration: Histogram,
    pub queue_duration: Histogram,
    pub inference_duration: Histogram,
    pub time_per_token: Histogram,
    pub time_to_first_token: Histogram,
    pub token_gap: Histogram,
    lengths: OnceLock<Lengths>,
    pub prefill: Steps,
    pub decode: Steps,
    pub step_size: Histogram,
    pub open: IntGauge,
    pub waiting: IntGauge,
    pub running: IntGauge,
    pub running_max_tokens: IntGauge,
    pub cache_tokens: IntGauge,
    pub cache_usage: Gauge,
    pub cached_tokens: IntCounter,
    pub preemptions: IntCounter,
    pub proposed_tokens: IntCounter,
    pub draft_tokens: IntCounter,
    pub accepted_tokens: IntCounter,
    pub groups: IntGauge,
    pub restarts: IntCounter,
    pub replays: IntCounter,
    pub blamed: IntCounter,
    pub adapters: IntGauge,
    pub adapter_load_duration: Histogram,
    pub adapter_load_failures: IntCounter,
    pub images: IntCounter,
    pub image_encode_duration: Histogram,
    pub image_cache_bytes: IntGauge,
}

/// Their buckets depend on the model's limits.
pub struct Lengths {
    pub input: Histogram,
    pub max_new: Histogram,
    pub generated: Histogram,
}

/// For one kind of step.
pub struct Steps {
    pub count: IntCounter,
    pub successes: IntCounter,
    pub failures: IntCounter,
    pub duration: Histogram,
    pub forward_duration: Histogram,
    pub decode_duration: Histogram,
}

impl Metrics {
    fn new() -> Self {
        let failure = |kind| counter(opts("request_failure", "Requests that failed").const_label("err", kind));
        let time = |name, help| seconds(opts(name, help));
        let sizes = (0..=10).map(|power| f64::from(1 << power)).collect();
        Self {
            requests: counter(opts("request_count", "Requests received")),
            successes: counter(opts("request_success", "Requests that finished")),
            failures: FAILURES.map(failure),
            duration: time("request_duration", "Seconds from arrival to the last token"),
            validation_duration: time("request_validation_duration", "Seconds spent checking and tokenizing"),
            queue_duration: time("request_queue_duration", "Seconds spent in the queue"),
            inference_duration: time("request_inference_duration", "Seconds from the first step to the last token"),
            time_per_token: time("request_mean_time_per_token_duration", "Seconds of inference a generated token"),
            time_to_first_token: time(
                "request_time_to_first_token_duration",
                "Seconds from arrival to the first token",
            ),
            token_gap: time("request_inter_token_duration", "Seconds between two tokens of a request"),
            lengths: OnceLock::new(),
            prefill: Steps::new("prefill"),
            decode: Steps::new("decode"),
            step_size: histogram(opts("batch_next_size", "Requests in a step"), sizes),
            open: gauge("open_requests", "Requests that are being read, wait or run"),
            waiting: gauge("queue_size", "Requests that wait"),
            running: gauge("batch_current_size", "Requests that run"),
            running_max_tokens: gauge("batch_current_max_tokens", "Tokens that the running requests may grow to"),
            cache_tokens: gauge("batch_max_total_tokens", "Tokens that the KV cache holds"),
            cache_usage: register(Gauge::with_opts(opts("kv_cache_usage", "Share of the KV cache that requests hold"))),
            cached_tokens: counter(opts("prefix_cache_hit_tokens", "Tokens taken from the prefix cache")),
            preemptions: counter(opts("request_preemptions", "Times that a request gave up its KV blocks")),
            proposed_tokens: counter(opts("spec_decode_num_proposed_tokens", "Tokens from a draft model or MTP head")),
            draft_tokens: counter(opts("spec_decode_num_draft_tokens", "Draft tokens that the shards verified")),
            accepted_tokens: counter(opts("spec_decode_num_accepted_tokens", "Draft tokens that they accepted")),
            groups: gauge("shard_groups", "Shard groups that serve"),
            restarts: counter(opts("shard_restarts", "Times that a shard group was replaced")),
            replays: counter(opts("request_replays", "Times that a request lost its shards and went on")),
            blamed: counter(opts("request_blamed", "Requests that failed for crashing the shards")),
            adapters: gauge("lora_adapters", "Adapters that requests can name"),
            adapter_load_duration: time("lora_load_duration", "Seconds that a replica took to load an adapter"),
            adapter_load_failures: counter(opts("lora_load_failure", "Times that a replica could not load an adapter")),
            images: counter(opts("image_count", "Images in the requests that were queued")),
            image_encode_duration: time("image_encode_duration", "Seconds until a new image had its embeddings"),
            image_cache_bytes: gauge("image_cache_bytes", "Memory that images take, both those in use and recent ones"),
        }
    }

    /// The first limits decide the buckets.
    pub fn lengths(&self, limits: &Limits) -> &Lengths {
        let tokens = |name, help, limit: u32| {
            histogram(opts(name, help), (1..=100).map(|step| f64::from(limit) * f64::from(step) / 100.0).collect())
        };
        self.lengths.get_or_init(|| Lengths {
            input: tokens("request_input_length", "Tokens in a prompt", limits.max_input_tokens),
            max_new: tokens("request_max_new_tokens", "Tokens that a request may generate", limits.max_total_tokens),
            generated: tokens("request_generated_tokens", "Tokens that a request generated", limits.max_total_tokens),
        })
    }

    /// `kind` is one of `FAILURES`.
    pub fn count_failure(&self, kind: &str) {
        self.failures[FAILURES.iter().position(|known| *known == kind).expect("a known kind of failure")].inc();
    }
}

impl Steps {
    fn new(method: &str) -> Self {
        let opts = |name, help| opts(name, help).const_label("method", method);
        Self {
            count: counter(opts("batch_inference_count", "Steps sent to the shards")),
            successes: counter(opts("batch_inference_success", "Steps that the shards answered")),
            failures: counter(opts("batch_inference_failure", "Steps lost with their shards")),
            duration: seconds(opts("batch_inference_duration", "Seconds from sending a step to its result")),
            forward_duration: seconds(opts("batch_forward_duration", "Seconds that a step took on the device")),
            decode_duration: seconds(opts("batch_decode_duration", "Seconds that the router took to read a result")),
        }
    }
}

/// Prometheus' text format. Series that nothing has touched yet are there too.
pub fn render() -> String {
    LazyLock::force(&METRICS);
    TextEncoder::new().encode_to_string(&prometheus::gather()).expect("every family has a name and a series")
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("tgi")
}

fn counter(opts: Opts) -> IntCounter {
    register(IntCounter::with_opts(opts))
}

fn gauge(name: &str, help: &str) -> IntGauge {
    register(IntGauge::with_opts(opts(name, help)))
}

fn seconds(opts: Opts) -> Histogram {
    histogram(opts, exponential_buckets(0.00015, 1.5, 35).expect("the buckets grow"))
}

fn histogram(opts: Opts, buckets: Vec<f64>) -> Histogram {
    register(Histogram::with_opts(HistogramOpts::from(opts).buckets(buckets)))
}

fn register<T: Collector + Clone + 'static>(metric: prometheus::Result<T>) -> T {
    let metric = metric.expect("the name and the buckets are valid");
    prometheus::register(Box::new(metric.clone())).expect("each series is made once");
    metric
}
