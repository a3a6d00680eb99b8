//! The flags as Python children get them: one JSON object, from which `text_gen.options` takes its fields by name.
//!
//! Whole groups of flags go in, so a new flag in one of them arrives with no change here.

use serde::Serialize;
use text_gen_control::Limits;

use super::{Config, Shards, adapters::AdapterFlags, model::ModelFlags, shards::GpuFlags};

#[derive(Serialize)]
struct Options<'a, T> {
    #[serde(flatten)]
    model: &'a ModelFlags,
    #[serde(flatten)]
    adapters: &'a AdapterFlags,
    #[serde(flatten)]
    shards: &'a Shards,
    #[serde(flatten)]
    limits: &'a Limits,
    gpu: &'a GpuFlags,
    cache_tokens: Option<u32>,
    slots: u32,
    otlp_endpoint: Option<&'a str>,
    otlp_service_name: &'a str,
    log_environment: bool,
    #[serde(flatten)]
    own: T,
}

impl Config {
    /// The flags, and the fields of `own`, which are for one child alone. They come last, and so replace a flag's.
    pub fn options(&self, own: impl Serialize) -> impl Serialize {
        Options {
            model: &self.model,
            adapters: &self.adapters,
            shards: &self.shards,
            limits: &self.limits,
            gpu: &self.gpu,
            cache_tokens: self.limits.max_batch_total_tokens,
            slots: self.limits.slots(),
            otlp_endpoint: self.otlp.as_ref().map(|otlp| otlp.endpoint.as_str()),
            otlp_service_name: &self.report.otlp_service_name,
            log_environment: self.report.env,
            own,
        }
    }
}
