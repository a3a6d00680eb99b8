//! Who may call: the API key, the names by which the server is reached, and the origins of web pages.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{MatchedPath, Request, State},
    http::{
        HeaderMap, Method, StatusCode,
        header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;
use text_gen_control::{Http, Secret};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::{ApiError, anthropic, body::discard, refusals::Reason, reject};

/// Anthropic's header for the key.
pub const API_KEY: &str = "x-api-key";
const PREFLIGHT_MAX_AGE: Duration = Duration::from_secs(600);
const PROBES: [&str; 5] = ["/", "/health", "/healthz", "/live", "/ping"];
/// The first segments of the routes whose files are part of the program.
const STATIC_PAGES: [&str; 3] = ["api-doc", "docs", "playground"];
/// No site can own these. By the last two, a container reaches the machine that it runs on.
const LOCAL_NAMES: [&str; 3] = [".localhost", "host.docker.internal", "host.containers.internal"];

/// Whether `GET route` needs no key. Routes are closed unless they are listed, so none is left open by mistake.
pub fn is_open(route: &str) -> bool {
    PROBES.contains(&route) || route.split('/').nth(1).is_some_and(|first| STATIC_PAGES.contains(&first))
}

pub async fn require_key(State(http): State<Arc<Http>>, request: Request, next: Next) -> Response {
    let is_open = matches!(*request.method(), Method::GET | Method::HEAD)
        && match request.extensions().get::<MatchedPath>() {
            Some(route) => is_open(route.as_str()),
            None => http.health_route.as_deref() == Some(request.uri().path()),
        };
    let Some(key) = http.api_key.as_ref().filter(|_| !is_open) else { return next.run(request).await };
    let given = [bearer(request.headers()), request.headers().get(API_KEY).map(|given| given.as_bytes())];
    let reason = match given.map(|given| given.map(|given| is_key(given, key))) {
        [Some(true), _] | [_, Some(true)] => return next.run(request).await,
        [None, None] => "the API key is missing",
        _ => "the API key is wrong",
    };
    let challenge = [(WWW_AUTHENTICATE, "Bearer")];
    if anthropic::serves(request.uri().path()) {
        let message = format!("Not authenticated: {reason}. Send it as `X-Api-Key` or as `Authorization: Bearer`");
        let error = ApiError::http(StatusCode::UNAUTHORIZED, "unauthorized", message).logged_as(reason);
        return (challenge, reject(request, error).await).into_response();
    }
    discard(request.into_body().into_data_stream()).await;
    (StatusCode::UNAUTHORIZED, challenge, Extension(Reason::new(reason))).into_response()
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

/// Stops DNS rebinding, in which a site points its name at this machine so that its pages count as the server's own.
pub async fn require_host(State(listed): State<Arc<[String]>>, request: Request, next: Next) -> Response {
    let in_target = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    let mut hosts = request.headers().get_all(HOST).iter().map(|host| host.as_bytes()).chain(in_target);
    let Some(host) = hosts.find(|host| !is_allowed(host, &listed)) else { return next.run(request).await };
    let message = format!(
        "This server does not answer to the host {:?}. Call it as localhost or by its IP address, or start it with \
         that name in --allowed-hosts, or with an API key",
        String::from_utf8_lossy(host)
    );
    let error = ApiError::http(StatusCode::FORBIDDEN, "forbidden", message);
    reject(request, error.logged_as("the Host header has a name that --allowed-hosts does not list")).await
}

fn is_allowed(host: &[u8], listed: &[String]) -> bool {
    let Some(authority) = Authority::try_from(host).ok().filter(|_| !host.contains(&b'@')) else { return false };
    let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
    let fits = |pattern: &str| match pattern.strip_prefix('.') {
        Some(domain) => name == domain || name.ends_with(pattern),
        None => name == pattern,
    };
    // An address is not looked up, so it cannot be rebound.
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || listed.iter().map(String::as_str).chain(LOCAL_NAMES).any(fits)
}

/// A page of another origin can send only a form or plain text without asking first, and no route takes those.
pub fn cors(origins: &[String]) -> CorsLayer {
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().filter_map(|origin| origin.parse().ok()))
    };
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // Besides `Content-Type` and `Authorization`, OpenAI's client sends headers of its own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
        .max_age(PREFLIGHT_MAX_AGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_an_address_a_local_name_or_a_listed_one() {
        let listed = ["llm.example".to_owned(), ".tunnel.example".to_owned()];
        let allowed = "127.0.0.1:3000 [::1]:3000 0.0.0.0 10.0.0.7 localhost LocalHost.:80 app.localhost \
                       host.docker.internal:3000 LLM.example:8443 tunnel.example a.b.tunnel.example";
        for host in allowed.split(' ') {
            assert!(is_allowed(host.as_bytes(), &listed), "{host}");
        }
        let refused = "pages.example localhost.pages.example 127.0.0.1.pages.example notlocalhost a.llm.example \
                       mytunnel.example pages.example@localhost localhost,pages.example localhost/a é ";
        for host in refused.split(' ') {
            assert!(!is_allowed(host.as_bytes(), &listed), "{host}");
        }
    }
}
