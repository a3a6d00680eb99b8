//! A request's span by OpenTelemetry's conventions for generative AI. It holds none of the user's text.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use opentelemetry::{
    Array, Context, KeyValue, StringValue, Value,
    trace::{Span as _, SpanKind, Status, Tracer},
};
use opentelemetry_sdk::trace::{SdkTracer, Span};
use text_gen_proto::Sampling;

use super::{Error, FinishReason, Prompt, Request, Usage};
use crate::grammar::Grammar;

/// The request's sequences each hold a clone, and the span ends with the last. The default records nothing.
#[derive(Clone, Default)]
pub struct InferenceSpan(Option<Arc<Mutex<Open>>>);

struct Open {
    span: Span,
    operation: &'static str,
    began: Instant,
    /// Sequences for each prompt.
    choices: usize,
    usage: Usage,
    /// For each sequence.
    finish_reasons: Vec<&'static str>,
    has_streamed: bool,
    has_failed: bool,
}

impl InferenceSpan {
    /// Below the HTTP request's span, if that is being recorded.
    pub(super) fn start(request: &Request) -> Self {
        let is_chat = matches!(request.prompts.first(), Some(Prompt::Chat(_)));
        let operation = if is_chat { "chat" } else { "text_completion" };
        let span = Context::map_current(|parent| {
            let tracer = parent.get::<SdkTracer>()?;
            Some(tracer.span_builder(operation).with_kind(SpanKind::Internal).start_with_context(tracer, parent))
        });
        let Some(mut span) = span.filter(Span::is_recording) else { return Self::default() };
        let (choices, sampling) = (request.num_samples.filter(|count| *count > 1), &request.sampling);
        let output_type = |grammar: &Grammar| if matches!(grammar, Grammar::Schema(_)) { "json" } else { "text" };
        let attributes = [
            Some(KeyValue::new("gen_ai.operation.name", operation)),
            Some(KeyValue::new("gen_ai.provider.name", "text-gen")),
            request.max_new_tokens.map(|count| KeyValue::new("gen_ai.request.max_tokens", count)),
            choices.map(|count| KeyValue::new("gen_ai.request.choice.count", count)),
            sampling.seed.map(|seed| KeyValue::new("gen_ai.request.seed", seed.cast_signed())),
            request.grammar.as_ref().map(|grammar| KeyValue::new("gen_ai.output.type", output_type(grammar))),
        ];
        span.set_attributes(attributes.into_iter().flatten());
        Self(Some(Arc::new(Mutex::new(Open {
            span,
            operation,
            began: Instant::now(),
            choices: choices.map_or(1, |count| count as usize),
            usage: Usage::default(),
            finish_reasons: Vec::new(),
            has_streamed: false,
            has_failed: false,
        }))))
    }

    /// `model` is the server's name for it, since a client may send any text as a name.
    pub(super) fn describe(&self, model: &str, sampling: &Sampling, sequences: usize) {
        self.update(|open| {
            open.span.update_name(format!("{} {model}", open.operation));
            open.finish_reasons = vec!["error"; sequences];
            let models = ["gen_ai.request.model", "gen_ai.response.model"];
            open.span.set_attributes(models.map(|key| KeyValue::new(key, model.to_owned())));
            let settings = [
                ("gen_ai.request.temperature", sampling.temperature, None),
                ("gen_ai.request.top_p", sampling.top_p, Some(1.0)),
                ("gen_ai.request.top_k", sampling.top_k as f32, Some(0.0)),
                ("gen_ai.request.frequency_penalty", sampling.frequency_penalty, Some(0.0)),
                ("gen_ai.request.presence_penalty", sampling.presence_penalty, Some(0.0)),
            ];
            for (key, value, _) in settings.into_iter().filter(|(_, value, off)| Some(*value) != *off) {
                // By way of its digits, so that 0.7 does not become 0.699999988.
                open.span.set_attribute(KeyValue::new(key, value.to_string().parse().unwrap_or(f64::from(value))));
            }
        });
    }

    pub fn set_response_id(&self, id: impl FnOnce() -> String) {
        self.update(|open| open.span.set_attribute(KeyValue::new("gen_ai.response.id", id())));
    }

    /// For the first token that a sequence streams.
    pub(super) fn note_chunk(&self) {
        self.update(|open| {
            if !std::mem::replace(&mut open.has_streamed, true) {
                let wait = KeyValue::new("gen_ai.response.time_to_first_chunk", open.began.elapsed().as_secs_f64());
                open.span.set_attributes([KeyValue::new("gen_ai.request.stream", true), wait]);
            }
        });
    }

    /// Once for each sequence. One with no reason has failed, or has lost its client.
    pub(super) fn end_sequence(&self, index: usize, usage: Usage, reason: Option<FinishReason>, has_calls: bool) {
        self.update(|open| {
            // As in a reply's usage, a prompt counts once however many choices it has.
            if index.is_multiple_of(open.choices) {
                open.usage.prompt += usage.prompt;
                open.usage.cached += usage.cached;
            }
            open.usage.generated += usage.generated;
            open.usage.reasoning += usage.reasoning;
            match reason {
                Some(FinishReason::Length) => open.finish_reasons[index] = "length",
                Some(_) => open.finish_reasons[index] = if has_calls { "tool_calls" } else { "stop" },
                None => open.fail("cancelled"),
            }
        });
    }

    pub(super) fn fail(&self, error: &Error) {
        self.update(|open| open.fail(error.kind()));
    }

    fn update(&self, change: impl FnOnce(&mut Open)) {
        if let Some(open) = &self.0 {
            change(&mut open.lock().unwrap_or_else(PoisonError::into_inner));
        }
    }
}

impl Open {
    /// Only the kind, since an error's message can quote the request. The first is the cause of any others.
    fn fail(&mut self, kind: &'static str) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.span.set_attribute(KeyValue::new("error.type", kind));
            self.span.set_status(Status::error(kind));
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if self.usage.prompt == 0 {
            // No sequence was queued. Without a refusal, the client has left first.
            return self.fail("cancelled");
        }
        let counts = [
            ("gen_ai.usage.input_tokens", self.usage.prompt),
            ("gen_ai.usage.cache_read.input_tokens", self.usage.cached),
            ("gen_ai.usage.output_tokens", self.usage.generated),
            ("gen_ai.usage.reasoning.output_tokens", self.usage.reasoning),
        ];
        self.span.set_attributes(counts.map(|(key, count)| KeyValue::new(key, count as i64)));
        let reasons = Array::String(self.finish_reasons.iter().copied().map(StringValue::from).collect());
        self.span.set_attribute(KeyValue::new("gen_ai.response.finish_reasons", Value::Array(reasons)));
    }
}
