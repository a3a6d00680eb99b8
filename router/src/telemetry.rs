//! OpenTelemetry traces. A request's span is current while its handler runs, but not in tasks that it spawns.

use opentelemetry::{Context, trace::TraceContextExt};

/// The current span as a W3C `traceparent`, or nothing if the request is not traced.
#[allow(dead_code)]
pub fn traceparent() -> String {
    Context::map_current(|context| {
        let span = context.span();
        let ids = span.span_context();
        if ids.is_sampled() { format!("00-{}-{}-01", ids.trace_id(), ids.span_id()) } else { String::new() }
    })
}
