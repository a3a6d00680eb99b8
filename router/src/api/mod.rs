//! The HTTP routes. Each API is a translation onto the engine's request, and from its stream of tokens.

mod access;
mod anthropic;
mod body;
mod conversation;
mod docs;
mod driver;
mod error;
mod events;
mod extensions;
mod grammar;
mod hosted;
mod hosted_tools;
mod lazy;
mod load_shedding;
mod mii;
mod opaque;
mod openai;
mod openapi;
mod outcome;
mod playground;
mod prompts;
mod reasoning;
mod refusals;
mod replies;
mod routes;
mod sampling;
mod shapes;
mod status;
mod text_or;
mod tgi;
mod tokenize;
mod trace;
mod turns;
mod unsupported;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{Method, StatusCode, Uri},
    middleware::{from_fn, from_fn_with_state},
    response::{IntoResponse, Response},
};
use error::ApiError;
pub use load_shedding::{OverConnectionLimit, evicted, late_head, log_unreadable_head};
use opentelemetry_sdk::trace::SdkTracer;
pub use prompts::PromptRenderer;
use text_gen_control::Http;

use crate::engine::ServerState;

/// A request meets the layers last to first, so a page can read a 401, and a stranger causes no span.
pub fn routes(server: Arc<ServerState>, http: &Http, body_timeout: Duration, tracer: Option<SdkTracer>) -> Router {
    let http = Arc::new(http.clone());
    let mut routes = handlers(http.clone()).with_state(server).layer(Extension(body::BodyReader::new(body_timeout)));
    routes = routes.layer(Extension(Arc::new(openai::responses::Store::new(http.response_store_bytes))));
    routes = routes.layer(from_fn(load_shedding::shed_load));
    if let Some(tracer) = tracer {
        routes = routes.layer(from_fn_with_state(tracer, trace::in_span));
    }
    if http.api_key.is_some() {
        routes = routes.layer(from_fn_with_state(http.clone(), access::require_key));
    }
    if !http.cors_origins.is_empty() {
        routes = routes.layer(access::cors(&http.cors_origins));
    }
    if let Some(hosts) = &http.allowed_hosts {
        routes = routes.layer(from_fn_with_state(Arc::from(hosts.as_slice()), access::require_host));
    }
    routes.layer(from_fn(outcome::record))
}

/// Refuses a request before it reaches a handler, in the shape of its path's API.
async fn reject(request: Request, error: ApiError) -> Response {
    let (head, body) = request.into_parts();
    body::discard(body.into_data_stream()).await;
    in_shape_of(head.uri.path(), error)
}

fn in_shape_of(path: &str, error: ApiError) -> Response {
    match ErrorShape::of(path) {
        ErrorShape::Anthropic => anthropic::Refusal::from(error).into_response(),
        ErrorShape::OpenAi => openai::Refusal::from(error).into_response(),
        ErrorShape::Tgi => error.into_response(),
    }
}

enum ErrorShape {
    Anthropic,
    OpenAi,
    Tgi,
}

impl ErrorShape {
    fn of(path: &str) -> Self {
        match path {
            _ if anthropic::serves(path) => Self::Anthropic,
            _ if path.starts_with("/v1/") => Self::OpenAi,
            _ => Self::Tgi,
        }
    }
}

fn handlers(http: Arc<Http>) -> Router<Arc<ServerState>> {
    let (routes, document) = routes::all(http.api_key.is_some()).finish();
    routes
        .merge(docs::routes(&document))
        .merge(playground::routes())
        .fallback(move |server: State<Arc<ServerState>>, request: Request| other_path(http.clone(), server, request))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            in_shape_of(uri.path(), ApiError::http(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message))
        })
}

/// Vertex AI's paths are compared as text: as routes they could clash with ours, or be read as patterns.
async fn other_path(http: Arc<Http>, server: State<Arc<ServerState>>, request: Request) -> Response {
    let path = request.uri().path();
    match *request.method() {
        Method::POST if http.predict_route.as_deref() == Some(path) => {
            hosted::vertex(server, request).await.into_response()
        }
        Method::GET | Method::HEAD if http.health_route.as_deref() == Some(path) => status::health(server).await,
        _ => in_shape_of(path, ApiError::http(StatusCode::NOT_FOUND, "not_found", format!("There is no route {path}"))),
    }
}
