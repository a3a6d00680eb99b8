//! OpenTelemetry traces. A request's span is current while its handler runs, but not in tasks that it spawns.

use std::{io, time::Duration};

use opentelemetry::{
    Context, KeyValue,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{SdkTracer, SdkTracerProvider},
};
use text_gen_control::{Otlp, VERSION};

/// How long an exit waits for the last spans. It waits all of it, since the shards are ended as soon as the router has
/// gone; `text_gen.shard.spans` sends theirs in a quarter of this.
const LAST_EXPORT: Duration = Duration::from_secs(2);

/// Sends spans in batches, from a thread of its own. A collector that is down costs only spans.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    pub fn start(Otlp { endpoint, service_name }: &Otlp) -> io::Result<Self> {
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(endpoint).build();
        let exporter = exporter.map_err(|error| io::Error::other(format!("--otlp-endpoint {endpoint}: {error}")))?;
        let resource = Resource::builder().with_service_name(service_name.clone());
        let resource = resource.with_attribute(KeyValue::new("service.version", VERSION)).build();
        Ok(Self(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build()))
    }

    pub fn tracer(&self) -> SdkTracer {
        self.0.tracer("text-gen-router")
    }

    pub async fn finish(self) {
        // It blocks, and the connection that it waits for is driven by this thread.
        let flush = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(LAST_EXPORT));
        drop(tokio::join!(tokio::time::timeout(LAST_EXPORT, flush), tokio::time::sleep(LAST_EXPORT)));
    }
}

/// The current span as a W3C `traceparent`, or nothing if the request is not traced.
pub fn traceparent() -> String {
    Context::map_current(|context| {
        let span = context.span();
        let ids = span.span_context();
        if ids.is_sampled() { format!("00-{}-{}-01", ids.trace_id(), ids.span_id()) } else { String::new() }
    })
}
