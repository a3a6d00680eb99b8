//! Gives each POST a span, under the caller's `traceparent` if it sent one.

use std::collections::HashMap;

use axum::{
    body::{Body, HttpBody},
    extract::{MatchedPath, Request, State},
    http::{HeaderMap, Method},
    middleware::Next,
    response::Response,
};
use opentelemetry::{
    Context, KeyValue,
    context::FutureExt,
    propagation::TextMapPropagator,
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracer};

use crate::request_id::RequestId;

/// The span ends when its context is dropped: with the reply, or when the client leaves.
pub async fn in_span(State(tracer): State<SdkTracer>, request: Request, next: Next) -> Response {
    // Probes and scrapers would drown out the requests.
    if request.method() != Method::POST {
        return next.run(request).await;
    }
    let route = request.extensions().get::<MatchedPath>().map(|path| path.as_str().to_owned());
    let name = route.as_ref().map_or("POST".to_owned(), |route| format!("POST {route}"));
    let route = route.map(|route| KeyValue::new("http.route", route));
    let id = KeyValue::new("request_id", RequestId::current().to_string());
    let attributes = route.into_iter().chain([KeyValue::new("http.request.method", "POST"), id]);
    let parent = caller(request.headers());
    let span = tracer.span_builder(name).with_kind(SpanKind::Server).with_attributes(attributes);
    // The engine takes the tracer from here.
    let context = parent.with_span(span.start_with_context(&tracer, &parent)).with_value(tracer);

    let response = next.run(request).with_context(context.clone()).await;
    let status = response.status();
    context.span().set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
    if status.is_server_error() {
        context.span().set_status(Status::error(status.to_string()));
    }
    response.map(|body| match body.size_hint().exact() {
        Some(_) => body,
        None => Body::from_stream(body.into_data_stream().with_context(context)),
    })
}

fn caller(headers: &HeaderMap) -> Context {
    let field = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    let fields: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(field).collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &fields)
}
