//! What the log and the request's trace say of a sequence that has ended. Neither gets any of the user's text.

use std::time::Duration;

use opentelemetry::{
    KeyValue,
    trace::{Status, get_active_span},
};
use text_gen_proto::Sampling;

use super::{Error, FinishReason};
use crate::request_id::RequestId;

/// The settings that are not off. Stop strings and grammars are the user's text, so they are only counted.
pub fn parameters(sampling: &Sampling, max_new_tokens: usize, stops: usize, has_grammar: bool) -> String {
    let reals = [
        ("temperature", sampling.temperature, 0.0),
        ("top_p", sampling.top_p, 1.0),
        ("min_p", sampling.min_p, 0.0),
        ("typical_p", sampling.typical_p, 1.0),
        ("repetition_penalty", sampling.repetition_penalty, 1.0),
        ("frequency_penalty", sampling.frequency_penalty, 0.0),
        ("presence_penalty", sampling.presence_penalty, 0.0),
    ];
    let counts = [
        ("max_new_tokens", max_new_tokens),
        ("min_new_tokens", sampling.min_new_tokens as usize),
        ("top_k", sampling.top_k as usize),
        ("top_n_tokens", sampling.top_n as usize),
        ("logit_biases", sampling.logit_bias.len()),
        ("stop_sequences", stops),
    ];
    let switches = [("watermark", sampling.watermark.is_some()), ("grammar", has_grammar)];
    let counts = counts.iter().filter(|(_, count)| *count > 0).map(|(name, count)| format!("{name}: {count}"));
    let reals = reals.iter().filter(|(_, value, off)| value != off).map(|(name, value, _)| format!("{name}: {value}"));
    let switches = switches.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| format!("{name}: true"));
    counts.chain(reals).chain(switches).collect::<Vec<_>>().join(", ")
}

#[derive(Debug, Clone, Copy)]
pub struct Timings {
    pub total: Duration,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
    pub per_token: Duration,
}

pub struct Success<'a> {
    pub request_id: &'a RequestId,
    pub parameters: &'a str,
    pub seed: Option<u64>,
    pub prompt_tokens: usize,
    pub generated_tokens: u32,
    pub finish_reason: FinishReason,
    pub timings: Timings,
}

impl Success<'_> {
    pub fn report(self) {
        let Self { request_id, parameters, seed, prompt_tokens, generated_tokens, finish_reason, timings } = self;
        let trace_id = get_active_span(|span| {
            let ids = Some(span.span_context()).filter(|ids| ids.is_sampled())?;
            let attributes = vec![
                KeyValue::new("parameters", parameters.to_owned()),
                KeyValue::new("prompt_tokens", prompt_tokens as i64),
                KeyValue::new("generated_tokens", i64::from(generated_tokens)),
                KeyValue::new("finish_reason", format!("{finish_reason:?}")),
            ];
            span.add_event("Success", attributes);
            Some(ids.trace_id().to_string())
        });
        // Queries written for TGI's log look for these in the span.
        let span = tracing::info_span!(
            "generate",
            total_time = format_args!("{:.1?}", timings.total),
            validation_time = format_args!("{:.1?}", timings.validation),
            queue_time = format_args!("{:.1?}", timings.queue),
            inference_time = format_args!("{:.1?}", timings.inference),
            time_per_token = format_args!("{:.1?}", timings.per_token),
            seed,
            parameters,
        );
        span.in_scope(
            || tracing::info!(prompt_tokens, generated_tokens, ?finish_reason, %request_id, trace_id, "Success"),
        );
    }
}

/// A stream has sent its status by now, so that cannot mark the span.
pub fn failure(error: &Error, request_id: &RequestId) {
    get_active_span(|span| span.set_status(Status::error(error.to_string())));
    tracing::error!(%request_id, "{error}");
}
