//! The HTTP routes. Each API is a translation onto the engine's request, and from its stream of tokens.

mod access;
mod body;
mod crowd;
mod docs;
mod error;
mod events;
mod grammar;
mod hosted;
mod mii;
mod openai;
mod openapi;
mod playground;
mod routes;
mod shapes;
mod status;
mod tgi;
mod tokenize;
mod trace;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{Method, StatusCode, Uri},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
};
pub use crowd::{crowded, late_head};
use error::ApiError;
use opentelemetry_sdk::trace::SdkTracer;
use text_gen_control::Http;

use crate::engine::Gate;

/// A request meets the layers last to first, so a page can read a 401, and a stranger causes no span.
pub fn routes(gate: Arc<Gate>, http: &Http, body_timeout: Duration, tracer: Option<SdkTracer>) -> Router {
    let mut routes =
        handlers(Arc::new(http.clone())).with_state(gate).layer(Extension(body::Intake::new(body_timeout)));
    if let Some(tracer) = tracer {
        routes = routes.layer(from_fn_with_state(tracer, trace::in_span));
    }
    if let Some(key) = &http.api_key {
        routes = routes.layer(from_fn_with_state(Arc::new(key.clone()), access::require_key));
    }
    if !http.cors_origins.is_empty() {
        routes = routes.layer(access::cors(&http.cors_origins));
    }
    routes
}

fn handlers(http: Arc<Http>) -> Router<Arc<Gate>> {
    let (routes, document) = routes::all(http.api_key.is_some()).finish();
    routes
        .merge(docs::routes(&document))
        .merge(playground::routes())
        .fallback(move |gate: State<Arc<Gate>>, request: Request| other_path(http.clone(), gate, request))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::http(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
        })
}

/// Vertex AI's paths are compared as text: as routes they could clash with ours, or be read as patterns.
async fn other_path(http: Arc<Http>, gate: State<Arc<Gate>>, request: Request) -> Response {
    let path = request.uri().path();
    match *request.method() {
        Method::POST if http.predict_route.as_deref() == Some(path) => {
            hosted::vertex(gate, request).await.into_response()
        }
        Method::GET | Method::HEAD if http.health_route.as_deref() == Some(path) => status::health(gate).await,
        _ => ApiError::http(StatusCode::NOT_FOUND, "not_found", format!("There is no route {path}")).into_response(),
    }
}
