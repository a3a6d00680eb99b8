//! Who may call: the API key, and the origins of web pages.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, Method, StatusCode,
        header::{AUTHORIZATION, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;
use text_gen_control::Secret;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::body::discard;

const PREFLIGHT_LIFE: Duration = Duration::from_secs(600);

/// Goes by the method, so that no route that does work can be left open by mistake. Probes and scrapers only read.
pub async fn require_key(State(key): State<Arc<Secret>>, request: Request, next: Next) -> Response {
    if request.method().is_safe() || bearer(request.headers()).is_some_and(|given| is_key(given, &key)) {
        return next.run(request).await;
    }
    discard(request.into_body().into_data_stream()).await;
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")]).into_response()
}

fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then(|| token.trim_ascii_start())
}

/// The time taken follows the length of `given` alone.
fn is_key(given: &[u8], key: &Secret) -> bool {
    let key = key.reveal().as_bytes();
    // `ct_eq` returns early on slices of different lengths.
    let other = if given.len() == key.len() { key } else { given };
    (given.ct_eq(other) & given.len().ct_eq(&key.len())).into()
}

pub fn cors(origins: &[String]) -> CorsLayer {
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().filter_map(|origin| origin.parse().ok()))
    };
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST])
        // Besides `Content-Type` and `Authorization`, OpenAI's client sends headers of its own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
        .max_age(PREFLIGHT_LIFE)
}
